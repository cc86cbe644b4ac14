"""Timing a few steps and images, so that a run can be fitted to ``--minutes``."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from detectron2.structures import Instances
from detectron2.utils.events import EventStorage

from ..config import Config
from ..data.dataset import Dataset
from ..data.splits import Splits
from ..evaluation.loop import LOSS_IMAGES, detect_all, validation_losses
from ..inference.build import build_model
from ..modeling.families import family_of
from ..plan.schedule import Costs
from ..weights.checkpoint import ModelCard
from .batches import TrainingBatches
from .optimizer import build_optimizer
from .step import TrainingStep

__all__ = ["measure_costs"]

_TIMED_STEPS, _TIMED_IMAGES = 5, 3
_PROPOSALS_AN_OBJECT = 8  # About what a trained RPN gives.


def _seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _for_all(work: Callable, model: Any, card: ModelCard, dataset: Dataset, images: int) -> float:
    """The seconds for this many images, from those for a few. With tiles, one is enough."""
    few = dataset.with_records(dataset.records[: 1 if card.cfg.TEST.TILE.SIZE else _TIMED_IMAGES])
    return _seconds(work, model, card, few) * images / len(few.records)


def measure_costs(cfg: Config, splits: Splits) -> Costs:
    """From a copy of the model with random weights."""
    if family_of(cfg).staged:
        raise ValueError("--minutes cannot fit classic R-CNN, whose stages have no fixed cost")
    cfg, train = cfg.clone(), splits.learnt_from
    cfg.SOLVER.BASE_LR, cfg.DATALOADER.DISTINCT_BATCHES, cfg.SPEED.COMPILE = 0.0, 0, False
    model: Any = build_model(cfg)
    if getattr(model, "proposal_generator", None):
        model.proposal_generator.register_forward_hook(_as_if_trained)
    step = TrainingStep(cfg, model, build_optimizer(cfg, model))
    warm_up, *batches = itertools.islice(TrainingBatches(cfg, train), 1 + _TIMED_STEPS)
    with EventStorage():
        step(warm_up, 0)
        new, seen = (sum(_seconds(step, b, 0) for b in batches) / len(batches) for _ in range(2))
    card, validation = ModelCard(cfg, train.classes, train.class_ids), 0.0
    for dataset in splits.val.values():
        validation += _for_all(detect_all, model, card, dataset, len(dataset.records))
    if splits.val:
        images = min(len(splits.for_losses.records), LOSS_IMAGES)
        validation += _for_all(validation_losses, model, card, splits.for_losses, images)
    return Costs(new, seen, validation)


def _as_if_trained(rpn: torch.nn.Module, inputs: tuple, outputs: tuple) -> tuple:
    """An untrained RPN finds nothing, which would leave the mask head almost idle."""
    proposals, losses = outputs
    for number, objects in enumerate(inputs[2] if rpn.training else ()):
        boxes = objects.gt_boxes[torch.arange(len(objects)).repeat(_PROPOSALS_AN_OBJECT)]
        found = Instances(objects.image_size, proposal_boxes=boxes)
        found.objectness_logits = proposals[number].objectness_logits.new_zeros(len(boxes))
        proposals[number] = Instances.cat([proposals[number], found])
    return proposals, losses
