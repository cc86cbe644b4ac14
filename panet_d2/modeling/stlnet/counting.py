"""The quantisation and counting operators, as functions of tensors.

Mixed precision would blur the levels, so callers run these in float32 or finer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["QUANTIZERS", "co_occurrence", "histogram", "quantize", "similarity", "unit"]

QUANTIZERS = ("code", "paper")
_SMALLEST_NORM = 1e-12
_NO_COUNTS = 1e-6  # A constant map has none, and must not give 0 / 0.


def unit(vectors: Tensor) -> Tensor:
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp(_SMALLEST_NORM)


def similarity(pixels: Tensor, means: Tensor) -> Tensor:
    """(N, P, G): the cosine of each of (N, P, C) pixels with each of (N, G, C) vectors."""
    norms = torch.linalg.vector_norm(pixels, dim=2, keepdim=True).clamp(_SMALLEST_NORM)
    return pixels @ unit(means).transpose(1, 2) / norms


def quantize(values: Tensor, count: int, kind: str = "code") -> tuple[Tensor, Tensor]:
    """(..., P) similarities to the (..., count) level centres and the (..., P, count) encoding.

    The authors' code and their paper differ in the centres and the gate: ``kind`` says which.
    """
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    step, paper = (high - low) / count, kind == "paper"
    levels = torch.arange(count, device=values.device)
    centres = low + (levels + (1 if paper else 0.5)) * step

    def encode(offsets: Tensor) -> Tensor:
        if paper:
            gate = (offsets >= -0.5 / count) & (offsets < 0.5 / count)
        else:
            gate = offsets.abs() < step[..., None]
        return (1 - offsets.abs()) * gate

    if paper or count <= 8:
        return centres, encode(centres[..., None, :] - values[..., None])
    # The code's gate lets a pixel reach only the two levels around it.
    below = ((values - low) / step - 0.5).detach().nan_to_num().floor().clamp(0, count - 2)
    near = below.long()[..., None] + levels[:2]
    shares = encode(low[..., None] + (near + 0.5) * step[..., None] - values[..., None])
    return centres, shares.new_zeros(*values.shape, count).scatter(-1, near, shares)


def histogram(encoding: Tensor) -> Tensor:
    """(..., P, levels) to each level's share of the counts."""
    counts = encoding.sum(-2)
    return counts / (counts.sum(-1, keepdim=True) + _NO_COUNTS)


def co_occurrence(encoding: Tensor, offset: Sequence[int] = (1, 1)) -> Tensor:
    """(..., H, W, levels) to the share of pairs whose pixel is at the row's level, and whose
    neighbour, ``offset`` down and to the right, is at the column's."""
    down, right = offset
    pixel = encoding[..., : -down or None, : -right or None, :].flatten(-3, -2)
    table = pixel.transpose(-1, -2) @ encoding[..., down:, right:, :].flatten(-3, -2)
    return table / (table.sum((-1, -2), keepdim=True) + _NO_COUNTS)
