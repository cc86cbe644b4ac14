"""ROIAlign as a sparse matrix product.

Each output cell is a weighted sum of a few rows of the channels-last map, seen as an (N·H·W, C)
table. ``embedding_bag`` computes that on every core, where torchvision's CPU kernel uses one.
"""

from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from detectron2.layers import ROIAlign
from torch import Tensor

__all__ = ["FastROIAlign", "bilinear_taps", "region_extents", "roi_align"]

# With more samples a cell than this, the index table outgrows the maps that it reads.
_MAX_SAMPLES = 64


def bilinear_taps(
    start: Tensor, extent: Tensor, bins: int, samples: Tensor | int, slots: int, size: int
) -> tuple[Tensor, Tensor]:
    """The pixels along one axis that ROIAlign averages into each bin, and their weights.

    Args:
        start, extent: (R,) the regions along this axis, in pixels.
        samples: samples a bin: one number, or (R, 1, 1). At most ``slots``.
        size: the length of the axis.

    Returns:
        Pixel indices and weights, each (R, bins, 2 * slots).
    """
    steps = torch.arange(max(bins, slots), device=start.device, dtype=start.dtype)
    slot, width = steps[:slots], (extent / bins)[:, None, None]
    point = start[:, None, None] + steps[:bins, None] * width + (slot + 0.5) * width / samples
    share = ((point >= -1) & (point <= size) & (slot < samples)).to(start.dtype) / samples
    point = point.nan_to_num().clamp(0, size - 1)
    low = point.floor()
    pixels = torch.cat([low, (low + 1).clamp(max=size - 1)], dim=2).long()
    return pixels, torch.cat([(low + 1 - point) * share, (point - low) * share], dim=2)


def region_extents(rois: Tensor, spatial_scale: float, aligned: bool) -> tuple[Tensor, Tensor]:
    """Where each of (R, 5) regions starts on a map, and how far it reaches: x and y of each."""
    corners = rois[:, 1:] * spatial_scale - (0.5 if aligned else 0.0)
    start, extent = corners[:, :2], corners[:, 2:] - corners[:, :2]
    return start, extent if aligned else extent.clamp(min=1)


def roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """``torchvision.ops.roi_align``, with the same values and gradients, in channels-last layout.

    Args:
        features: (N, C, H, W).
        rois: (R, 5): image index, x1, y1, x2, y2.

    Returns:
        (R, C, *output_size).
    """
    rois = rois.to(torch.promote_types(features.dtype, torch.float32))
    start, extent = region_extents(rois, spatial_scale, aligned)
    # A strided table would silently take a path several times slower.
    table = features.permute(0, 2, 3, 1).contiguous()

    def pool(rows: Tensor | slice, across: int, down: int) -> Tensor:
        if across * down > _MAX_SAMPLES:
            return (
                torchvision.ops.roi_align(
                    features.to(rois.dtype),
                    rois[rows],
                    output_size,
                    spatial_scale,
                    sampling_ratio,
                    aligned,
                )
                .to(features.dtype)
                .permute(0, 2, 3, 1)
            )
        return _gather(table, rois[rows, 0], start[rows], extent[rows], output_size, across, down)

    if sampling_ratio > 0 or len(rois) == 0:
        samples = max(sampling_ratio, 1)
        return pool(slice(None), samples, samples).permute(0, 3, 1, 2)

    # An adaptive ratio: regions with the same number of samples are pooled together.
    counts = (extent / extent.new_tensor(output_size[::-1])).ceil().clamp(min=0).long()
    counts[counts.prod(1) > _MAX_SAMPLES] = _MAX_SAMPLES
    counts[counts.prod(1) == 0] = 0
    groups = [(g, (counts == g).all(1).nonzero()[:, 0]) for g in counts.unique(dim=0)]
    pooled = torch.cat([pool(rows, *group.tolist()) for group, rows in groups])
    return pooled[torch.cat([rows for _, rows in groups]).argsort()].permute(0, 3, 1, 2)


def _gather(
    table: Tensor,
    image: Tensor,
    start: Tensor,
    extent: Tensor,
    output_size: tuple[int, int],
    across: int,
    down: int,
) -> Tensor:
    """Pool (N, H, W, C) into (R, *output_size, C) with ``down`` × ``across`` samples a cell."""
    _, height, width, channels = table.shape
    x, x_weight = bilinear_taps(
        start[:, 0], extent[:, 0], output_size[1], max(across, 1), max(across, 1), width
    )
    y, y_weight = bilinear_taps(
        start[:, 1], extent[:, 1], output_size[0], max(down, 1), max(down, 1), height
    )
    if across == 0:  # ROIAlign takes no sample from a region without area.
        x_weight = torch.zeros_like(x_weight)
    row = ((image.long()[:, None, None] * height + y) * width).int()
    taps = y.shape[2] * x.shape[2]
    # Both factors are expanded to a full row of cells first: short inner loops are slow.
    shape = (len(image), output_size[0], output_size[1], y.shape[2], x.shape[2])

    def along_x(values: Tensor) -> Tensor:
        return values[:, None, :, None, :].expand(-1, 1, *shape[2:]).flatten(2)

    def along_y(values: Tensor) -> Tensor:
        return values.repeat_interleave(shape[4], dim=2).repeat(1, 1, shape[2])

    pixels = along_y(row).add_(along_x(x.int())).view(-1, taps)
    weights = along_y(y_weight).mul_(along_x(x_weight)).view(-1, taps).to(table.dtype)
    cells = _SparseProduct.apply(table.view(-1, channels), pixels, weights)
    return cells.view(*shape[:3], channels)


class _SparseProduct(torch.autograd.Function):
    """Weighted sums of a table's rows. The backward is the same product, transposed.

    ``embedding_bag``'s own backward takes one row at a time, and twice as long.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.length = len(table)
        return F.embedding_bag(
            rows, table.detach(), mode="sum", per_sample_weights=weights.detach()
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows, weights = ctx.saved_tensors
        ordered, order = rows.flatten().sort(stable=True)
        starts = torch.searchsorted(
            ordered, torch.arange(ctx.length, device=rows.device, dtype=rows.dtype)
        )
        sources = order.int().div_(rows.shape[1], rounding_mode="trunc")
        shares = weights.flatten().index_select(0, order)
        table_grad = F.embedding_bag(
            sources, grad.contiguous(), starts.int(), mode="sum", per_sample_weights=shares
        )
        return table_grad, None, None


class FastROIAlign(ROIAlign):
    """detectron2's ROIAlign layer on the fastest kernel for the device."""

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        if features.is_cpu and not torch.jit.is_tracing():
            return roi_align(features, rois, *settings)
        # The stock layer casts the boxes to the maps' type, and bfloat16 moves them by pixels.
        return torchvision.ops.roi_align(features.float(), rois, *settings).to(features.dtype)

    def __prepare_scriptable__(self) -> ROIAlign:
        return ROIAlign(self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
