"""Choosing a model, its augmentation and its schedule for the user's hardware and data."""

import functools
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from ..config import flatten, load_config
from ..data.dataset import Dataset
from ..data.holdout import Cut, hold_out
from ..data.splits import Splits, read_splits
from ..data.symmetry import Symmetry
from ..inference.build import settle
from ..modeling.families import family_of
from ..weights.checkpoint import Checkpoint, read_checkpoint
from ..weights.settings import describe, is_detector, source_settings
from .fit import fit_to_sizes
from .model_choice import choose_config, model_settings, sizes_by_class, tier_for
from .schedule import follow_batch, reuse_batches, set_epochs, set_minutes

__all__ = ["follow_batch", "prepare", "starting_config"]

logger = logging.getLogger(__name__)
# Epochs, the fewest and the most steps, and validations; by the config's folder and the device.
_SCHEDULES = {
    ("auto", "cpu"): (10, 1000, 4000, 3),
    ("auto", "cuda"): (30, 1500, 20000, 5),
    ("quick", "cpu"): (5, 600, 3000, 5),
    ("custom", "cuda"): (30, 1500, 20000, 5),
}
_RESNET_SIDES = {"quick": (256, 512), "custom": (512, 1024)}
_SMALL_OBJECT = 24
_FEW_EXAMPLES = 500
_SIGHTINGS = 2000  # of a typical class, over the whole run


