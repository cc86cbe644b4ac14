"""GroupNorm and ReLU on channels-last CPU maps, in a few passes that vectorise over channels.

torch's kernel works group by group, on runs of 2 to 8 values, and takes a new buffer for each step.
"""

from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["group_norm_"]

_VALUES_AT_ONCE = 1 << 19


def _as_rows(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _channel_dot(a: Tensor, b: Tensor) -> Tensor:
    """``(a * b).sum(1, keepdim=True)`` for (N, P, C), with a product that stays in the cache."""
    images, pixels = (max(_VALUES_AT_ONCE // size, 1) for size in (a[0].numel(), a.shape[2]))
    total = a.new_zeros(len(a), 1, a.shape[2])
    for n in range(0, len(a), images):
        for p in range(0, a.shape[1], pixels):
            part = slice(n, n + images), slice(p, p + pixels)
            total[n : n + images] += (a[part] * b[part]).sum(1, keepdim=True)
    return total


def _group_mean(sums: Tensor, groups: int, pixels: int) -> Tensor:
    """From each channel's sum, (N, 1, C), to its group's mean, in the same shape."""
    size = sums.shape[2] // groups
    # A pooling, because a sum over so short a last axis is slow.
    means = torch.nn.functional.avg_pool1d(sums, size) / pixels
    return means.repeat_interleave(size, dim=2)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        norm: nn.GroupNorm,
        relu: bool,
        keep: bool,
    ) -> Tensor:
        centred, groups = _as_rows(x.detach()), norm.num_groups
        pixels = centred.shape[1]
        centred -= _group_mean(centred.sum(1, keepdim=True), groups, pixels)
        inverse = (_group_mean(_channel_dot(centred, centred), groups, pixels) + norm.eps).rsqrt_()
        output = torch.empty_like(x) if keep else x
        torch.addcmul(bias, centred, inverse * weight, out=_as_rows(output))
        ctx.groups, ctx.relu = groups, relu
        ctx.save_for_backward(centred, inverse, weight, output.relu_() if relu else None)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        centred, inverse, weight, output = ctx.saved_tensors
        # Our own copy, which becomes the input's gradient.
        grad = grad.to(memory_format=torch.channels_last, copy=not ctx.relu)
        grad = torch.ops.aten.threshold_backward(grad, output, 0) if ctx.relu else grad
        rows, pixels = _as_rows(grad), centred.shape[1]
        sums, dots = rows.sum(1, keepdim=True), _channel_dot(rows, centred) * inverse
        shift = _group_mean(sums * weight, ctx.groups, pixels) * -inverse
        slope = _group_mean(dots * weight, ctx.groups, pixels) * -inverse.square()
        torch.addcmul(shift, rows, inverse * weight, out=rows).addcmul_(centred, slope)
        return grad, dots.sum((0, 1)), sums.sum((0, 1)), None, None, None


def group_norm_(x: Tensor, norm: nn.GroupNorm, relu: bool) -> Tensor:
    """``norm(x)``, then a ReLU if asked. It overwrites ``x``, which nothing else may hold."""
    x = x.contiguous(memory_format=torch.channels_last)
    return _GroupNorm.apply(x, norm.weight, norm.bias, norm, relu, torch.is_grad_enabled())
