"""Fusion of the grids pooled from every pyramid level (paper, section 3.2)."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..choices import one_of
from .eager import is_eager

__all__ = ["FUSIONS", "LevelFusion", "check_fusion", "fuse", "scaled"]

FUSIONS: dict[str, Any] = {"max": torch.maximum, "sum": torch.add}


class _Maximum(torch.autograd.Function):
    """``torch.maximum`` with a backward of two passes, not seven. A tie goes to the first."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.save_for_backward(second - first)
        return torch.maximum(first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        to_second = torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0)
        return grad - to_second, to_second


def check_fusion(fusion: str) -> str:
    return one_of("MODEL.PANET.POOLING.FUSION", fusion, FUSIONS)


def fuse(levels: Iterable[Tensor], fusion: str, *, plain: bool = False) -> Tensor:
    """A running max or sum, so that lazily made levels are never all held at once."""
    if plain or not is_eager():
        return functools.reduce(FUSIONS[fusion], levels)
    if torch.is_grad_enabled():
        return functools.reduce(_Maximum.apply if fusion == "max" else FUSIONS[fusion], levels)
    remaining = iter(levels)
    fused, ours = next(remaining), False
    for level in remaining:
        fused, ours = FUSIONS[fusion](fused, level, out=fused if ours else None), True
        del level  # Before the next one is made.
    return fused


def scaled(x: Tensor, factor: float | Tensor) -> Tensor:
    return x * factor if isinstance(factor, Tensor) or factor != 1 else x


class LevelFusion(nn.ModuleList):
    """A head's first parameter layer, run on every level's grid and then fused.

    It holds one layer for each level, fine to coarse, or a single shared one. It takes the place
    of the stock layer, so ``fc1.weight`` becomes ``fc1.0.weight``, ``fc1.1.weight`` and so on; a
    stock key fills every copy on loading.
    """

    plain = False  # Use nothing but stock operators.
    gain: Callable[[], float | Tensor] | None = None  # Gives a factor on the fused output.

    def __init__(self, layers: Iterable[nn.Module], fusion: str = "max") -> None:
        super().__init__(layers)
        self.fusion = check_fusion(fusion)

    def forward(self, x: Any) -> Tensor:
        """``x.unbind()`` gives L grids of (R, C, H, W); returns what the layer would for one."""
        outputs = (self.run_level(level, grid) for level, grid in enumerate(x.unbind()))
        fused = fuse(outputs, self.fusion, plain=self.plain)
        return fused if self.gain is None else scaled(fused, self.gain())

    def run_level(self, level: int, grid: Tensor) -> Tensor:
        layer = self[level if len(self) > 1 else 0]
        x = layer(grid.flatten(1) if isinstance(layer, nn.Linear) else grid)
        # Box and mask convs hold their ReLU; after fc and keypoint layers it would come too late.
        return x if getattr(layer, "activation", None) is not None else F.relu(x)

    def extra_repr(self) -> str:
        return f"fusion={self.fusion}"

    def __prepare_scriptable__(self) -> nn.Module:
        return _ScriptableFusion(self)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        for name, tensor in self[0].state_dict().items():
            stock = state_dict.get(prefix + name)
            # The checkpointer's shape filter has already run and did not know this key.
            if stock is not None and stock.shape == tensor.shape:
                del state_dict[prefix + name]
                state_dict.update({f"{prefix}{i}.{name}": stock for i in range(len(self))})
        super()._load_from_state_dict(state_dict, prefix, *args)


class _ScriptableFusion(nn.Sequential):
    """:class:`LevelFusion` in the subset of Python that TorchScript compiles."""

    def __init__(self, source: LevelFusion) -> None:
        super().__init__(*source)
        self.shared, self.by_max = len(source) == 1, source.fusion == "max"
        self.flat = isinstance(source[0], nn.Linear)
        self.relu = getattr(source[0], "activation", None) is None
        self.gain = 1.0 if source.gain is None else float(source.gain())

    def forward(self, x: Tensor) -> Tensor:
        grids = (x.flatten(2) if self.flat else x).unbind()
        outputs: list[Tensor] = []
        for level, layer in enumerate(self):
            for grid in grids if self.shared else grids[level : level + 1]:
                outputs.append(layer(grid))
        levels = torch.stack(outputs).relu() if self.relu else torch.stack(outputs)
        return ((levels.amax(0) if self.by_max else levels.sum(0)) * self.gain).contiguous()
