"""Subclasses of the stock layers that give the same results sooner. They add no state to save."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn

from ..modeling.panet.box_head import NormedLinear
from .cpu.group_norm import group_norm_
from .cpu.winograd import best_tile, winograd_conv
from .private import OneDNN, onednn, write_count

__all__ = ["REPLACEMENTS", "FastConv2d", "is_eager"]


def is_eager() -> bool:
    return not (torch.jit.is_tracing() or torch.compiler.is_compiling())


def _onednn_for(x: Tensor) -> OneDNN | None:
    plain_float = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return onednn() if x.is_cpu and plain_float and is_eager() and x.numel() > 0 else None


class _FastConv(nn.Conv2d):
    """Channels-last, with frozen BN folded in and the fastest kernel for the shape."""

    norm: Any
    _cache: dict[str, tuple[tuple, Any]] | None = None

    def _cached(self, name: str, sources: list[Tensor], make: Callable[[], Any]) -> Any:
        """``make()``, again only once one of ``sources`` is written to, moved or replaced."""
        if not is_eager() or torch.is_inference_mode_enabled():
            return make()
        self._cache = self._cache or {}
        key = tuple((tensor.data_ptr(), write_count(tensor), tensor.dtype) for tensor in sources)
        if name not in self._cache or self._cache[name][0] != key:
            # Holding the sources keeps their addresses from being reused.
            self._cache[name] = key, (make(), [tensor.detach() for tensor in sources])
        return self._cache[name][1][0]

    def train(self, mode: bool = True) -> Self:
        self._cache = None
        return super().train(mode)

    def _folded(self) -> tuple[Tensor, Tensor | None]:
        norm = self.norm
        statistics = [norm.weight, norm.bias, norm.running_mean, norm.running_var]

        def affine() -> tuple[Tensor, Tensor]:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            return scale[:, None, None, None], norm.bias - norm.running_mean * scale

        scale, shift = self._cached("affine", statistics, affine)
        bias = shift if self.bias is None else shift + self.bias * scale.flatten()
        # On the CPU a second copy of the weights would cost more in memory than it saves in time.
        if self.training or self.weight.is_cpu or torch.is_grad_enabled():
            return self.weight * scale, bias
        return self._cached("weight", [self.weight, *statistics], lambda: self.weight * scale), bias

    def forward(
        self, x: Tensor, *, relu: bool = False, residual: Tensor | None = None, reuse: bool = False
    ) -> Tensor:
        """The stock result, plus ``residual`` if given, through a ReLU if asked.

        ``reuse`` allows the result to overwrite ``residual``.
        """
        if self.padding_mode != "zeros" or x.dim() != 4:  # Never so in a residual block.
            return super().forward(x)
        weight, bias = self.weight, self.bias
        norm: Any = getattr(self, "norm", None)
        activation = getattr(self, "activation", None)
        at_rest = type(norm) is nn.BatchNorm2d and not (norm.training or torch.is_grad_enabled())
        if type(norm) is FrozenBatchNorm2d or (
            at_rest and norm.affine and norm.track_running_stats
        ):
            (weight, bias), norm = self._folded(), None
        if residual is None and (type(activation) is nn.ReLU or activation is F.relu):
            activation, relu = None, True

        def finish(y: Tensor, bias: Tensor | None = None) -> Tensor:
            y = y if bias is None else y.add_(bias[:, None, None])
            if type(norm) is nn.GroupNorm and norm.affine and _onednn_for(y):
                if activation is None and residual is None:
                    return group_norm_(y, norm, relu)
                y = group_norm_(y, norm, relu=False)
            elif (
                type(norm) is nn.GroupNorm
                and norm.affine
                and y.dtype == torch.bfloat16
                and y.is_cuda
            ):
                # Autocast would go to float32 and back; the kernel sums in float32 either way.
                with torch.autocast("cuda", enabled=False):
                    affine = norm.weight.to(y.dtype), norm.bias.to(y.dtype)
                    y = F.group_norm(y, norm.num_groups, *affine, norm.eps)
            elif norm is not None:
                y = norm(y)
            y = y if activation is None else activation(y)
            y = y if residual is None else y.add_(residual)
            return y.relu_() if relu else y

        x = x.contiguous(memory_format=torch.channels_last)
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if (library := _onednn_for(x)) and not isinstance(self.padding, str):
            ordinary = self.kernel_size == (3, 3) and geometry == ((1, 1), (1, 1), (1, 1), 1)
            if tile := ordinary and best_tile(x.shape, self.out_channels):
                if residual is None and (norm is None or type(norm) is nn.GroupNorm):
                    return winograd_conv(x, weight, tile, lambda y: finish(y, bias))
                return finish(winograd_conv(x, weight, tile), bias)
            if norm is None and activation is None and not torch.is_grad_enabled():
                if residual is None:
                    return library.conv(x, weight, bias, geometry, relu)
                total = residual.to(memory_format=torch.channels_last, copy=not reuse)
                return library.add_conv_(total, x, weight, bias, geometry, relu)
        return finish(
            F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        )


class FastConv2d(_FastConv, Conv2d):
    pass


class FastTorchConv2d(_FastConv):
    pass


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if (library := _onednn_for(x)) and not torch.is_grad_enabled():
            return library.linear(x, self.weight, self.bias)
        return super().forward(x)


class FastNormedLinear(NormedLinear, FastLinear):
    pass


REPLACEMENTS: dict[type, type] = {
    Conv2d: FastConv2d,
    nn.Conv2d: FastTorchConv2d,
    nn.Linear: FastLinear,
    NormedLinear: FastNormedLinear,
}
