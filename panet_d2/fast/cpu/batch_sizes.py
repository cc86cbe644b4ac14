"""Keeping oneDNN's store of generated code small."""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["in_few_sizes"]

_PIECES = (128, 64, 32, 16, 8)
_LARGEST_SIDE = 14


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
