"""Keeping oneDNN's store of generated code small."""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["in_few_sizes"]

_MOST_REGIONS, _LARGEST_SIDE = 256, 14


def in_few_sizes(convolve: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``convolve(x)`` for (R, C, H, W). Regions go in pieces whose sizes are powers of two.

    oneDNN keeps about half a megabyte for each layer and batch size that it has met, and in time a
    mask head meets every number of detections.
    """
    count = len(x)
    if count.bit_count() < 2 or count > _MOST_REGIONS or max(x.shape[2:]) > _LARGEST_SIDE:
        return convolve(x)
    sizes = [1 << bit for bit in range(count.bit_length()) if count >> bit & 1]
    return torch.cat([convolve(piece) for piece in x.split(sizes)])
