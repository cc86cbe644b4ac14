"""Subclasses of the stock layers that give the same results sooner. They add no state to save."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlign
from torch import Tensor, nn

from ..layers.eager import is_eager
from ..layers.full_precision import full_precision
from ..layers.roi_align import FastROIAlign
from ..modeling.panet.box_head import NormedLinear
from .cpu.group_norm import group_norm_
from .cpu.winograd import best_tile, winograd_conv
from .kernels.group_norm import fused_group_norm
from .kernels.roi_align import pool_levels
from .private import OneDNN, is_watched, onednn, write_count

__all__ = ["REPLACEMENTS", "FastConv2d", "kept_weights", "onednn_for", "runs_in_pieces"]


def onednn_for(x: Tensor) -> OneDNN | None:
    """oneDNN's fused operators, if they can take this input."""
    if not (is_eager() and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0):
        return None
    return None if torch.is_autocast_enabled("cpu") else onednn()


class _FastConv(nn.Conv2d):
    """Channels-last, with frozen BN folded in and the fastest kernel for the shape."""

    norm: Any
    use_kernels = True
    _cache: dict[object, tuple[tuple, Any]] | None = None

    @property
    def geometry(self) -> tuple:
        return self.padding, self.stride, self.dilation, self.groups

    @property
    def is_ordinary_3x3(self) -> bool:
        usual = self.geometry == ((1, 1), (1, 1), (1, 1), 1) and self.padding_mode == "zeros"
        return usual and self.kernel_size == (3, 3)

    def _cached(self, name: object, sources: list[Tensor], make: Callable[[], Any]) -> Any:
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

    def _norm_folds(self) -> bool:
        norm: Any = getattr(self, "norm", None)
        if type(norm) is nn.BatchNorm2d and not (norm.training or torch.is_grad_enabled()):
            return norm.affine and norm.track_running_stats
        return type(norm) is FrozenBatchNorm2d

    @property
    def unfolded_norm(self) -> Any:
        return None if self._norm_folds() else getattr(self, "norm", None)

    def _statistics(self) -> list[Tensor]:
        norm = self.norm
        return [norm.weight, norm.bias, norm.running_mean, norm.running_var]

    def folded(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, with a norm of fixed statistics folded in."""
        if not self._norm_folds():
            return self.weight, self.bias
        norm, statistics = self.norm, self._statistics()

        def affine() -> tuple[Tensor, Tensor]:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            return scale[:, None, None, None], norm.bias - norm.running_mean * scale

        scale, shift = self._cached("affine", statistics, affine)
        bias = shift if self.bias is None else shift + self.bias * scale.flatten()
        return self.weight * scale, bias

    def _weights_for(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """For inference on a GPU, they are kept folded and in the precision of the pass."""
        # On the CPU a second copy of the weights would cost more in memory than it saves in time.
        if x.is_cpu or self.training or torch.is_grad_enabled() or not is_eager():
            return self.folded()
        mixed = x.is_cuda and torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda") if mixed else self.weight.dtype
        sources = [self.weight] if self.bias is None else [self.weight, self.bias]
        return self._cached(
            dtype,
            sources + self._statistics() if self._norm_folds() else sources,
            lambda: tuple(None if part is None else part.to(dtype) for part in self.folded()),
        )

    def _ends_in_relu(self) -> bool:
        activation = getattr(self, "activation", None)
        return type(activation) is nn.ReLU or activation is F.relu

    def finish(
        self,
        y: Tensor,
        bias: Tensor | None = None,
        relu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The steps after the convolution, in place: bias, norm, activation, residual, ReLU."""
        norm, activation = self.unfolded_norm, getattr(self, "activation", None)
        if residual is None and self._ends_in_relu():
            activation, relu = None, True
        y = y if bias is None else y.add_(bias[:, None, None])
        if type(norm) is nn.GroupNorm and norm.affine:
            if activation is None and residual is None:
                return self._group_norm(y, norm, relu)
            y = self._group_norm(y, norm, relu=False)
        elif norm is not None:
            y = norm(y)
        y = y if activation is None else activation(y)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y

    def _group_norm(self, y: Tensor, norm: nn.GroupNorm, relu: bool) -> Tensor:
        if onednn_for(y):
            return group_norm_(y, norm, relu)
        if self.use_kernels and not torch.jit.is_tracing():
            fused = fused_group_norm(y, norm, relu)
            if fused is not None:
                return fused
        if y.is_cuda and y.dtype == torch.bfloat16:
            # Autocast would go to float32 and back; the kernel sums in float32 either way.
            with full_precision(y.device):
                affine = norm.weight.to(y.dtype), norm.bias.to(y.dtype)
                y = F.group_norm(y, norm.num_groups, *affine, norm.eps)
        else:
            y = norm(y)
        return y.relu_() if relu else y

    def forward(
        self, x: Tensor, *, relu: bool = False, residual: Tensor | None = None, reuse: bool = False
    ) -> Tensor:
        """The stock result, plus ``residual`` if given, through a ReLU if asked.

        ``reuse`` allows the result to overwrite ``residual``, or without one, ``x``.
        """
        if self.padding_mode != "zeros" or x.dim() != 4:  # Never so in a residual block.
            return super().forward(x)
        (weight, bias), norm = self._weights_for(x), self.unfolded_norm
        x = x.contiguous(memory_format=torch.channels_last)
        library = None if isinstance(self.padding, str) else onednn_for(x)
        if library and (tile := self.is_ordinary_3x3 and best_tile(x.shape, self.out_channels)):
            if residual is None and (norm is None or type(norm) is nn.GroupNorm):
                return winograd_conv(x, weight, tile, lambda y: self.finish(y, bias, relu), reuse)
            return self.finish(winograd_conv(x, weight, tile), bias, relu, residual)
        if not library or torch.is_grad_enabled():
            y = F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
            return self.finish(y, None, relu, residual)
        if norm is None and residual is None and self._ends_in_relu():
            return library.conv(x, weight, bias, self.geometry, relu=True)
        if norm is not None or getattr(self, "activation", None) is not None:
            return self.finish(library.conv(x, weight, bias, self.geometry), None, relu, residual)
        if residual is None:
            return library.conv(x, weight, bias, self.geometry, relu)
        total = residual.to(memory_format=torch.channels_last, copy=not reuse)
        return library.add_conv_(total, x, weight, bias, self.geometry, relu)


class FastConv2d(_FastConv, Conv2d):
    pass


class FastTorchConv2d(_FastConv):
    pass


def kept_weights(modules: list[nn.Module]) -> list[object]:
    """The folded and converted weights that these modules now compute with."""
    convs = (module for module in modules if isinstance(module, _FastConv))
    return [kept for conv in convs for kept in (conv._cache or {}).values()]


def runs_in_pieces(layer: nn.Module, x: Tensor) -> bool:
    """Whether CPU inference may run this layer on parts of ``x`` with nobody the wiser."""
    if torch.is_grad_enabled() or not onednn_for(x) or not isinstance(layer, FastConv2d):
        return False
    norm = layer.unfolded_norm
    by_image = norm is None or type(norm) is nn.GroupNorm
    return by_image and not any(map(is_watched, layer.modules()))


class KernelROIAlign(FastROIAlign):
    """For the models that do not take the padded passes, such as Cascade R-CNN."""

    use_kernels = True

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        if features.is_cpu or features.dtype == torch.float64 or not is_eager():
            return super().forward(features, rois)
        return pool_levels([features], rois, None, [self], self.use_kernels)[0]


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if (library := onednn_for(x)) and not torch.is_grad_enabled():
            return library.linear(x, self.weight, self.bias)
        return super().forward(x)


class FastNormedLinear(NormedLinear, FastLinear):
    pass


REPLACEMENTS: dict[type, type] = {
    FastROIAlign: KernelROIAlign,
    ROIAlign: KernelROIAlign,
    Conv2d: FastConv2d,
    nn.Conv2d: FastTorchConv2d,
    nn.Linear: FastLinear,
    NormedLinear: FastNormedLinear,
}
