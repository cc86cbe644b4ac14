"""The plan of a run, and the last steps of making one, which every route shares."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from ..config import Config, Rank, choose, flatten, require
from ..config.lazy import is_lazy, refuse_unused
from ..config.node import PYTHON
from ..data.splits import Splits
from ..evaluation.data_record import record_data
from ..inference.build import card_with_outputs
from ..modeling.families import find_family
from ..weights.checkpoint import Checkpoint, ModelCard, read_checkpoint
from ..weights.classifier import read_classifier
from ..weights.settings import follow_weights, is_detector
from .fit import check_solver, fit_class_count, fit_to_data, follow_amp_switch

__all__ = ["Plan", "Start", "fit_model", "make_paths_absolute", "make_plan", "read_start"]

logger = logging.getLogger(__name__)


class Start:
    """The checkpoint that a run starts from, or the run's own newest one if it is ``resumed``.

    Attributes:
        run_card: the checkpoint's card, if the run is resumed.
        inherits: the run has a trained detector's structure. A resumed one remembers that.
    """

    def __init__(self, checkpoint: Checkpoint | None = None, *, resumed: bool = False) -> None:
        self.checkpoint, self.resumed = checkpoint, resumed
        self.path = checkpoint.path if checkpoint else None
        self.card = checkpoint.card if checkpoint else None
        self.run_card = self.card if resumed else None
        self.inherits = bool(checkpoint and is_detector(checkpoint))
        if checkpoint and resumed:
            self.inherits &= (checkpoint.training or {}).get("inherited", False)

    def release(self) -> Checkpoint | None:
        """Hand the checkpoint over, so that its tensors do not stay in memory for the whole run."""
        checkpoint, self.checkpoint = self.checkpoint, None
        return checkpoint


@dataclass(frozen=True)
class Plan:
    """All that a run needs, resolved once.

    Attributes:
        card: the frozen config, whose ``origin(key)`` says where a value came from; the classes.
        splits: the data; None where a trainer's own loader reads it.
    """

    card: ModelCard
    splits: Splits | None
    start: Start

    @property
    def cfg(self) -> Config:
        return self.card.cfg

    def describe(self) -> dict[str, Any]:
        """As plain values. ``settings`` has each key that is not at its default."""
        cfg, splits = self.cfg, self.splits
        held_out = sum(len(dataset.records) for dataset in splits.val.values()) if splits else None
        return {
            "device": cfg.MODEL.DEVICE,
            "weights": self.start.path,
            "resumed": self.start.resumed,
            "classes": self.card.classes,
            "training_images": len(splits.train.records) if splits else None,
            "validation_images": held_out,
            "settings": {
                key: {"value": value, "origin": cfg.origin(key).label}
                for key, value in sorted(flatten(cfg))
                if cfg.origin(key).rank > Rank.DEFAULT
            },
        }


def make_paths_absolute(cfg: Config) -> None:
    """So that the saved config works from any folder."""

    def absolute(name: str) -> str:
        is_path = name not in DatasetCatalog and os.path.exists(name)
        return os.path.abspath(name) if is_path else name

    sets = ("TRAIN", "TEST", "TRAIN_MASKS", "TEST_MASKS", "MASKS")
    for key in ("MODEL.WEIGHTS", *(f"DATASETS.{name}" for name in sets)):
        names = cfg.value(key)
        moved = absolute(names) if isinstance(names, str) else tuple(map(absolute, names))
        cfg.put(key, moved, cfg.origin(key))


def read_start(cfg: Config, name: str) -> Checkpoint | None:
    family = find_family(cfg)
    if not (name and family):  # detectron2's checkpointer loads a model that we do not know.
        return None
    return read_classifier(name) if family.staged else read_checkpoint(name)


def fit_model(cfg: Config, splits: Splits | None, start: Start, classes: Sequence[str]) -> None:
    """Make a config suit its family, its starting weights and its data."""
    if not (family := find_family(cfg)):
        return
    require(cfg, family.required(), f"For {family.name}")
    stock_key, timm_key = "MODEL.BACKBONE.FREEZE_AT", "MODEL.TIMM.FREEZE_AT"
    if "timm" in cfg.MODEL.BACKBONE.NAME and cfg.origin(stock_key).rank == Rank.USER:
        # A resumed run goes on as it began, and in format 1 the stock key had no effect.
        depth = start.run_card.cfg.value(timm_key) if start.run_card else cfg.value(stock_key)
        if not cfg.is_users(timm_key):
            choose(cfg, {timm_key: depth}, f"From {stock_key}", Rank.USER)
    if start.checkpoint:
        follow_weights(cfg, start.checkpoint, structure=start.inherits, warn=not start.resumed)
    if classes:
        fit_class_count(cfg, len(classes))
    if splits:
        fit_to_data(cfg, splits)


def make_plan(
    cfg: Config, splits: Splits | None, start: Start, classes: Sequence[str], ids: Sequence[Any]
) -> Plan:
    """Check a fitted config, give it a seed, and freeze it."""
    check_solver(cfg)
    if is_lazy(cfg):  # An assignment in Python has passed no check yet.
        refuse_unused(key for key in cfg.users_keys() if cfg.origin(key) == PYTHON)
    follow_amp_switch(cfg)
    if cfg.SEED < 0 and splits:
        drawn = comm.all_gather(int(torch.randint(2**31, ())))[0]
        earlier = start.run_card.cfg.SEED if start.run_card else -1
        choose(cfg, {"SEED": earlier if earlier >= 0 else drawn}, "A random seed", Rank.USER)
    cfg.freeze()
    family = find_family(cfg)
    card = card_with_outputs(cfg, classes, ids, cfg.value(family.classes_key) if family else 0)
    card.thresholds = start.run_card.thresholds if start.run_card else []
    if splits:
        card.keypoint_names = splits.train.metadata.get("keypoint_names", [])
        card.data = record_data(splits, start.card.data if start.card else None)
    return Plan(card, splits, start)
