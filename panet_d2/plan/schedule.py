"""The length of a run: kept equivalent across batch sizes, or fitted to epochs or to minutes."""

import bisect
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from ..config import apply_overrides
from ..data.dataset import Dataset
from ..data.loader import training_loader
from ..data.splits import Splits
from ..evaluation.loop import LOSS_IMAGES, detect_all, validation_losses
from ..inference.build import build_model, settle
from ..modeling.backbone.timm import is_plain_vit, token_bytes
from ..modeling.families import family_of
from ..training.step import TrainingStep, build_optimizer
from ..weights.checkpoint import ModelCard
from .fit import fit_to_data

__all__ = [
    "follow_batch",
    "reuse_batches",
    "seconds_needed",
    "set_epochs",
    "set_minutes",
    "stretch",
]

logger = logging.getLogger(__name__)
_TIMED_STEPS, _TIMED_IMAGES = 5, 3
_PROPOSALS_AN_OBJECT = 8  # About what a trained RPN gives.
_MARGIN = 0.95  # The rest is for checkpoints and scoring.
_FEWEST_STEPS = 10
_USES = 4  # of a batch whose tokens are kept


def _stretched(cfg: CfgNode, factor: float) -> dict[str, Any]:
    return {
        "SOLVER.MAX_ITER": max(round(cfg.SOLVER.MAX_ITER * factor), 1),
        "SOLVER.STEPS": tuple(round(step * factor) for step in cfg.SOLVER.STEPS),
    }


def follow_batch(cfg: CfgNode, recipe_batch: int, explicit: Collection[str]) -> None:
    """Keep a recipe written for ``recipe_batch`` images a step equivalent at the config's batch."""
    if cfg.SOLVER.IMS_PER_BATCH < 1:
        raise ValueError(f"SOLVER.IMS_PER_BATCH is {cfg.SOLVER.IMS_PER_BATCH}; it must be above 0")
    ratio = cfg.SOLVER.IMS_PER_BATCH / recipe_batch
    # Adam and Muon divide by the gradient's size, so their rate follows the square root.
    rate = cfg.SOLVER.BASE_LR * (ratio if cfg.SOLVER.OPTIMIZER == "SGD" else math.sqrt(ratio))
    values = {"SOLVER.BASE_LR": float(f"{rate:.6g}")}
    if "SOLVER.MAX_ITER" not in explicit:
        values |= _stretched(cfg, 1 / ratio)
        values["SOLVER.WARMUP_ITERS"] = round(cfg.SOLVER.WARMUP_ITERS / ratio)
    settle(cfg, values, f"For a batch of {cfg.SOLVER.IMS_PER_BATCH}, not {recipe_batch}", explicit)


