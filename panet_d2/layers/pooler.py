"""Pooling of every region from every pyramid level (paper, section 3.2)."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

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

from .eager import is_eager
from .level_fusion import check_fusion, fuse, scaled
from .ramp import DEFAULT_STEPS, Ramp
from .roi_align import FastROIAlign

__all__ = ["MultiLevelROIPooler", "PooledLevels", "level_rule"]


def level_rule(pooler: ROIPooler) -> tuple[int, int, int, int]:
    """The arguments of ``assign_boxes_to_levels``, by which a stock pooler picks a box's level."""
    return pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level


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


@dataclass
class _MixedLevels(PooledLevels):
    """:func:`_towards_own_level` for inference: in place, and a few regions at a time."""

    assigned: Tensor
    shares: Tensor

    def narrow(self, dim: int, start: int, length: int) -> "_MixedLevels":
        rows, rois = slice(start, start + length), super().narrow(dim, start, length).rois
        return replace(self, rois=rois, assigned=self.assigned[rows], shares=self.shares[:, rows])

    def unbind(self) -> Iterator[Tensor]:
        grids = deque(super().unbind())
        home = torch.empty_like(grids[0])
        for level, grid in enumerate(grids):
            rows = (self.assigned == level).nonzero()[:, 0]
            home[rows] = grid[rows]
        for share in self.shares.to(home.dtype):
            yield grids.popleft().lerp_(home, 1 - share[:, None, None, None])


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
        self.level_rule = level_rule(pooler)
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
        return self.combine(PooledLevels(self.level_poolers, x, self.regions(rois)), rois)

    def regions(self, rois: Tensor) -> Tensor:
        """What is pooled for (R, 5) ``rois``, each an image's index and a box."""
        return _one_pixel_short(rois) if self.inclusive_boxes else rois

    def combine(self, levels: Tensor | PooledLevels, rois: Tensor) -> Tensor | PooledLevels:
        """From every level's grids, (L, R, C, H, W), to what the head reads."""
        share = self.ramp.advance()
        if isinstance(share, Tensor) or share < 1 or self.gates is not None:
            assigned = assign_boxes_to_levels([Boxes(rois[:, 1:])], *self.level_rule)
            share = share if isinstance(share, Tensor) else rois.new_full((), share)
            shares = _shares(share, self.gates, assigned, len(self.level_poolers))
            cpu_inference = rois.is_cpu and is_eager() and not torch.is_grad_enabled()
            if isinstance(levels, PooledLevels) and cpu_inference:
                levels = _MixedLevels(
                    levels.poolers, levels.features, levels.rois, assigned, shares
                )
            else:
                levels = _towards_own_level(_stacked(levels), assigned, shares)
        if self.training and self.stack_in_training:
            levels = _stacked(levels)
        if not self.fusion:
            return levels
        fused = fuse(levels.unbind(), self.fusion)
        return scaled(fused, self.sum_gain()) if self.fusion == "sum" else fused

    def sum_gain(self) -> float | Tensor:
        """A sum of levels that are still alike would be L times too large. This undoes that."""
        share = self.ramp.advance()
        return 1 / (share + (1 - share) * len(self.level_poolers))

    def __prepare_scriptable__(self) -> nn.Module:
        return _ScriptablePooler(self)


def _one_pixel_short(rois: Tensor) -> Tensor:
    return torch.cat([rois[:, :3], rois[:, 3:] - 1], dim=1)


def _stacked(levels: Tensor | PooledLevels) -> Tensor:
    if isinstance(levels, Tensor):
        return levels
    grids = [grid.permute(0, 2, 3, 1) for grid in levels.unbind()]
    return torch.stack(grids).permute(0, 1, 4, 2, 3)


def _shares(ramp: Tensor, gates: Tensor | None, assigned: Tensor, levels: int) -> Tensor:
    """(L, R): how far each level's grid lies from that of the region's own level."""
    if gates is None:
        return ramp.expand(levels, assigned.shape[0])
    return ramp * F.embedding(assigned, gates).t()


def _towards_own_level(levels: Tensor, assigned: Tensor, shares: Tensor) -> Tensor:
    """At a share of 0, every level shows the grid that the stock pooler would choose."""
    levels = levels.permute(0, 1, 3, 4, 2)
    home = levels[assigned, torch.arange(assigned.shape[0], device=assigned.device)]
    weights = shares[:, :, None, None, None].to(levels.dtype)
    return torch.lerp(home, levels, weights).permute(0, 1, 4, 2, 3)


class _ScriptablePooler(nn.Module):
    """:class:`MultiLevelROIPooler` on stock layers, in the Python that TorchScript compiles."""

    def __init__(self, source: MultiLevelROIPooler) -> None:
        super().__init__()
        self.level_poolers = source.level_poolers
        self.inclusive_boxes, self.level_rule = source.inclusive_boxes, source.level_rule
        self.gates, self.share = source.gates, source.ramp.share
        self.fusion, self.sum_gain = source.fusion or "", float(source.sum_gain())

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        rois = convert_boxes_to_pooler_format(box_lists)
        rois = _one_pixel_short(rois) if self.inclusive_boxes else rois
        grids = []
        for level, pool in enumerate(self.level_poolers):
            grids.append(pool(x[level], rois))
        levels = torch.stack(grids)
        if self.share < 1 or self.gates is not None:
            assigned = assign_boxes_to_levels(box_lists, *self.level_rule)
            share = torch.full((), self.share, device=rois.device)
            shares = _shares(share, self.gates, assigned, len(grids))
            levels = _towards_own_level(levels, assigned, shares).contiguous()
        if self.fusion == "":
            return levels
        return levels.amax(0) if self.fusion == "max" else levels.sum(0) * self.sum_gain
