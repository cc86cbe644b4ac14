"""Saving a trainer's state, and putting it back: ours, or that of a stock ``DefaultTrainer``."""

import logging
import warnings
from typing import Any

from detectron2.engine import DefaultTrainer, TrainerBase
from detectron2.engine.hooks import LRScheduler
from detectron2.solver import LRMultiplier

from .hooks import Rate
from .validation import Validation

__all__ = ["load_state", "state_of"]

logger = logging.getLogger(__name__)


def state_of(trainer: Any) -> dict[str, Any]:
    trainer.step.optimizer = trainer.optimizer  # A project may have replaced ``_trainer``.
    return TrainerBase.state_dict(trainer) | {
        "rates": [group["lr"] for group in trainer.optimizer.param_groups],
        "iteration": trainer.steps_done - 1,
        "steps_done": trainer.steps_done,
        "seconds": trainer.seconds,
        "inherited": trainer.plan.start.inherits,
        "validation": trainer.validation.state_dict(),
        "step": trainer.step.state_dict(),
    }


def load_state(trainer: Any, state: dict[str, Any]) -> None:
    """Call it once the model has the weights that go with the state."""
    if "steps_done" not in state:
        state = _from_stock(trainer, state)
    trainer.step.optimizer = trainer.optimizer
    trainer.step.load_state_dict(state["step"])
    trainer.start_iter = trainer.steps_done = state["steps_done"]
    trainer.seconds, trainer.validation = state["seconds"], Validation(**state["validation"])
    groups = trainer.optimizer.param_groups
    if trainer.has_hook(LRScheduler):
        _replay_schedule(trainer)
    elif len(rates := state.get("rates", ())) == len(groups):  # The project sets them by itself.
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
    hooks = {"iteration": trainer.steps_done - 1, "hooks": state.get("hooks", {})}
    TrainerBase.load_state_dict(trainer, hooks)


def _from_stock(trainer: Any, state: dict[str, Any]) -> dict[str, Any]:
    step, hooks = state.get("_trainer", {}), dict(state.get("hooks", {}))
    if trainer.has_hook(Rate):
        hooks.pop("LRScheduler", None)
    return {
        "steps_done": state["iteration"] + 1,
        "seconds": 0.0,
        "rates": [group["lr"] for group in step.get("optimizer", {}).get("param_groups", ())],
        "validation": {"step": state["iteration"] + 1},  # None is owed for that step.
        "hooks": hooks,
        "step": {
            "optimizer": _stock_optimizer_state(trainer, step.get("optimizer")),
            "scaler": step.get("grad_scaler") if trainer.step.grad_scaler.is_enabled() else {},
            "unaveraged": {},
        },
    }


def _stock_optimizer_state(trainer: Any, saved: dict[str, Any] | None) -> dict[str, Any]:
    """It numbers the parameters, in the order of the optimizer that the stock run built."""
    if saved is None:
        logger.warning("detectron2 v0.6 saves no optimizer state, so the momentum starts again")
        return {}
    builder = trainer if trainer.overrides("build_optimizer") else DefaultTrainer
    try:
        optimizer = builder.build_optimizer(trainer.cfg, trainer.step.bare_model)
        optimizer.load_state_dict(saved)
    except ValueError as error:
        raise ValueError(
            "The run's optimizer state does not fit. Resume it with the optimizer and the "
            f"detectron2 version that wrote it, or start from it with MODEL.WEIGHTS ({error})"
        ) from error
    return trainer.step.by_name(optimizer)


def _replay_schedule(trainer: Any) -> None:
    steps = min(trainer.steps_done, trainer.max_iter - 1)
    if getattr(trainer.scheduler, "last_epoch", 0) > 0:
        for group in trainer.optimizer.param_groups:
            group["lr"] = group["initial_lr"]
        trainer.scheduler = trainer.build_lr_scheduler(trainer.cfg, trainer.optimizer)
    if not hasattr(trainer.scheduler, "step"):  # A bare multiplier, which its hook places itself.
        return
    if isinstance(trainer.scheduler, LRMultiplier) and steps:  # Its rate follows from the step.
        trainer.scheduler.last_epoch, steps = steps - 1, 1
    with warnings.catch_warnings(action="ignore"):  # PyTorch expects an update before each.
        for _ in range(steps):
            trainer.scheduler.step()
