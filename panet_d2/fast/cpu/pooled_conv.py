"""ROIAlign and then a 3×3 convolution, for inference, in whichever order is cheaper.

Both are linear. On a coarse level, a thousand regions have far more cells than the map has pixels.
So each of the kernel's nine taps is applied to the map, once, and the regions pool those products.
"""

from collections.abc import Iterator

import torch
from detectron2.layers import ROIAlign
from torch import Tensor

from ...layers.roi_align import bilinear_taps, region_extents
from ..private import OneDNN, pointwise
from .sums import WeightedSums, steps
from .winograd import Winograd, tile_costs

__all__ = ["pooled_conv"]

_LARGEST_TABLE_BYTES = 40 << 20
_SUMS_BYTES = 16 << 20
_SUM_COST = 4  # Measured: a step of a weighted sum takes this many of a matrix product's.
_PADDED = ([1, 1], [1, 1], [1, 1], 1)


def pooled_conv(
    library: OneDNN,
    features: Tensor,
    rois: Tensor,
    pool: ROIAlign,
    weight: Tensor,
    pieces: list[slice],
) -> Iterator[tuple[slice, Tensor]]:
    """``conv2d(pool(features, rois), weight, padding=1)``, as some rows and their values at a time.

    ``pieces`` are the rows to take together if the pooling comes first.
    """
    filters, channels = weight.shape[:2]
    costs = tile_costs((len(rois), channels, *pool.output_size), filters)
    tile = min(costs, key=costs.__getitem__)
    if pool.sampling_ratio > 0:
        projection = _Projection(features, rois, pool)
        fits = projection.maps[:, 0].numel() * 9 * filters * 4 <= _LARGEST_TABLE_BYTES
        if fits and projection.cost(filters) < costs[tile]:
            return projection.through(library, weight)
    convolve = Winograd(weight, tile) if tile else lambda x: library.conv(x, weight, None, _PADDED)
    return ((chosen, convolve(pool(features, rois[chosen]))) for chosen in pieces)


class _Projection:
    """Pools the products in two passes: across each row that a region touches, and then down."""

    def __init__(self, features: Tensor, rois: Tensor, pool: ROIAlign) -> None:
        image = rois[:, 0].int()
        self.maps, self.image = features[image.min() : image.max() + 1], image - image.min()
        start, extent = region_extents(rois, pool.spatial_scale, pool.aligned)
        (self.y, self.y_weights), (self.x, self.x_weights) = (
            _kernel_taps(start[:, axis], extent[:, axis], bins, pool.sampling_ratio, size)
            for axis, bins, size in zip((1, 0), pool.output_size, features.shape[2:], strict=True)
        )
        self.top = self.y.amin((1, 2))
        self.rows_touched = self.y.amax((1, 2)) - self.top + 1
        self.kernel_place = steps(3).repeat_interleave(2 * pool.sampling_ratio)
        # For each region, the weighted sums of both passes. Each gives one value for every filter.
        self.sums = self.x.shape[1] * (3 * self.rows_touched + self.y.shape[1])

    def cost(self, filters: int) -> float:
        taps = self.y.shape[2] * int(self.sums.sum())
        return filters * (9 * self.maps.numel() + _SUM_COST * taps)

    def through(self, library: OneDNN, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
        filters, channels = weight.shape[:2]
        # Channels-last, or oneDNN may not see that a batch of one map is so too.
        taps = weight.permute(3, 2, 0, 1).reshape(-1, 1, 1, channels).permute(0, 3, 1, 2)
        maps = self.maps.contiguous(memory_format=torch.channels_last)
        # A row of the table is a pixel's products with one column of the kernel.
        table = library.conv(maps, taps, None, pointwise()).permute(0, 2, 3, 1)
        # Tall regions take more memory, so fewer of them go together.
        piece = self.sums.cumsum(0) * filters * 4 // _SUMS_BYTES
        ends = piece.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        for chosen in map(slice, [0, *ends], ends):
            yield chosen, self._pool(table.reshape(-1, 3 * filters), chosen)

    def _pool(self, table: Tensor, chosen: slice) -> Tensor:
        height, width = self.maps.shape[2:]
        counts, top = self.rows_touched[chosen], self.top[chosen]
        down, across = self.y.shape[1], self.x.shape[1]
        # A strip is one row of the map under one region. Adding ``to_strip`` to a row finds it.
        region = torch.repeat_interleave(counts)
        to_strip = counts.cumsum(0, dtype=torch.int32) - counts - top
        row = self.image[chosen][region] * height + steps(len(region)) - to_strip[region]
        columns = (self.x[chosen] * 3 + self.kernel_place).index_select(0, region)
        weights = self.x_weights[chosen].index_select(0, region)
        strips = WeightedSums(columns + (row * width * 3)[:, None, None], weights)(table)
        strip = (self.y[chosen] + to_strip[:, None, None]) * (across * 3) + self.kernel_place
        sources = strip[:, :, None] + steps(across, 1) * 3
        cells = WeightedSums(sources, self.y_weights[chosen, :, None])
        output = cells(strips.view(-1, table.shape[1] // 3))
        return output.view(len(counts), down, across, -1).permute(0, 3, 1, 2)


def _kernel_taps(
    start: Tensor, extent: Tensor, bins: int, samples: int, size: int
) -> tuple[Tensor, Tensor]:
    """Along one axis: the pixels and weights of the bin before each, itself and the one after."""
    pixels, weights = bilinear_taps(start, extent, bins, samples, samples, size)
    near = steps(bins, 1) + steps(3) - 1
    inside, near = (near >= 0) & (near < bins), near.clamp(0, bins - 1)
    return pixels.int()[:, near].flatten(2), (weights[:, near] * inside[:, :, None]).flatten(2)
