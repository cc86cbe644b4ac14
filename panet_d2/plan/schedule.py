"""The length of a run: kept equivalent across batch sizes, or fitted to epochs or to minutes."""

import bisect
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from detectron2.utils import comm

from ..config import Config, Rank, apply_overrides, choose
from ..config.lazy import is_lazy
from ..config.settings import GIVEN
from ..data.dataset import Dataset
from ..data.splits import Splits
from ..modeling.backbone.timm import is_plain_vit, token_bytes

__all__ = ["Costs", "TimeBudget", "follow_batch", "reuse_batches", "set_epochs", "set_minutes"]

logger = logging.getLogger(__name__)
_MARGIN = 0.95  # The rest is for checkpoints and scoring.
_FEWEST_STEPS = 10
_USES = 4  # of a batch whose tokens are kept


class Costs(NamedTuple):
    """The seconds for a step on a new batch, for one on a batch seen before, and for validating."""

    new: float
    seen: float
    validation: float


@dataclass(frozen=True)
class TimeBudget:
    """``--minutes``, counted from when this is made. ``measure`` times a config on this machine."""

    minutes: float
    measure: Callable[[Config, Splits], Costs]
    started: float = field(default_factory=time.time)


def _stretched(cfg: Config, factor: float) -> dict[str, Any]:
    return {
        "SOLVER.MAX_ITER": max(round(cfg.SOLVER.MAX_ITER * factor), 1),
        "SOLVER.STEPS": tuple(round(step * factor) for step in cfg.SOLVER.STEPS),
    }


def follow_batch(cfg: Config) -> None:
    """Keep a shipped recipe equivalent at the config's batch size."""
    batch, written_for = cfg.SOLVER.IMS_PER_BATCH, cfg.shipped("SOLVER.IMS_PER_BATCH")
    if batch < 1:
        raise ValueError(f"SOLVER.IMS_PER_BATCH is {batch}; it must be above 0")
    rate_from, batch_from = cfg.origin("SOLVER.BASE_LR"), cfg.origin("SOLVER.IMS_PER_BATCH")
    if rate_from.rank == Rank.USER and rate_from != batch_from == GIVEN:
        logger.warning("SOLVER.BASE_LR is from %s, and is not rescaled", rate_from.label)
    if written_for in (None, batch):
        return
    ratio = batch / written_for
    # Adam and Muon divide by the gradient's size, so their rate follows the square root.
    rate = cfg.SOLVER.BASE_LR * (ratio if cfg.SOLVER.OPTIMIZER == "SGD" else math.sqrt(ratio))
    values = {"SOLVER.BASE_LR": float(f"{rate:.6g}")}
    if not cfg.is_users("SOLVER.MAX_ITER"):
        values |= _stretched(cfg, 1 / ratio)
        values["SOLVER.WARMUP_ITERS"] = round(cfg.SOLVER.WARMUP_ITERS / ratio)
    choose(cfg, values, f"For a batch of {batch}, not {written_for}")


def _set_length(cfg: Config, steps: int, reason: str) -> None:
    """Run the same schedule over this many steps. The option outranks a length in a file."""
    values = _stretched(cfg, steps / cfg.SOLVER.MAX_ITER)
    if is_lazy(cfg):  # Its schedule is in shares of the run.
        choose(cfg, {"SOLVER.MAX_ITER": steps}, reason, Rank.USER)
        return
    if cfg.origin("SOLVER.STEPS") == GIVEN:
        del values["SOLVER.STEPS"]
    choose(cfg, values, reason, Rank.USER)
    choose(cfg, {"SOLVER.WARMUP_ITERS": min(cfg.SOLVER.WARMUP_ITERS, steps // 5)}, reason)


def set_epochs(cfg: Config, epochs: float, train: Dataset) -> None:
    steps = math.ceil(epochs * len(train.records) / cfg.SOLVER.IMS_PER_BATCH)
    _set_length(cfg, steps, f"For {epochs:g} epochs")


def reuse_batches(cfg: Config, train: Dataset) -> dict[str, int]:
    """A frozen ViT takes half of a step on a CPU, and nothing for a batch that it has seen.

    Every image must still come in one view at least, and all their tokens must fit in the cache.
    """
    timm, batch = cfg.MODEL.TIMM, cfg.SOLVER.IMS_PER_BATCH
    if not (timm.CACHE_GIB and timm.FREEZE_AT == 5 and is_plain_vit(timm.NAME)):
        return {}
    short, long = train.image_sides().T
    pixels = max(cfg.INPUT.MIN_SIZE_TRAIN) ** 2 * np.mean(long / short)
    room = int(timm.CACHE_GIB * 2**30 / (batch * token_bytes(timm.NAME, pixels)))
    epoch = math.ceil(len(train.records) / batch)
    distinct = epoch * min(math.ceil(cfg.SOLVER.MAX_ITER / _USES / epoch), room // epoch)
    if 0 < distinct < cfg.SOLVER.MAX_ITER:
        return {"DATALOADER.DISTINCT_BATCHES": distinct}
    return {}


def set_minutes(
    cfg: Config,
    budget: TimeBudget,
    splits: Splits,
    follow_length: Callable[[Config], dict[str, Any]],
) -> None:
    """Take as many steps as fit on this machine.

    Args:
        follow_length: gives the settings that follow from the number of steps.
    """
    costs, minutes = max(comm.all_gather(budget.measure(cfg, splits))), budget.minutes
    left = min(comm.all_gather(60 * minutes * _MARGIN - (time.time() - budget.started)))

    def needed(steps: int) -> float:
        trial = cfg.clone()
        trial.SOLVER.MAX_ITER = steps
        following = follow_length(trial)
        apply_overrides(trial, {key: following[key] for key in following if not cfg.is_users(key)})
        distinct = min(trial.DATALOADER.DISTINCT_BATCHES or steps, steps)
        validations = math.ceil(steps / (trial.TEST.EVAL_PERIOD or steps))
        return (
            distinct * costs.new + (steps - distinct) * costs.seen + validations * costs.validation
        )

    if (least := needed(_FEWEST_STEPS)) > left:
        enough = math.ceil(10 * (minutes + (least - left) / 60 / _MARGIN)) / 10
        raise ValueError(
            f"--minutes {minutes:g} is too short: here, {_FEWEST_STEPS} steps and their validation "
            f"need {enough:g}"
        )
    candidates = range(_FEWEST_STEPS, _FEWEST_STEPS + math.ceil(left / min(costs.new, costs.seen)))
    steps = candidates[bisect.bisect(candidates, left, key=needed) - 1]
    _set_length(cfg, steps, f"For {minutes:g} minutes")
