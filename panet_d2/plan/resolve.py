"""Making the plan for ``panet train``, ``train_net.py`` and ``panet_d2.train``."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm

from ..config import Config, Rank, apply_overrides, choose, given_config, load_config
from ..config.settings import GIVEN
from ..data.splits import Splits, read_splits
from ..evaluation.data_record import holdout_of
from ..modeling.families import family_of
from ..weights.checkpoint import ModelCard, read_checkpoint
from .fit import frozen_at_random, warn_of_idle_keys
from .model_choice import choose_config
from .plan import Plan, Start, fit_model, make_paths_absolute, make_plan, read_start
from .recipe import Recipe
from .schedule import TimeBudget, follow_batch, set_epochs, set_minutes
from .tiles import with_tiles

__all__ = ["Request", "resolve"]

logger = logging.getLogger(__name__)
_HOLDOUT = 0.15


@dataclass(frozen=True)
class Request:
    """What the user asked for.

    Attributes:
        config: a file, a shipped config's name or a config; None for the automatic recipe.
        settings: config keys, which outrank all else.
        hold_out: keep some images for validation, if none are named for it.
    """

    config: str | Path | CfgNode | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: str | None = None
    size: str | None = None
    epochs: float | None = None
    budget: TimeBudget | None = None
    hold_out: bool = True

    def __post_init__(self) -> None:
        for option, name in (("--model", self.model), ("--size", self.size)):
            if self.config and name:
                raise ValueError(f"Give --config or {option}, not both")
        minutes = self.budget.minutes if self.budget else None
        lengths = {"--epochs": self.epochs, "--minutes": minutes}
        for option, length in lengths.items():
            if length is not None and not 0 < length < math.inf:
                raise ValueError(f"{option} is {length}; it must be above 0")
        lengths["SOLVER.MAX_ITER"] = self.settings.get("SOLVER.MAX_ITER")
        if len(given := [option for option, length in lengths.items() if length is not None]) > 1:
            raise ValueError(f"Give {given[0]} or {given[1]}, not both")

    def load(self, automatic: str = "auto/panet") -> Config:
        """The config with the user's settings, before it has seen the data."""
        cfg = given_config(self.config) or load_config(automatic)
        apply_overrides(cfg, self.settings)
        if self.hold_out and cfg.is_users("DATASETS.TRAIN") and not cfg.is_users("DATASETS.TEST"):
            # A shipped config's validation set belongs to its own training set.
            choose(cfg, {"DATASETS.TEST": (), "DATASETS.HOLDOUT": _HOLDOUT}, "For validation")
        make_paths_absolute(cfg)
        return DefaultTrainer.auto_scale_workers(cfg, comm.get_world_size())


def resolve(request: Request, last: Path | None = None, earlier: ModelCard | None = None) -> Plan:
    """Read the data and the starting weights, and decide every setting.

    Args:
        last: the checkpoint that the run resumes from.
        earlier: another run, whose holdout and whose length from ``--minutes`` this one shares.
    """
    start = Start(read_checkpoint(last), resumed=True) if last else Start()
    earlier = start.run_card or earlier
    cfg, splits, recipe = apply_recipe(request, earlier)
    if not last:
        start = Start((recipe and recipe.start) or read_start(cfg, cfg.MODEL.WEIGHTS))
    train = splits.train
    fit_model(cfg, splits, start, train.classes)
    if problem := frozen_at_random(cfg):
        raise ValueError(problem)
    warn_of_idle_keys(cfg)
    set_length(cfg, request, splits, recipe, earlier)
    return make_plan(cfg, splits, start, train.classes, train.class_ids)


def apply_recipe(
    request: Request, earlier: ModelCard | None = None
) -> tuple[Config, Splits, Recipe | None]:
    """Read the data. Without a config, fit PANet to it, or STLNet to semantic labels."""
    cfg = request.load()
    splits = read_splits(cfg, cut=holdout_of(earlier))
    if not request.config:
        weights = cfg.MODEL.WEIGHTS if cfg.is_users("MODEL.WEIGHTS") else ""
        given = read_checkpoint(weights) if weights else None
        model = request.model or ("stlnet" if splits.train.semantic else "panet")
        name = choose_config(model, cfg, given)
        if request.size and not name.startswith("auto/"):
            raise ValueError(f"--size does not apply to {name}, which these settings call for")
        logger.info("Model for this hardware (%s): %s", cfg.MODEL.DEVICE, name)
        cfg = request.load(name)
    family = family_of(cfg)
    splits = splits.as_task(semantic=family.semantic)
    train, held = splits.train, sum(len(dataset.records) for dataset in splits.val.values())
    objects = "" if family.semantic else f"{len(train.objects())} objects, "
    counts = len(train.records), objects, len(train.classes), held
    logger.info("Training on %d images, %s%d classes; validating on %d images", *counts)
    if request.config:
        follow_batch(cfg)
        return cfg, with_tiles(cfg, splits), None
    recipe = Recipe(name.split("/")[0], request.size, None if family.staged else given)
    return cfg, recipe.apply(cfg, splits), recipe


def set_length(
    cfg: Config,
    request: Request,
    splits: Splits,
    recipe: Recipe | None,
    earlier: ModelCard | None = None,
) -> None:
    """Apply ``--epochs`` or ``--minutes``, and whatever the recipe derives from the length."""

    def follow_length(cfg: Config) -> dict[str, Any]:
        if recipe is None or family_of(cfg).staged:
            return {}
        return recipe.follow_length(cfg, splits.learnt_from)

    if request.epochs is not None:
        set_epochs(cfg, request.epochs, splits.learnt_from)
    elif request.budget and earlier:  # A second timing would give another schedule.
        keys = ("SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS")
        schedule = {key: earlier.cfg.value(key) for key in keys if cfg.origin(key) != GIVEN}
        choose(cfg, schedule, "As --minutes chose at the start", Rank.USER)
    elif request.budget:
        set_minutes(cfg, request.budget, splits, follow_length)
    choose(cfg, follow_length(cfg), "For this length")
