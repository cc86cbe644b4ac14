"""Every private name of torch that the fast path uses, and what it does if one is gone."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .cpu.batch_sizes import in_few_sizes

__all__ = ["OneDNN", "is_watched", "mark_dynamic", "onednn", "pointwise", "write_count"]


def is_watched(module: nn.Module) -> bool:
    """Whether a hook sees this module's inputs or outputs. If torch does not say, it may."""
    return bool(getattr(module, "_forward_hooks", 1) or getattr(module, "_forward_pre_hooks", 1))


def write_count(tensor: Tensor) -> object:
    """A value that changes when a tensor is written to. If torch does not say, it always does."""
    return object() if tensor.is_inference() else getattr(tensor, "_version", object())


def mark_dynamic(tensor: Tensor, *dims: int) -> Tensor:
    """Tell ``torch.compile`` that these sizes vary. Without this, it learns so by recompiling."""
    try:
        mark: Callable = operator.attrgetter("_dynamo.maybe_mark_dynamic")(torch)
    except AttributeError:
        return tensor
    mark(tensor, dims)
    return tensor


def pointwise(groups: int = 1) -> tuple:
    """The geometry of a 1×1 convolution."""
    return [0, 0], [1, 1], [1, 1], groups


class OneDNN:
    """oneDNN's fused operators, which ``torch.compile`` itself calls.

    A ``geometry`` is a convolution's padding, stride, dilation and groups.
    """

    def __init__(self, operators: Any) -> None:
        self._conv = operators._convolution_pointwise
        self._conv_into = operators._convolution_pointwise_.binary
        self._linear = operators._linear_pointwise
        self._pack = operators._reorder_convolution_weight
        self._describe = operators._get_mkldnn_serialized_md

    def conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple, relu: bool = False
    ) -> Tensor:
        arguments: tuple = weight, bias, *geometry, "relu" if relu else "none", [], ""
        return in_few_sizes(lambda piece: self._conv(piece, *arguments), x)

    def add_conv_(
        self,
        total: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: tuple,
        relu: bool,
    ) -> Tensor:
        last = "relu" if relu else "none"
        return self._conv_into(total, x, weight, bias, *geometry, "add", None, last, [], None)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._linear(x, weight, bias, "none", [], "")

    def packed(self, weight: Tensor, geometry: tuple, input_shape: list[int]) -> Tensor:
        """The weight in the layout that :meth:`conv` would otherwise make at each call."""
        return self._pack(weight, *geometry, input_shape)

    def layout(self, packed: Tensor) -> bytes:
        """It is equal for two results of :meth:`packed` that are laid out alike."""
        return bytes(self._describe(packed).tolist())


@functools.cache
def onednn() -> OneDNN | None:
    """None unless the operators are there, as on x86, and still take the arguments they did."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return None
    one, geometry = torch.ones(1, 1, 1, 1, device="cpu"), pointwise()
    try:
        with torch.no_grad():
            found = OneDNN(torch.ops.mkldnn)
            found.layout(packed := found.packed(one, geometry, [1, 1, 1, 1]))
            result = found.conv(one, packed, None, geometry)
            result = found.add_conv_(result, one, one, None, geometry, relu=True)
            return found if found.linear(result[0, 0], one[0, 0], None).item() == 2 else None
    except (AttributeError, RuntimeError, TypeError):
        return None
