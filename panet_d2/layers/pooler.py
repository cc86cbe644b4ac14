"""Pooling of every region from every pyramid level (paper, section 3.2)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import (
    ROIPooler,
    assign_boxes_to_levels,
    convert_boxes_to_pooler_format,
)
from detectron2.structures import Boxes
from torch import Tensor, nn

from .level_fusion import check_fusion, fuse
from .ramp import DEFAULT_STEPS, Ramp
from .roi_align import FastROIAlign

__all__ = ["MultiLevelROIPooler", "PooledLevels"]

_ASSIGNMENT = ("min_level", "max_level", "canonical_box_size", "canonical_level")


@dataclass
class PooledLevels:
    """Stands for an (L, R, C, H, W) stack, but pools each level only when it is reached."""

    poolers: nn.ModuleList
    features: list[Tensor]
    rois: Tensor

    @property
    def is_cpu(self) -> bool:
        return self.rois.is_cpu

    @property
    def shape(self) -> tuple[int, ...]:
        size: tuple[int, int] = self.poolers[0].output_size  # type: ignore[assignment]
        return len(self.features), len(self.rois), self.features[0].shape[1], *size

    def narrow(self, dim: int, start: int, length: int) -> "PooledLevels":
        assert dim in (1, -4), "only the regions can be narrowed"
        return PooledLevels(self.poolers, self.features, self.rois[start : start + length])

    def unbind(self) -> Iterator[Tensor]:
        return (pool(x, self.rois) for pool, x in zip(self.poolers, self.features, strict=True))


class MultiLevelROIPooler(nn.Module):
    """Takes over a stock pooler's settings, and pools from all levels instead of one.

    Args:
        fusion: fuse the pooled grids here and return (R, C, H, W), the paper's ablation.
            By default the levels stay apart, for a :class:`LevelFusion` to read.
        stack_in_training: return a real tensor in training, for ROI heads that touch the value on
            its way to the head, as Cascade R-CNN does to scale its gradient.
        inclusive_boxes: take 1 from x2 and y2 first, the convention of the authors' code.
        gate: above 0, each level's grid starts this far from that of the box's own level, and
            that share is learned for each pair of levels.
        ramp_steps: how long it takes to go from the stock pooler's one level to all of them.
    """

    def __init__(
        self,
        pooler: ROIPooler,
        *,
        fusion: str | None = None,
        stack_in_training: bool = False,
        inclusive_boxes: bool = False,
        gate: float = 0.0,
        ramp_steps: int = DEFAULT_STEPS,
    ) -> None:
        super().__init__()
        self.output_size = pooler.output_size
        self.fusion = fusion and check_fusion(fusion)
        self.stack_in_training = stack_in_training
        self.inclusive_boxes = inclusive_boxes
        self.ramp = Ramp(ramp_steps)
        self.assignment = [getattr(pooler, name) for name in _ASSIGNMENT]
        count = len(pooler.level_poolers)
        self.gates = nn.Parameter(torch.full((count, count), gate)) if gate else None
        self.level_poolers = nn.ModuleList(
            FastROIAlign(p.output_size, p.spatial_scale, p.sampling_ratio, p.aligned)
            if isinstance(p, ROIAlign)
            else p
            for p in pooler.level_poolers
        )

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor | PooledLevels:
        """``x`` has L maps of (N, C, Hi, Wi); ``box_lists`` has R boxes in all, on N images."""
        rois = convert_boxes_to_pooler_format(box_lists)
        if self.inclusive_boxes:
            rois = torch.cat([rois[:, :3], rois[:, 3:] - 1], dim=1)
        levels: Tensor | PooledLevels = PooledLevels(self.level_poolers, x, rois)
        share = self.ramp()
        mixed = share < 1 or self.gates is not None
        if mixed or (self.training and self.stack_in_training):
            levels = torch.stack([grid.permute(0, 2, 3, 1) for grid in levels.unbind()])
            if mixed:
                # At a share of 0, every level shows the grid that the stock pooler would choose.
                assigned = assign_boxes_to_levels(box_lists, *self.assignment)
                stock = levels[assigned, torch.arange(rois.shape[0], device=rois.device)]
                if self.gates is not None:
                    share = share * F.embedding(assigned, self.gates).t()[:, :, None, None, None]
                levels = torch.lerp(stock, levels, share)
            levels = levels.permute(0, 1, 4, 2, 3)
        if self.fusion:
            fused = fuse(levels.unbind(), self.fusion)
            return self.rescale_sum(self, (), fused) if self.fusion == "sum" else fused
        return levels

    def rescale_sum(self, _: nn.Module, __: tuple, total: Tensor) -> Tensor:
        """A forward hook: a sum of levels that are still alike would be L times too large."""
        share = self.ramp.share
        return total if share == 1 else total / (share + (1 - share) * len(self.level_poolers))
