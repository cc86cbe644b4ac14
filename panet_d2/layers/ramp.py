"""Bringing a new part into a trained model gradually, so that what the model knows survives."""

import functools
from typing import Any

import torch
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

__all__ = ["DEFAULT_STEPS", "Ramp", "ramp_steps", "ramps_in"]

DEFAULT_STEPS = 500


def ramp_steps(wanted: int, total_steps: int) -> int:
    """At most a third of the run, unless that would be too abrupt to help."""
    return min(wanted, max(total_steps // 3, 10))


class Ramp(nn.Module):
    """A part's share of its output: 1, except in the first ``steps`` after :meth:`begin`.

    It counts the steps of detectron2's event storage, so it needs no help from the trainer. Only
    while it is under way does it add a key to the state dict.
    """

    def __init__(self, steps: int = DEFAULT_STEPS) -> None:
        super().__init__()
        self.steps = steps
        self._begun: int | None = None  # training steps begun; None when there is no ramp
        self._iteration: int | None = None
        self._held: Tensor | None = None

    def begin(self) -> None:
        self._begun, self._iteration = 0 if self.steps else None, None

    @property
    def share(self) -> float:
        return 1.0 if self._begun is None else max(self._begun - 1, 0) / self.steps

    def advance(self) -> float | Tensor:
        """Count this training step, once however often it is called, and return the share."""
        if self._held is not None and torch.compiler.is_compiling():
            return self._held
        if self._begun is not None and self.training and torch.is_grad_enabled():
            iteration = get_event_storage().iter
            if iteration != self._iteration:
                self._iteration = iteration
                self._begun = self._begun + 1 if self._begun < self.steps else None
        return self.share

    def hold(self, device: torch.device) -> bool:
        """Call it before compiled code, which then reads the share from a tensor.

        A Python number would be compiled in, and so compiled again at every step.

        Returns:
            Whether there is such a tensor. A ramp that never began needs none.
        """
        if self._begun is not None or self._held is not None:
            self._held = torch.full((), float(self.advance()), device=device)
        return self._held is not None

    def forward(self, without: Tensor, with_part: Tensor) -> Tensor:
        """Blend the outputs without the part and with it."""
        share = self.advance()
        if not isinstance(share, Tensor) and share == 1:
            return with_part
        share = share.to(with_part.dtype) if isinstance(share, Tensor) else share
        return torch.lerp(without.to(with_part.dtype), with_part, share)

    def __prepare_scriptable__(self) -> nn.Module:
        return _StoppedRamp(self.share)

    def begin_on_stock_weights(self, parent: nn.Module, stock_key: str, own_key: str) -> None:
        """Begin whenever ``parent`` loads weights that have ``stock_key`` and lack ``own_key``."""
        parent.register_load_state_dict_pre_hook(
            functools.partial(_on_load, self, stock_key, own_key)
        )

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        if self._begun is not None:
            destination[prefix + "progress"] = torch.tensor([self._begun, self.steps])

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        if prefix + "progress" in state_dict:
            self._begun, self.steps = state_dict[prefix + "progress"].tolist()
            self._iteration = None


class _StoppedRamp(nn.Module):
    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, without: Tensor, with_part: Tensor) -> Tensor:
        return with_part if self.share == 1 else torch.lerp(without, with_part, self.share)


def _on_load(
    ramp: Ramp, stock_key: str, own_key: str, _: nn.Module, state: dict, prefix: str, *args: Any
) -> None:
    if prefix + own_key in state:
        ramp._begun = None
    elif prefix + stock_key in state:
        ramp.begin()


def ramps_in(model: nn.Module) -> list[Ramp]:
    return [module for module in model.modules() if isinstance(module, Ramp)]
