"""3×3 convolution on the CPU with up to 5.4 times fewer multiplications (Lavin and Gray, 2016).

An m×m tile of outputs needs (m + 2)² products for each pair of channels, not 9m². The tiles go
through in chunks that fit the cache: transform, one matrix product for each point of the
transformed tile, transform back.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..private import OneDNN, onednn, pointwise
from .batch_sizes import even_slices
from .sums import WeightedSums, steps

__all__ = ["Winograd", "best_tile", "tile_costs", "winograd_conv"]

Finish = Callable[[Tensor], Tensor]

_TILES = (4, 6, 7)
_CHUNK_BYTES = 9 << 20
_KERNEL_BYTES = 24 << 20
# Measured costs. A transform, for each point and channel, is worth this many multiplications...
_TRANSFORM_COST = 130
# ...and transforming the weights is worth this many tiles.
_WEIGHT_COST = 170
# Without AVX-512, direct convolution is slow enough that narrow layers gain too, in training.
_TRAINING_TRANSFORM_COST = 130 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 60


def best_tile(shape: Sequence[int], out_channels: int) -> int:
    """The cheapest tile for an (N, C, H, W) input, or 0 if direct convolution is about as cheap."""
    costs = tile_costs(shape, out_channels)
    return min(costs, key=costs.__getitem__)


def tile_costs(shape: Sequence[int], out_channels: int) -> dict[int, float]:
    """The time that each tile takes, counted in a matrix product's multiplications."""
    images, channels, height, width = shape
    pairs = channels * out_channels
    transform = _TRAINING_TRANSFORM_COST if torch.is_grad_enabled() else _TRANSFORM_COST
    costs = {0: 0.8 * 9 * images * height * width * pairs}
    for tile in _TILES:
        # The largest tile rounds three times worse: only for region grids, which it fits exactly.
        fits = tile < 7 or height % 7 == width % 7 == 0
        if fits and (tile + 2) ** 2 * pairs * 4 <= _KERNEL_BYTES:
            tiles = images * math.ceil(height / tile) * math.ceil(width / tile)
            transforms = tiles * transform * (channels + out_channels)
            costs[tile] = (tile + 2) ** 2 * ((tiles + _WEIGHT_COST) * pairs + transforms)
    return costs


