"""``torch.compile``, on trial: compiled code is used only once it has matched the eager code."""

import importlib.util
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.eager import is_eager
from ..layers.full_precision import full_precision
from ..layers.ramp import ramps_in
from .giving_way import give_way

__all__ = ["Compiled", "CompiledForward", "pays_to_compile"]

# Estimates: compiling takes a few minutes, and saves tens of ms a step, or several ms an image.
_STEPS_THAT_PAY = 10_000
_IMAGES_THAT_PAY = 20_000
# A trial is for gross faults. In half precision, rounding alone changes which regions are drawn.
_TOLERANCE = 0.25


def pays_to_compile(device: str | torch.device, *, steps: int = 0, images: int = 0) -> bool:
    """Whether a job of this many training steps, or images to predict, wins back the start-up."""
    able = torch.device(device).type == "cuda" and importlib.util.find_spec("triton") is not None
    return able and (steps >= _STEPS_THAT_PAY or images >= _IMAGES_THAT_PAY)


class Compiled:
    """Calls ``function(module, *arguments)``, compiled once for each kind of call.

    The first call of a kind is a trial, forward and backward, that leaves no trace on the module.
    Nothing is compiled outside a trial: a call that no compiled code fits runs eagerly.

    Args:
        summary: from the function's output to a few numbers that show whether it is right.
        options: for ``torch.compile``.
    """

    def __init__(
        self, function: Callable, summary: Callable[[Any], Tensor], **options: Any
    ) -> None:
        self.function, self.summary, self.options = function, summary, options
        self._compiled: Any = None
        self._passed: set[Hashable] = set()
        self._failed = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None, "_passed": set()}

    def __call__(self, module: nn.Module, kind: Hashable, *arguments: Any) -> Any:
        if self._failed:
            return self.function(module, *arguments)
        device = next(module.parameters()).device
        held = tuple(ramp.hold(device) for ramp in ramps_in(module))
        kind = kind, held, module.training, torch.is_grad_enabled(), _autocast_dtype(device)
        if kind not in self._passed:
            expected = self._trial(self.function, module, device, arguments)
            try:
                self._compiled = self._compiled or torch.compile(self.function, **self.options)
                actual = self._trial(self._compiled, module, device, arguments)
                for ours, eager in zip(actual, expected, strict=True):
                    if not (ours - eager).norm() <= _TOLERANCE * eager.norm() + 1e-4:
                        raise ArithmeticError("its results differ")
            except Exception as error:  # The compiler's stages all raise their own.
                give_way("Compiled code", error)
                self._failed = True
                return self.function(module, *arguments)
            self._passed.add(kind)
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._compiled(module, *arguments)

    def _trial(
        self, function: Callable, module: nn.Module, device: torch.device, arguments: tuple
    ) -> list[Tensor]:
        """The output's summary and, in training, the size of its gradient."""
        with _undone_afterwards(module, device):
            summary = self.summary(function(module, *arguments))
            if not summary.requires_grad:
                return [summary]
            parameters = [p for p in module.parameters() if p.requires_grad]
            with full_precision(device):
                grads = torch.autograd.grad(summary.sum(), parameters, materialize_grads=True)
            return [summary.detach(), torch.stack([grad.norm() for grad in grads]).norm()]


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@contextmanager
def _undone_afterwards(module: nn.Module, device: torch.device) -> Iterator[None]:
    """So that a resumed run, which has its trial at another step, ends with the same weights."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers() if module.training]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.clear_autocast_cache()
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)


class CompiledForward:
    """Takes the place of a backbone's ``forward``. A wrapper would rename the checkpoint's keys."""

    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone
        self.compiled = Compiled(_own_forward, _mean_squares, dynamic=True)

    def __call__(self, x: Tensor) -> Any:
        if not is_eager():
            return _own_forward(self.backbone, x)
        return self.compiled(self.backbone, (len(x) == 1, x.dtype), x)


def _own_forward(backbone: nn.Module, x: Tensor) -> Any:
    return type(backbone).forward(backbone, x)


def _mean_squares(features: dict[str, Tensor] | Tensor) -> Tensor:
    maps = features.values() if isinstance(features, dict) else [features]
    return torch.stack([x.float().square().mean() for x in maps])
