"""Making the plan for a config that is handed to ``PANetTrainer`` in Python.

There is no recipe on this route: the run is the one that ``DefaultTrainer`` would make.
"""

import functools
import logging
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..config import Config, Origin, Rank, as_config, flatten
from ..config.node import same
from ..data.sources import listed
from ..data.splits import Splits, read_splits
from ..evaluation.data_record import holdout_of
from ..inference.build import registered_classes
from ..modeling.families import family_of, find_family
from ..weights.checkpoint import ModelCard
from .fit import frozen_at_random
from .plan import Plan, Start, fit_model, make_plan, read_start
from .tiles import with_tiles

__all__ = ["plan_for_trainer", "project_config", "readable_splits"]

logger = logging.getLogger(__name__)
_OF_OUR_LOADER = (
    "DATASETS.HOLDOUT",
    "DATALOADER.DISTINCT_BATCHES",
    "INPUT.LARGE_SCALE_JITTER.ENABLED",
    "INPUT.TILE_SIZE",
    "INPUT.COLOUR_JITTER",
    "INPUT.QUARTER_TURNS",
)


def _all_registered(cfg: CfgNode) -> bool:
    return all(name in DatasetCatalog for name in listed(cfg.DATASETS.TRAIN))


def project_config(cfg: CfgNode) -> Config:
    """A config that names registered data comes from a project, whose defaults must stay too."""
    return as_config(cfg, project=_all_registered(cfg))


def readable_splits(cfg: Config, earlier: ModelCard | None = None) -> Splits | None:
    """The data; None if only detectron2's own loader gives this model what its project expects."""
    registered = _all_registered(cfg)
    if registered and (cfg.MODEL.LOAD_PROPOSALS or not find_family(cfg)):
        return None
    splits = read_splits(cfg, cut=holdout_of(earlier)).as_task(semantic=family_of(cfg).semantic)
    # Reading joins classes of one name, but the project counts on the catalog's numbers.
    named = registered_classes(cfg)[0] if registered else []
    return None if len(named) > len(splits.train.classes) else with_tiles(cfg, splits)


def plan_for_trainer(given: CfgNode, last: Path | None, *, own_loader: bool) -> Plan:
    """Whatever has to change is changed in ``given`` too, so that it describes the trained model.

    Args:
        last: the newest checkpoint in ``OUTPUT_DIR``.
        own_loader: the trainer has a loader of its own, whose data we must not try to read.
    """
    cfg = project_config(given)
    before = dict(flatten(cfg))
    start = Start(read_start(cfg, str(last or cfg.MODEL.WEIGHTS)), resumed=bool(last))
    splits = None if own_loader and _all_registered(cfg) else readable_splits(cfg, start.run_card)
    for key in _OF_OUR_LOADER:
        if not splits and cfg.origin(key).rank == Rank.USER and cfg.value(key):
            raise ValueError(f"{key} needs panet_d2's own loader, which this run does not use")
    train = splits and splits.train
    classes, ids = (train.classes, train.class_ids) if train else registered_classes(cfg)
    if not splits and (family := find_family(cfg)) and cfg.is_users(family.classes_key):
        count = cfg.value(family.classes_key)  # The loader may well number classes in its own way.
        classes, ids = (classes, ids) if len(classes) <= count else ([], [])
    fit_model(cfg, splits, start, classes)
    if (problem := frozen_at_random(cfg)) and not last:
        if not _all_registered(cfg):
            raise ValueError(problem)
        logger.warning("%s", problem)  # The project may load weights by itself.
    _write_back(given, cfg, before)
    if not cfg.is_users("SOLVER.CHECKPOINTS_KEPT"):
        cfg.put("SOLVER.CHECKPOINTS_KEPT", 0, Origin(Rank.RECIPE, "DefaultTrainer keeps them all"))
    return make_plan(cfg, splits, start, classes, ids)


def _write_back(given: CfgNode, cfg: Config, before: dict) -> None:
    present = dict(flatten(given))
    for key, value in flatten(cfg):
        if key in present and not same(value, before[key]):
            if isinstance(given, Config):
                given.put(key, value, cfg.origin(key))
            else:
                *parents, name = key.split(".")
                functools.reduce(getattr, parents, given)[name] = value