def stretch(cfg: CfgNode, steps: int, reason: str, explicit: Collection[str]) -> None:
    """Run the same schedule over this many steps."""
    values = _stretched(cfg, steps / cfg.SOLVER.MAX_ITER)
    values["SOLVER.WARMUP_ITERS"] = min(cfg.SOLVER.WARMUP_ITERS, steps // 5)
    settle(cfg, values, reason, explicit)


def set_epochs(cfg: CfgNode, epochs: float, train: Dataset, explicit: Collection[str]) -> None:
    steps = math.ceil(epochs * len(train.records) / cfg.SOLVER.IMS_PER_BATCH)
    stretch(cfg, steps, f"For {epochs:g} epochs", explicit)


def reuse_batches(cfg: CfgNode, train: Dataset) -> dict[str, int]:
    """A frozen ViT takes half of a step on a CPU, and nothing for a batch that it has seen.

    Every image must still come in one view at least, and all their tokens must fit in the cache.
    """
    timm, batch = cfg.MODEL.TIMM, cfg.SOLVER.IMS_PER_BATCH
    if not (timm.CACHE_GIB and timm.FREEZE_AT == 5 and is_plain_vit(timm.NAME)):
        return {}
    shape = np.mean(
        [max(r["height"], r["width"]) / min(r["height"], r["width"]) for r in train.records]
    )
    pixels = max(cfg.INPUT.MIN_SIZE_TRAIN) ** 2 * shape
    room = int(timm.CACHE_GIB * 2**30 / (batch * token_bytes(timm.NAME, pixels)))
    epoch = math.ceil(len(train.records) / batch)
    distinct = epoch * min(math.ceil(cfg.SOLVER.MAX_ITER / _USES / epoch), room // epoch)
    if 0 < distinct < cfg.SOLVER.MAX_ITER:
        return {"DATALOADER.DISTINCT_BATCHES": distinct}
    return {}


def set_minutes(
    cfg: CfgNode,
    minutes: float,
    splits: Splits,
    explicit: Collection[str],
    *,
    started: float,
    follow_length: Callable[[CfgNode], dict[str, Any]],
) -> None:
    """Time a few steps of this model on this machine, and take as many as fit.

    Args:
        started: the ``time.monotonic()`` from which the minutes count.
        follow_length: gives the settings that follow from the number of steps.
    """
    if family_of(cfg).staged:
        raise ValueError("--minutes cannot fit classic R-CNN, whose stages have no fixed cost")
    costs = max(comm.all_gather(_measure(cfg, splits, explicit)))
    left = min(comm.all_gather(60 * minutes * _MARGIN - (time.monotonic() - started)))

    def needed(steps: int) -> float:
        trial = cfg.clone()
        trial.SOLVER.MAX_ITER = steps
        apply_overrides(trial, {k: v for k, v in follow_length(trial).items() if k not in explicit})
        return seconds_needed(trial, *costs)

    if (least := needed(_FEWEST_STEPS)) > left:
        enough = math.ceil(10 * (minutes + (least - left) / 60 / _MARGIN)) / 10
        raise ValueError(
            f"--minutes {minutes:g} is too short: here, {_FEWEST_STEPS} steps and their validation "
            f"need {enough:g}"
        )
    candidates = range(_FEWEST_STEPS, _FEWEST_STEPS + math.ceil(left / min(costs[:2])))
    steps = candidates[bisect.bisect(candidates, left, key=needed) - 1]
    stretch(cfg, steps, f"For {minutes:g} minutes", explicit)


def seconds_needed(cfg: CfgNode, new: float, seen: float, validation: float) -> float:
    """From the seconds for a step on a new batch, for one on a seen batch, and for a validation."""
    steps, period = cfg.SOLVER.MAX_ITER, cfg.TEST.EVAL_PERIOD
    distinct = min(cfg.DATALOADER.DISTINCT_BATCHES or steps, steps)
    validations = math.ceil(steps / period) if period else 1
    return distinct * new + (steps - distinct) * seen + validations * validation


def _measure(cfg: CfgNode, splits: Splits, explicit: Collection[str]) -> tuple[float, float, float]:
    """The arguments of :func:`seconds_needed`, from a copy of the model with random weights."""
    cfg, train = cfg.clone(), splits.train
    fit_to_data(cfg, splits, explicit)
    cfg.SOLVER.BASE_LR, cfg.DATALOADER.DISTINCT_BATCHES = 0.0, 0
    model: Any = build_model(cfg)
    if getattr(model, "proposal_generator", None):
        model.proposal_generator.register_forward_hook(_as_if_trained)
    step = TrainingStep(cfg, model, build_optimizer(cfg, model))
    first, *batches = itertools.islice(training_loader(cfg, train), 1 + _TIMED_STEPS)
    for item in itertools.chain(first, *batches):
        if isinstance(item, Exception):
            raise item

    def seconds(work: Callable[[], Any]) -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    with EventStorage():
        step(first, 0)
        new, seen = (seconds(lambda: [step(b, 0) for b in batches]) / len(batches) for _ in "12")
    card, validation = ModelCard(cfg, train.classes, train.class_ids), 0.0
    for number, dataset in enumerate(splits.val.values()):
        few = dataset.with_records(dataset.records[:_TIMED_IMAGES])
        each = seconds(functools.partial(detect_all, model, card, few)) / len(few.records)
        validation += each * len(dataset.records)
        if not number:
            each = seconds(functools.partial(validation_losses, model, card, few)) / len(
                few.records
            )
            validation += each * min(len(dataset.records), LOSS_IMAGES)
    return new, seen, validation


def _as_if_trained(rpn: torch.nn.Module, inputs: tuple, outputs: tuple) -> tuple:
    """An untrained RPN finds nothing, which would leave the mask head almost idle."""
    proposals, losses = outputs
    for number, objects in enumerate(inputs[2] if rpn.training else ()):
        boxes = objects.gt_boxes[torch.arange(len(objects)).repeat(_PROPOSALS_AN_OBJECT)]
        found = Instances(objects.image_size, proposal_boxes=boxes)
        found.objectness_logits = proposals[number].objectness_logits.new_zeros(len(boxes))
        proposals[number] = Instances.cat([proposals[number], found])
    return proposals, losses
