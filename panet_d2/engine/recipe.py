"""Choosing a model and a schedule for the user's hardware and data."""

import logging
import math
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from ..config import default_config, flatten, load_config
from ..data.check import object_sides
from ..data.dataset import Dataset
from ..data.holdout import Cut, hold_out
from ..data.splits import Splits, read_splits
from ..modeling.families import family_of
from ..weights.checkpoint import read_checkpoint
from ..weights.settings import describe, is_detector, source_settings
from .build import settle
from .fit import fit_to_sizes

__all__ = ["follow_batch", "prepare", "starting_config"]

logger = logging.getLogger(__name__)
_VALIDATIONS = 5
# Smallest and largest short side, epochs, and the fewest and most steps.
_LIMITS = {"cpu": (256, 512, 5, 600, 3000), "cuda": (512, 1024, 30, 1500, 20000)}
_SMALL_OBJECT = 24
_FEW_EXAMPLES = 500
_SIGHTINGS = 2000  # of a typical class, over the whole run


def starting_config(config: str | Path | None, overrides: dict[str, Any]) -> CfgNode:
    """The named config; with none, PANet for this hardware."""
    return load_config(config or _for_hardware("panet", overrides), overrides)


def _for_hardware(model: str, overrides: dict[str, Any]) -> str:
    device = overrides.get("MODEL.DEVICE", default_config().MODEL.DEVICE)
    return f"custom/{model}_R_50" if device.startswith("cuda") else f"quick/{model}"