@functools.cache
def _matrices(tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """The transforms of the input (n, n), the flattened kernel (n², 9) and the output (m, n).

    Toom–Cook on n = m + 2 directions spread evenly over a half circle. For large tiles these
    round several times better than the customary 0, ±1, ±2, ±1/2.
    """
    angles = torch.arange(tile + 2, dtype=torch.float64)[:, None] * math.pi / (tile + 2)

    def evaluate(terms: int) -> Tensor:
        powers = torch.arange(terms)
        return angles.sin() ** powers * angles.cos() ** (terms - 1 - powers)

    matrices = (
        evaluate(tile + 2).inverse().T,
        torch.kron(evaluate(3), evaluate(3)),
        evaluate(tile).T,
    )
    first, second, third = (matrix.float().contiguous() for matrix in matrices)
    return first, second, third


def _chunks(shape: Sequence[int], tile: int, budget: int) -> Iterator[tuple[slice, slice]]:
    """Images and rows that take about ``budget`` tiles: whole images, or a band of one."""
    images, _, height, width = shape
    down, across = math.ceil(height / tile), math.ceil(width / tile)
    groups = math.ceil(images / max(budget // (down * across), 1))
    bands = min(math.ceil(down * across / budget), down)
    # Chunks of about one size share one layout of the kernels.
    for group, band in itertools.product(even_slices(images, groups), even_slices(down, bands)):
        yield group, slice(band.start * tile, min(band.stop * tile, height))


def _tile_budget(channels: int, tile: int) -> int:
    return max(_CHUNK_BYTES // (4 * (tile + 2) ** 2 * channels), 1)


class _ToPoints:
    """``matrix @ patch @ matrix.T`` for the patch of each tile, as (tiles, n² + spare, C).

    The patch is the tile, or the tile with a margin of 1, whichever ``matrix`` is as wide as.
    """

    def __init__(self, matrix: Tensor, tile: int, spare: int = 0) -> None:
        self.matrix, self.tile, self.spare = matrix, tile, spare
        self.margin = (matrix.shape[1] - tile) // 2
        self._passes: dict[tuple, tuple[WeightedSums, WeightedSums]] = {}

    def __call__(self, x: Tensor, images: slice, rows: slice) -> Tensor:
        top = max(rows.start - self.margin, 0)
        pixels = x[images, :, top : rows.stop + self.margin].permute(0, 2, 3, 1)
        key = *pixels.shape[:3], rows.start - top, math.ceil((rows.stop - rows.start) / self.tile)
        if key not in self._passes:
            self._passes[key] = self._plan(*key)
        down, across = self._passes[key]
        return across(down(pixels)).view(-1, len(self.matrix) ** 2 + self.spare, x.shape[1])

    def _windows(self, size: int, tiles: int, offset: int) -> tuple[Tensor, Tensor]:
        """Along one axis: each tile's K pixels, (tiles, K), and their weights, (tiles, n, K)."""
        span = self.matrix.shape[1]
        first, kept = steps(tiles, 1) * self.tile + offset - self.margin, min(span, size)
        # At an edge the window moves inwards, and weights of zero stand in for the padding.
        pixels = first.clamp(0, size - kept) + steps(kept)
        column = pixels - first
        weights = self.matrix[:, column.clamp(0, span - 1)] * ((column >= 0) & (column < span))
        return pixels, weights.transpose(0, 1)

    def _plan(
        self, images: int, height: int, width: int, offset: int, down: int
    ) -> tuple[WeightedSums, WeightedSums]:
        points = len(self.matrix)
        y, y_weights = self._windows(height, down, offset)
        x, x_weights = self._windows(width, math.ceil(width / self.tile), 0)
        # To (image, row of tiles, point down, column).
        sources = (steps(images, 4) * height + y[:, None, None]) * width + steps(width, 1)
        first = WeightedSums(sources, y_weights[:, :, None])
        # To (image and row of tiles, column of tiles, point).
        point = steps(points**2 + self.spare) % points**2
        sources = (steps(images * down, 3) * points + point[:, None] // points) * width + x[:, None]
        return first, WeightedSums(sources, x_weights[:, point % points])


def _packed(library: OneDNN, kernels: Tensor, tiles: int) -> Tensor:
    """(points, filters, channels), laid out for a chunk of this many tiles.

    The products are a grouped 1×1 convolution: oneDNN is twice as fast as MKL on AMD CPUs.
    """
    points, _, channels = kernels.shape
    input_shape = [1, points * channels, tiles, 1]
    return library.packed(kernels.view(-1, channels, 1, 1), pointwise(points), input_shape)


@functools.cache
def _layout(library: OneDNN, shape: tuple[int, int, int], tiles: int) -> bytes:
    return library.layout(_packed(library, torch.empty(shape), tiles))


class Winograd:
    """One layer's 3×3 kernels, transformed once for any number of inputs. It has no backward."""

    def __init__(self, weight: Tensor, tile: int) -> None:
        library = onednn()
        assert library, "the caller checks for oneDNN"
        to_points, _, self._to_pixels = _matrices(tile)
        filters, channels = weight.shape[:2]
        self.tile, self.filters, self._library = tile, filters, library
        self.budget = _tile_budget(max(filters, channels), tile)
        # With an even count of points, the tiles would all compete for the same cache lines.
        spare = 1 - tile % 2
        self._points = (tile + 2) ** 2 + spare
        self._to_points = _ToPoints(to_points, tile, spare)
        self._passes: dict[tuple, tuple[WeightedSums, WeightedSums]] = {}
        self._weight = weight.detach()
        self._by_layout: dict[bytes, Tensor] = {}

    def _kernels(self, tiles: int) -> Tensor:
        """oneDNN's layout depends on the chunk, and it is very slow to turn one into another."""
        shape = self._points, self.filters, self._weight.shape[1]
        layout = _layout(self._library, shape, tiles)
        if layout not in self._by_layout:
            _, kernel_to_points, _ = _matrices(self.tile)
            spare = torch.zeros(self._points - len(kernel_to_points), 9)
            taps = self._weight.permute(2, 3, 0, 1).reshape(9, -1).T
            kernels = self._library.linear(torch.cat([kernel_to_points, spare]), taps, None)
            self._by_layout[layout] = _packed(self._library, kernels.view(shape), tiles)
        return self._by_layout[layout]

    def pieces(self, x: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Some images, some of their rows, and the output there, for channels-last ``x``."""
        for images, rows in _chunks(x.shape, self.tile, self.budget):
            shape = len(x[images]), rows.stop - rows.start, x.shape[3]
            tiles = shape[0] * math.ceil(shape[1] / self.tile) * math.ceil(shape[2] / self.tile)
            kernels = self._kernels(tiles)
            points = self._to_points(x, images, rows)
            as_map = points.view(1, tiles, 1, -1).permute(0, 3, 1, 2)
            products = self._library.conv(as_map, kernels, None, pointwise(self._points))
            del points, as_map  # So that their memory, still in the cache, is used next.
            if shape not in self._passes:
                self._passes[shape] = self._plan(*shape)
            down, across = self._passes[shape]
            products = down(products.permute(0, 2, 3, 1).reshape(-1, self.filters))
            products = across(products)
            yield images, rows, products.view(*shape, -1).permute(0, 3, 1, 2)

    def _plan(self, images: int, height: int, width: int) -> tuple[WeightedSums, WeightedSums]:
        tile, points = self._to_pixels.shape
        down, across = math.ceil(height / tile), math.ceil(width / tile)
        # To (tile, row in the tile, point across).
        tiles = steps(images * down * across, 3)
        sources = tiles * self._points + steps(points, 1) + steps(points) * points
        first = WeightedSums(sources, self._to_pixels[:, None])
        # To (image, row, column).
        y, x = steps(height, 2), steps(width, 1)
        tiles = (steps(images, 3) * down + y // tile) * across + x // tile
        sources = (tiles * tile + y % tile) * points + steps(points)
        return first, WeightedSums(sources, self._to_pixels[x[:, 0] % tile])

    def __call__(self, x: Tensor, finish: Finish | None = None, reuse: bool = False) -> Tensor:
        """See :func:`winograd_conv`."""
        x = x.detach().contiguous(memory_format=torch.channels_last)
        shape = len(x), self.filters, *x.shape[2:]
        chunks = list(_chunks(shape, self.tile, self.budget))
        whole_images = chunks[0][1].stop == shape[2]
        finish = finish or (lambda y: y)
        if len(chunks) == 1:
            return finish(next(self.pieces(x))[2])
        if reuse and whole_images and shape == x.shape:
            output = x
        else:
            output = torch.empty(shape, memory_format=torch.channels_last)
        for images, rows, piece in self.pieces(x):
            # Whole images are finished while they are still in the cache.
            output[images, :, rows] = finish(piece) if whole_images else piece
        return output if whole_images else finish(output)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tile: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tile = tile
        return Winograd(weight, tile)(x).detach()  # As a view, it could not be finished in place.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), tile = ctx.saved_tensors, ctx.tile
        grad = grad.contiguous(memory_format=torch.channels_last)
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = Winograd(weight.flip(2, 3).transpose(0, 1), tile)(grad)
        if ctx.needs_input_grad[1]:
            to_points, kernel_to_points, to_pixels = _matrices(tile)
            total = x.new_zeros(len(kernel_to_points), *weight.shape[:2])
            of_grad, of_input = _ToPoints(to_pixels.T, tile), _ToPoints(to_points, tile)
            for chunk in _chunks(x.shape, tile, 2 * _tile_budget(max(weight.shape[:2]), tile)):
                outer, inner = of_grad(grad.detach(), *chunk), of_input(x.detach(), *chunk)
                total.baddbmm_(outer.permute(1, 2, 0), inner.transpose(0, 1))
            kernels = (kernel_to_points.T @ total.flatten(1)).view(3, 3, *weight.shape[:2])
            weight_grad = torch.empty_like(weight).copy_(kernels.permute(2, 3, 0, 1))
        return x_grad, weight_grad, None


def winograd_conv(
    x: Tensor, weight: Tensor, tile: int, finish: Finish | None = None, reuse: bool = False
) -> Tensor:
    """``finish(F.conv2d(x, weight, padding=1))`` for float32, in channels-last layout.

    ``finish`` must treat each of the N images by itself, and may work in place. ``reuse``
    allows the result to overwrite ``x``.
    """
    if torch.is_grad_enabled():
        output = _Convolution.apply(x, weight, tile)
        return finish(output) if finish else output
    return Winograd(weight, tile)(x, finish, reuse)
