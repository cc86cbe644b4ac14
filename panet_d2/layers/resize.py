"""Resizing whose sizes stay variable in a trace."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["average_to", "bicubic_matrix", "bilinear", "bilinear_matrix", "length", "positions"]


def length(x: Tensor, dim: int) -> Tensor:
    """A size as a tensor, which it already is while tracing."""
    size: Any = x.shape[dim]
    return size if isinstance(size, Tensor) else torch.tensor(size)


def positions(count: Any, like: Tensor) -> Tensor:
    """0, 1, ... on ``like``'s device, in float32 or finer."""
    precise = torch.promote_types(like.dtype, torch.float32)
    return torch.arange(count, device=like.device).to(precise)


def bilinear(x: Tensor, size: Sequence[Any], *, align_corners: bool = False) -> Tensor:
    if not torch.jit.is_tracing() and tuple(x.shape[-2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=align_corners)


def bilinear_matrix(old: Any, new: Any, like: Tensor, *, align_corners: bool = False) -> Tensor:
    """(new, old): the weights of a bilinear resize along one axis."""
    steps = positions(old, like)
    identity = (steps[:, None] == steps).to(steps.dtype)[None, None]
    return bilinear(identity, (new, old), align_corners=align_corners)[0, 0]


def bicubic_matrix(old: int, new: Any, like: Tensor) -> Tensor:
    """(new, old): the weights of an antialiased bicubic resize along one axis, as Pillow's."""
    centres = positions(new, like) + 0.5
    scale = old / (centres[-1] + 0.5)
    x = ((positions(old, like) + 0.5 - centres[:, None] * scale) / scale.clamp(min=1)).abs()
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far * (x < 2))
    return (weights / weights.sum(1, keepdim=True)).to(like.dtype)


def average_to(x: Tensor, size: Sequence[Any]) -> Tensor:
    """``adaptive_avg_pool2d``, which ONNX has only for fixed sizes."""
    if not torch.jit.is_tracing():
        return x if x.shape[-2:] == tuple(size) else F.adaptive_avg_pool2d(x, (size[0], size[1]))

    def weights(old: Any, new: Any) -> Tensor:
        cell, pixel = torch.arange(new)[:, None], torch.arange(old)
        inside = (((pixel + 1) * new > cell * old) & (pixel * new < (cell + 1) * old)).to(x.dtype)
        return inside / inside.sum(1, keepdim=True)

    return weights(x.shape[2], size[0]) @ x @ weights(x.shape[3], size[1]).transpose(0, 1)