def prepare(
    config: str | Path | None,
    overrides: dict[str, Any],
    epochs: float | None = None,
    model: str | None = None,
    *,
    size: str | None = None,
    minutes: float | None = None,
    cut: Cut = hold_out,
) -> tuple[CfgNode, Splits]:
    """Read the data, and settle the config to train on it. ``overrides`` always win.

    Without a config, ``model`` is fitted to the hardware and the data. By default that is PANet,
    or STLNet for semantic labels.
    """
    if config and model:
        raise ValueError("Give --config or --model, not both")
    cfg = starting_config(config, overrides)
    _make_paths_absolute(cfg)
    splits = read_splits(cfg, cut=cut)
    name = config or _for_hardware(
        model or ("stlnet" if splits.train.semantic else "panet"), overrides
    )
    if not config:
        cfg = load_config(name, overrides)
        _make_paths_absolute(cfg)
    family = family_of(cfg)
    splits = splits.as_task(semantic=family.semantic)
    train, held = splits.train, sum(len(dataset.records) for dataset in splits.val.values())
    objects = "" if family.semantic else f"{len(train.objects())} objects, "
    counts = len(train.records), objects, len(train.classes), held
    logger.info("Training on %d images, %s%d classes; validating on %d images", *counts)

    # A LazyConfig's own settings, in lower case, are part of its recipe.
    unchanged = {
        key: value for key, value in overrides.items() if key == "MODEL.DEVICE" or key[:1].islower()
    }
    recipe_batch = load_config(name, unchanged).SOLVER.IMS_PER_BATCH
    if not config:
        logger.info("Model for this hardware (%s): %s", cfg.MODEL.DEVICE, name)
        workers, parts = comm.get_world_size(), max(cfg.SOLVER.ACCUMULATION_STEPS, 1)
        batch = max(recipe_batch // parts, 1) * parts * workers
        settle(cfg, {"SOLVER.IMS_PER_BATCH": batch}, "For these processes", overrides)
    follow_batch(cfg, recipe_batch, overrides)
    if not config and not family.staged:
        inherited = _inherit(cfg, train, overrides) if "MODEL.WEIGHTS" in overrides else []
        _choose_recipe(cfg, train, [*overrides, *inherited])
    if epochs is not None:
        _set_epochs(cfg, epochs, train, overrides)
    if not config:
        period = max(math.ceil(cfg.SOLVER.MAX_ITER / _VALIDATIONS), 100)
        settle(cfg, {"TEST.EVAL_PERIOD": period}, "Validation", overrides)
    return cfg, splits


def _make_paths_absolute(cfg: CfgNode) -> None:
    """So that the saved config works from any folder."""

    def absolute(name: str) -> str:
        return (
            os.path.abspath(name) if name not in DatasetCatalog and os.path.exists(name) else name
        )

    data = cfg.DATASETS
    data.TRAIN, data.TEST = tuple(map(absolute, data.TRAIN)), tuple(map(absolute, data.TEST))
    data.TRAIN_MASKS = tuple(map(absolute, data.TRAIN_MASKS))
    data.TEST_MASKS = tuple(map(absolute, data.TEST_MASKS))
    data.MASKS, cfg.MODEL.WEIGHTS = absolute(data.MASKS), absolute(cfg.MODEL.WEIGHTS)


def _choose_recipe(cfg: CfgNode, train: Dataset, explicit: Collection[str]) -> None:
    """Fit image size, anchors and schedule to the data."""
    smallest, largest, epochs, fewest, most = _LIMITS[
        "cpu" if cfg.MODEL.DEVICE == "cpu" else "cuda"
    ]
    sides = np.sort([(record["height"], record["width"]) for record in train.records], axis=1)
    counts = [sum(not a["iscrowd"] for a in record["annotations"]) for record in train.records]
    boxes = object_sides(train) / np.repeat(sides[:, 0], counts)[:, None]  # in short sides
    sizes = np.sqrt(boxes.prod(1))

    wanted = max(np.median(sides[:, 0]), 0 if train.semantic else _SMALL_OBJECT / np.median(sizes))
    short = int(np.clip(round(wanted / 32) * 32, smallest, largest))
    settle(cfg, {"INPUT.MIN_SIZE_TEST": short}, "Image size", explicit)
    short = cfg.INPUT.MIN_SIZE_TEST or short
    longest = math.ceil(short * min(np.percentile(sides[:, 1] / sides[:, 0], 95), 3) / 32) * 32
    ranges = {
        "INPUT.MAX_SIZE_TEST": longest,
        "INPUT.MIN_SIZE_TRAIN": (round(short * 0.8), round(short * 1.1)),
        "INPUT.MAX_SIZE_TRAIN": round(longest * 1.1),
    }
    if len(cfg.INPUT.MIN_SIZE_TRAIN) != 2:
        ranges["INPUT.MIN_SIZE_TRAIN_SAMPLING"] = "choice"
    settle(cfg, ranges, "Size ranges", explicit)

    fit_to_sizes(cfg, train, explicit)
    examples = Counter(annotation["category_id"] for annotation in train.objects())
    if len(examples) > 1 and min(examples.values()) < _FEW_EXAMPLES:
        shared = dict.fromkeys(family_of(cfg).sharing_keys, True)
        settle(cfg, shared, "So that rare classes learn from the rest", explicit)

    if not train.semantic:
        epochs = np.clip(_SIGHTINGS / np.median([*examples.values()]), epochs, 3 * epochs)
    steps = int(np.clip(epochs * len(train.records) / cfg.SOLVER.IMS_PER_BATCH, fewest, most))
    if cfg.MODEL.DEVICE == "cpu":  # The families that need longer say so in their own configs.
        steps = max(steps, cfg.SOLVER.MAX_ITER)
    settle(cfg, {"SOLVER.MAX_ITER": steps}, "Schedule", explicit)


def _inherit(cfg: CfgNode, train: Dataset, explicit: Collection[str]) -> list[str]:
    """Take over a starting detector's structure, and its sizes if it knows these classes.

    Returns:
        The keys that the recipe must now leave alone.
    """
    if not cfg.MODEL.WEIGHTS or not is_detector(checkpoint := read_checkpoint(cfg.MODEL.WEIGHTS)):
        return []
    settings, card = source_settings(cfg, checkpoint), describe(checkpoint)
    if card and (card.classes == train.classes or card.classes[0] == "0"):
        sizes = ("INPUT.MIN_SIZE", "INPUT.MAX_SIZE", "MODEL.RPN.PRE_NMS", "MODEL.RPN.POST_NMS")
        settings |= {key: value for key, value in flatten(card.cfg) if key.startswith(sizes)}
    settle(cfg, settings, "From the starting model", explicit)
    shaping = ("MODEL.ANCHOR_GENERATOR.", "MODEL.ROI_BOX_HEAD.", "MODEL.ROI_MASK_HEAD.")
    return [*settings, *(key for key, _ in flatten(cfg) if key.startswith(shaping))]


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
    # Adam divides by the gradient's size, so its rate follows the square root.
    rate = cfg.SOLVER.BASE_LR * (ratio if cfg.SOLVER.OPTIMIZER == "SGD" else math.sqrt(ratio))
    values = {"SOLVER.BASE_LR": float(f"{rate:.6g}")}
    if "SOLVER.MAX_ITER" not in explicit:
        values |= _stretched(cfg, 1 / ratio)
        values["SOLVER.WARMUP_ITERS"] = round(cfg.SOLVER.WARMUP_ITERS / ratio)
    settle(cfg, values, f"For a batch of {cfg.SOLVER.IMS_PER_BATCH}, not {recipe_batch}", explicit)


def _set_epochs(cfg: CfgNode, epochs: float, train: Dataset, explicit: Collection[str]) -> None:
    if not 0 < epochs < math.inf:
        raise ValueError(f"--epochs is {epochs}; it must be above 0")
    if "SOLVER.MAX_ITER" in explicit:
        raise ValueError("Give --epochs or SOLVER.MAX_ITER, not both")
    steps = math.ceil(epochs * len(train.records) / cfg.SOLVER.IMS_PER_BATCH)
    values = _stretched(cfg, steps / cfg.SOLVER.MAX_ITER)
    values["SOLVER.WARMUP_ITERS"] = min(cfg.SOLVER.WARMUP_ITERS, steps // 5)
    settle(cfg, values, f"For {epochs:g} epochs", explicit)