def starting_config(config: str | Path | None, overrides: dict[str, Any]) -> CfgNode:
    """The named config; with none, the automatic recipe's before it has seen the data."""
    return load_config(config or "auto/panet", overrides)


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
    started = time.monotonic()
    _check_options(config, overrides, epochs, model, size, minutes)
    cfg = starting_config(config, overrides)
    _make_paths_absolute(cfg)
    splits, name, start = read_splits(cfg, cut=cut), config, None
    if not name:
        given = "MODEL.WEIGHTS" in overrides and cfg.MODEL.WEIGHTS
        start = read_checkpoint(cfg.MODEL.WEIGHTS) if given else None
        model = model or ("stlnet" if splits.train.semantic else "panet")
        name = choose_config(model, overrides, start, on_gpu=_device(cfg) == "cuda")
        if size and not name.startswith("auto/"):
            raise ValueError(f"--size does not apply to {name}, which these settings call for")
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
    folder = None if config else str(name).split("/")[0]
    if folder:
        logger.info("Model for this hardware (%s): %s", cfg.MODEL.DEVICE, name)
        workers, parts = comm.get_world_size(), max(cfg.SOLVER.ACCUMULATION_STEPS, 1)
        each = recipe_batch * (2 if (folder, _device(cfg)) == ("auto", "cuda") else 1)
        batch = max(each // parts, 1) * parts * workers
        settle(cfg, {"SOLVER.IMS_PER_BATCH": batch}, "For these processes", overrides)
    follow_batch(cfg, recipe_batch, overrides)
    if folder and not family.staged:
        _choose_recipe(cfg, folder, size, train, overrides, start)

    follow_length = functools.partial(_length_settings, folder=folder, train=train)
    if epochs is not None:
        set_epochs(cfg, epochs, train, overrides)
    if minutes is not None:
        set_minutes(cfg, minutes, splits, overrides, started=started, follow_length=follow_length)
    settle(cfg, follow_length(cfg), "For this length", overrides)
    return cfg, splits


def _check_options(
    config: Any, overrides: dict, epochs: float | None, model: Any, size: Any, minutes: float | None
) -> None:
    for option, value in (("--model", model), ("--size", size)):
        if config and value:
            raise ValueError(f"Give --config or {option}, not both")
    lengths = {"--epochs": epochs, "--minutes": minutes}
    for option, value in lengths.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{option} is {value}; it must be above 0")
    lengths["SOLVER.MAX_ITER"] = overrides.get("SOLVER.MAX_ITER")
    if len(given := [option for option, value in lengths.items() if value is not None]) > 1:
        raise ValueError(f"Give {given[0]} or {given[1]}, not both")


def _device(cfg: CfgNode) -> str:
    return "cuda" if cfg.MODEL.DEVICE.startswith("cuda") else "cpu"


def _make_paths_absolute(cfg: CfgNode) -> None:
    """So that the saved config works from any folder."""

    def absolute(name: str) -> str:
        return (
            os.path.abspath(name) if name not in DatasetCatalog and os.path.exists(name) else name
        )

    data = cfg.DATASETS
    for key in ("TRAIN", "TEST", "TRAIN_MASKS", "TEST_MASKS"):
        data[key] = tuple(map(absolute, data[key]))
    data.MASKS, cfg.MODEL.WEIGHTS = absolute(data.MASKS), absolute(cfg.MODEL.WEIGHTS)


def _choose_recipe(
    cfg: CfgNode,
    folder: str,
    size: str | None,
    train: Dataset,
    overrides: dict[str, Any],
    start: Checkpoint | None,
) -> None:
    """Fit image size, model, anchors, augmentation and schedule to the data."""
    explicit = [*overrides, *(_inherit(cfg, start, train, overrides) if start else ())]
    tier = tier_for(size, on_gpu=_device(cfg) == "cuda")
    _choose_image_size(cfg, train, _RESNET_SIDES.get(folder, tier.sides), explicit)
    if folder == "auto":
        settle(cfg, model_settings(cfg, tier, train, overrides, start), "Model", explicit)
    fit_to_sizes(cfg, train, explicit)
    examples = Counter(annotation["category_id"] for annotation in train.objects())
    if len(examples) > 1 and min(examples.values()) < _FEW_EXAMPLES:
        shared = dict.fromkeys(family_of(cfg).sharing_keys, True)
        settle(cfg, shared, "So that rare classes learn from the rest", explicit)
    _choose_symmetries(cfg, train, explicit, turns=folder == "auto")

    epochs, fewest, most, _ = _SCHEDULES[folder, _device(cfg)]
    if not train.semantic:
        epochs = np.clip(_SIGHTINGS / np.median([*examples.values()]), epochs, 3 * epochs)
    steps = int(np.clip(epochs * len(train.records) / cfg.SOLVER.IMS_PER_BATCH, fewest, most))
    if _device(cfg) == "cpu":  # The families that need longer say so in their own configs.
        steps = max(steps, cfg.SOLVER.MAX_ITER)
    settle(cfg, {"SOLVER.MAX_ITER": steps}, "Schedule", explicit)


def _choose_image_size(
    cfg: CfgNode, train: Dataset, limits: tuple[int, int], explicit: Collection[str]
) -> None:
    sides = np.sort([(record["height"], record["width"]) for record in train.records], axis=1)
    typical = np.median(np.concatenate(sizes_by_class(train)))
    wanted = max(np.median(sides[:, 0]), 0 if train.semantic else _SMALL_OBJECT / typical)
    short = int(np.clip(round(wanted / 32) * 32, *limits))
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


def _choose_symmetries(
    cfg: CfgNode, train: Dataset, explicit: Collection[str], *, turns: bool
) -> None:
    symmetry = Symmetry(train)
    if objection := symmetry.against_mirroring():
        settle(cfg, {"INPUT.RANDOM_FLIP": "none"}, f"No mirroring, since {objection}", explicit)
    if turns and symmetry.has_no_up():
        settle(cfg, {"INPUT.QUARTER_TURNS": True}, "These images have no up", explicit)


def _length_settings(cfg: CfgNode, *, folder: str | None, train: Dataset) -> dict[str, Any]:
    """What the automatic recipe derives from the number of steps."""
    if not folder:
        return {}
    validations = _SCHEDULES[folder, _device(cfg)][-1]
    period = max(math.ceil(cfg.SOLVER.MAX_ITER / validations), 100)
    return {"TEST.EVAL_PERIOD": period, **reuse_batches(cfg, train)}


def _inherit(
    cfg: CfgNode, checkpoint: Checkpoint, train: Dataset, explicit: Collection[str]
) -> list[str]:
    """Take over a starting detector's structure, and its sizes if it knows these classes.

    Returns:
        The keys that the recipe must now leave alone.
    """
    if not (is_detector(checkpoint) or checkpoint.card):
        return []
    settings, card = source_settings(cfg, checkpoint), describe(checkpoint)
    if card and (card.classes == train.classes or card.classes[0] == "0"):
        sizes = ("INPUT.MIN_SIZE", "INPUT.MAX_SIZE", "MODEL.RPN.PRE_NMS", "MODEL.RPN.POST_NMS")
        settings |= {key: value for key, value in flatten(card.cfg) if key.startswith(sizes)}
    settle(cfg, settings, "From the starting model", explicit)
    shaping = ("MODEL.ANCHOR_GENERATOR.", "MODEL.ROI_BOX_HEAD.", "MODEL.ROI_MASK_HEAD.")
    return [*settings, *(key for key, _ in flatten(cfg) if key.startswith(shaping))]
