"""ROIAlign for exported graphs, where the runtimes' own kernels take a channel at a time."""

import copy
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ROIAlign
from torch import Tensor, nn

from ..layers.pooler import MultiLevelROIPooler
from ..layers.resize import length

__all__ = ["MatrixROIAlign", "for_export"]

# From one ONNX Runtime profile: the products win up to about this many map pixels a grid row.
_MOST_PIXELS = 300


class MatrixROIAlign(ROIAlign):
    """Two dense matrix products, down and across. For one image and a fixed sampling ratio."""

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        corners = rois[:, 1:] * self.spatial_scale - 0.5 * self.aligned
        rows, columns = self.output_size
        down = self._shares(corners[:, 1], corners[:, 3], rows, length(features, 2))
        across = self._shares(corners[:, 0], corners[:, 2], columns, length(features, 3))
        channels, width = int(features.shape[1]), features.shape[3]
        strips = down.flatten(0, 1) @ features[0].transpose(0, 1).flatten(1)
        cells = strips.view(-1, rows * channels, width) @ across.transpose(1, 2)
        return cells.view(-1, rows, channels, columns).transpose(1, 2)

    def _shares(self, low: Tensor, high: Tensor, bins: int, size: Tensor) -> Tensor:
        """(R, bins, size): what each pixel along an axis gives to each bin."""
        extent = high - low if self.aligned else (high - low).clamp(min=1)
        samples = bins * self.sampling_ratio
        points = low[:, None] + extent[:, None] * ((torch.arange(samples) + 0.5) / samples)
        inside = (points >= -1) & (points <= size)
        points = torch.minimum(points.clamp(min=0), size.float() - 1)
        distances = (points[:, :, None] - torch.arange(size)).abs()  # type: ignore[call-overload]
        shares = (1 - distances).clamp(min=0) * inside[:, :, None]
        return shares.view(-1, bins, self.sampling_ratio, shares.shape[2]).mean(2)


def for_export(pooler: nn.Module, cfg: CfgNode) -> nn.Module:
    """A pooler with the same results, by matrices on the levels that are small at the test size."""
    pixels = cfg.INPUT.MIN_SIZE_TEST * cfg.INPUT.MAX_SIZE_TEST
    if not isinstance(pooler, MultiLevelROIPooler) or not pixels:
        return pooler
    pooler = copy.deepcopy(pooler)  # The model's own is what the export is checked against.
    level: Any
    for level in pooler.level_poolers:
        fixed = isinstance(level, ROIAlign) and level.sampling_ratio > 0
        if fixed and pixels * level.spatial_scale**2 <= _MOST_PIXELS * level.output_size[0]:
            level.__class__ = MatrixROIAlign
    return pooler
