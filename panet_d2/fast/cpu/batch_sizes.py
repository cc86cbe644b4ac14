"""Cutting a batch into pieces of a few sizes, since oneDNN keeps code for each size."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["even_slices", "in_few_sizes"]

_PIECES = (128, 64, 32, 16, 8)
_LARGEST_SIDE = 14


def even_slices(length: int, count: int) -> list[slice]:
    """``count`` slices that cover ``length``, and differ in size by 1 at most."""
    bounds = (length * number // count for number in range(count + 1))
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def in_few_sizes(convolve: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``convolve(x)`` for (R, C, H, W). Regions go in pieces of a few fixed sizes, and the rest.

    oneDNN keeps about half a megabyte for each layer and batch size that it has met, and in time a
    mask head meets every number of detections.
    """
    if len(x) >= 2 * _PIECES[0] or max(x.shape[2:]) > _LARGEST_SIDE:
        return convolve(x)
    sizes = [size for size in _PIECES if len(x) & size]
    if rest := len(x) - sum(sizes):
        sizes.append(rest)
    return torch.cat([*map(convolve, x.split(sizes))]) if len(sizes) > 1 else convolve(x)
