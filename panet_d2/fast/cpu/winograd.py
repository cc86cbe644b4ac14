"""3×3 convolution on the CPU with up to 5.4 times fewer multiplications (Lavin and Gray, 2016).

An m×m tile of outputs needs (m + 2)² products for each pair of channels, not 9m². The tiles go
through in chunks that fit the cache: transform, one matrix product for each point of the
transformed tile, transform back.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..private import onednn

__all__ = ["best_tile", "winograd_conv"]

_TILES = (4, 6, 7)
_CHUNK_BYTES = 6 << 20
_KERNEL_BYTES = 24 << 20
# Measured costs. A transform, for each point and channel, is worth this many multiplications...
_TRANSFORM_COST = 130
# ...and transforming the weights is worth this many tiles.
_WEIGHT_COST = 170
# Without AVX-512, direct convolution is slow enough that narrow layers gain too, in training.
_TRAINING_TRANSFORM_COST = 130 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 60


def best_tile(shape: torch.Size, out_channels: int) -> int:
    """The cheapest tile for an (N, C, H, W) input, or 0 if direct convolution is about as cheap."""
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
    return min(costs, key=costs.__getitem__)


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


def _tile_chunks(x: Tensor, matrix: Tensor, tile: int, step: int) -> Iterator[Tensor]:
    """``matrix @ patch @ matrix.T`` for the patch of every tile, as (tiles, n², C).

    A chunk is ``step`` rows of tiles, and overwrites the one before. The patch is the tile, or
    the tile with a margin of 1, whichever ``matrix`` is as wide as.
    """
    images, channels, height, width = x.shape
    points, span = matrix.shape
    table = x.permute(0, 2, 3, 1).contiguous().view(-1, channels)

    def along(size: int) -> tuple[Tensor, Tensor]:
        place = torch.arange(0, size, tile)[:, None] + torch.arange(span) - (span - tile) // 2
        return place.clamp(0, size - 1).int(), (place >= 0) & (place < size)

    (y, y_inside), (x_, x_inside) = along(height), along(width)
    # One bag for each tile, point and patch column. Weights of zero stand in for padding.
    shape = (len(y), len(x_), points, span, span)
    pixels = (y[:, None, None, None, :] * width + x_[:, None, :, None]).expand(shape).flatten(1)
    inside = y_inside[:, None, None, None, :] & x_inside[:, None, :, None]
    weights = (matrix[:, None, :] * inside).flatten(1)
    buffer = x.new_empty(min(step, images * len(y)) * len(x_) * points, points, channels)

    def transform(rows: Tensor) -> Tensor:
        row = rows % len(y)
        columns = F.embedding_bag(
            pixels.index_select(0, row)
            .add_((rows // len(y) * (height * width))[:, None])
            .view(-1, span),
            table,
            mode="sum",
            per_sample_weights=weights.index_select(0, row).view(-1, span),
        ).view(-1, span, channels)
        both = torch.bmm(matrix.expand(len(columns), -1, -1), columns, out=buffer[: len(columns)])
        return both.view(-1, points**2, channels)

    return map(transform, torch.arange(images * len(y), dtype=torch.int32).split(step))


def _rows_per_chunk(shape: torch.Size, out_channels: int, tile: int) -> int:
    down, across = math.ceil(shape[2] / tile), math.ceil(shape[3] / tile)
    rows = max(_CHUNK_BYTES // (4 * across * (tile + 2) ** 2 * max(shape[1], out_channels)), 1)
    return rows - rows % down if rows >= down else rows


def _convolve(
    x: Tensor, weight: Tensor, tile: int, finish: Callable[[Tensor], Tensor] | None
) -> Tensor:
    images, channels, height, width = x.shape
    to_points, kernel_to_points, to_pixels = _matrices(tile)
    filters, points = len(weight), tile + 2
    down, across = math.ceil(height / tile), math.ceil(width / tile)
    step = _rows_per_chunk(x.shape, filters, tile)
    # The products are a grouped 1×1 convolution, as oneDNN is twice as fast as MKL on AMD CPUs.
    geometry, library = ([0, 0], [1, 1], [1, 1], points**2), onednn()
    assert library, "the caller checks for oneDNN"
    kernels = library.packed(
        (kernel_to_points @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, channels, 1, 1),
        geometry,
        [1, points**2 * channels, step * across, 1],
    )
    # The last transform also puts the pixels in order: one bag for each pixel of a chunk.
    row, column = torch.arange(step * tile)[:, None, None], torch.arange(width)[:, None]
    bags = (
        ((row // tile * across + column // tile) * tile + row % tile) * points
        + torch.arange(points)
    ).int()
    shares = to_pixels[column[:, 0] % tile].expand(len(bags), -1, -1).contiguous()
    real_rows = (torch.arange(images * down * tile) % (down * tile) < height).split(step * tile)

    output = torch.empty(images, filters, height, width, memory_format=torch.channels_last)
    pixels, done = output.permute(0, 2, 3, 1).view(-1, filters), 0
    whole_images = step % down == 0
    for chunk, real in zip(_tile_chunks(x, to_points, tile, step), real_rows, strict=True):
        as_map = chunk.view(1, len(chunk), 1, -1).permute(0, 3, 1, 2)
        products = library.conv(as_map, kernels, None, geometry).permute(0, 2, 3, 1)
        products = products.reshape(len(chunk), points, -1)
        chosen = bags[: len(real)][real] if height % tile else bags[: len(real)]
        spare = chunk.resize_(len(chunk), tile, points * filters)
        rows = torch.bmm(to_pixels.expand(len(chunk), -1, -1), products, out=spare).view(
            -1, filters
        )
        del products  # So that its memory, still in the cache, is used next.
        shared = shares[: len(chosen)].view(-1, points)
        result = F.embedding_bag(
            chosen.view(-1, points), rows, mode="sum", per_sample_weights=shared
        )
        if finish and whole_images:  # While the chunk is still in the cache.
            result = finish(result.view(-1, height, width, filters).permute(0, 3, 1, 2))
            result = result.permute(0, 2, 3, 1).reshape(-1, filters)
        pixels[done : done + len(result)] = result
        done += len(result)
        del result
    return finish(output) if finish and not whole_images else output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tile: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tile = tile
        return _convolve(x, weight, tile, None)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), tile = ctx.saved_tensors, ctx.tile
        grad = grad.contiguous(memory_format=torch.channels_last)
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _convolve(grad, weight.flip(2, 3).transpose(0, 1), tile, None)
        if ctx.needs_input_grad[1]:
            to_points, kernel_to_points, to_pixels = _matrices(tile)
            step = 2 * _rows_per_chunk(x.shape, len(weight), tile)
            total = x.new_zeros(len(kernel_to_points), *weight.shape[:2])
            grads = _tile_chunks(grad, to_pixels.T.contiguous(), tile, step)
            for outer, inner in zip(grads, _tile_chunks(x, to_points, tile, step), strict=True):
                total.baddbmm_(outer.permute(1, 2, 0), inner.transpose(0, 1))
            kernels = (kernel_to_points.T @ total.flatten(1)).view(3, 3, *weight.shape[:2])
            weight_grad = torch.empty_like(weight).copy_(kernels.permute(2, 3, 0, 1))
        return x_grad, weight_grad, None


def winograd_conv(
    x: Tensor, weight: Tensor, tile: int, finish: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """``finish(F.conv2d(x, weight, padding=1))`` for float32, in channels-last layout.

    ``finish`` must treat each of the N images by itself, and may work in place.
    """
    if torch.is_grad_enabled():
        output = _Convolution.apply(x, weight, tile)
        return finish(output) if finish else output
    return _convolve(x, weight, tile, finish)
