"""GroupNorm and ReLU in one step that stays channels-last, and in the precision of its input."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checked import CHECKS, assert_same_function, example, launch, usable

__all__ = ["fused_group_norm"]

_VALUES_AT_ONCE = 2048
_PIXELS_A_PROGRAM = 256  # A region's grid is one program's, and a map is shared among many.
_WIDEST_GROUP = 64


def fused_group_norm(x: Tensor, norm: nn.GroupNorm, relu: bool) -> Tensor | None:
    """``norm(x)`` for (N, C, H, W), through a ReLU if asked; or None if the kernel cannot."""
    channels, groups = norm.num_channels, norm.num_groups
    suits = channels <= min(_VALUES_AT_ONCE, groups * _WIDEST_GROUP) and x.dtype != torch.float64
    if suits and usable("GroupNorm", x.device, x.dtype, channels, groups, relu):
        return _by_kernel(x, norm.weight, norm.bias, groups, norm.eps, relu)
    return None


def _by_kernel(x: Tensor, weight: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    output, _ = _forward(x.permute(0, 2, 3, 1), weight.float(), bias.float(), *settings)
    return output.permute(0, 3, 1, 2)


def _run(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, relu: bool, *backward: Tensor
) -> tuple[Tensor, Tensor]:
    """The output and each image's sums, (N, 2, C). Backward takes the gradient and those sums."""
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    images, height, width, channels = x.shape
    parts = min(math.ceil(height * width / _PIXELS_A_PROGRAM), 1024)
    sizes, grid = (height * width, math.ceil(height * width / max(parts, 1)), eps), (images, parts)
    lanes = 1 << (channels - 1).bit_length()
    constants = {"CHANNELS": channels, "GROUP": channels // groups, "LANES": lanes}
    constants |= {"BLOCK": _VALUES_AT_ONCE // lanes, "RELU": relu, "BACKWARD": bool(backward)}
    partial, output = weight.new_empty(images, parts, 2, channels), torch.empty_like(x)
    grad, sums = (part.contiguous() for part in backward or (x, partial))
    launch("group_norm_sums", grid, x, grad, sums, weight, bias, partial, *sizes, **constants)
    totals = partial.sum(1) if parts != 1 else partial[:, 0]
    sums = sums if backward else totals
    launch("group_norm", grid, x, grad, sums, totals, weight, bias, output, *sizes, **constants)
    return output, totals


@torch.library.custom_op("panet_d2::group_norm", mutates_args=())
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, relu: bool
) -> tuple[Tensor, Tensor]:
    return _run(x, weight, bias, groups, eps, relu)


@torch.library.custom_op("panet_d2::group_norm_backward", mutates_args=())
def _backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    sums: Tensor,
    grad: Tensor,
    groups: int,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    return _run(x, weight, bias, groups, eps, relu, grad, sums)


def _empty_results(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(x.shape[0], 2, x.shape[3])


def _remember(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[3:]


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple:
    x_grad, sums = _backward(*ctx.saved_tensors, grad, *ctx.settings)
    return x_grad, sums[:, 1].sum(0), sums[:, 0].sum(0), None, None, None


_forward.register_fake(_empty_results)
_backward.register_fake(_empty_results)
_forward.register_autograd(_gradients, setup_context=_remember)


def _check(
    device: torch.device, dtype: torch.dtype, channels: int, groups: int, relu: bool
) -> None:
    # Few distinct values, so that none is likely to lie within rounding of the ReLU's corner.
    x = (example(2, channels, 17, 16, device=device) * 8).floor().to(dtype)
    weight, bias = example(2, channels, device=device, seed=2) - 0.5
    finish = F.relu if relu else torch.clone
    assert_same_function(
        lambda *inputs: _by_kernel(*inputs, groups, 1e-5, relu),
        lambda x, weight, bias: finish(F.group_norm(x, groups, weight, bias)),
        [x, weight, bias],
    )


CHECKS["GroupNorm"] = _check
