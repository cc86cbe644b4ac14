"""What every config needs changed, or refused, before it trains on a dataset."""

import logging

import numpy as np
from detectron2.utils import comm
from omegaconf import OmegaConf

from ..config import Config, Origin, Rank, choose, require
from ..config.lazy import lazy_of
from ..data.check import object_sides
from ..data.dataset import Dataset, objects_in
from ..data.loader import learnable_records
from ..data.splits import Splits
from ..evaluation.room import make_room
from ..modeling.families import family_of
from .images import fit_to_channels, fit_to_sides
from .tiles import warn_of_shrinking

__all__ = [
    "check_solver",
    "fit_class_count",
    "fit_to_data",
    "fit_to_sizes",
    "follow_amp_switch",
    "frozen_at_random",
    "warn_of_idle_keys",
]

logger = logging.getLogger(__name__)


def fit_to_sizes(cfg: Config, train: Dataset) -> None:
    """Fit anchors, grids or crops to the objects as they are at the test size."""
    images = train.image_sides()
    limits = np.divide((cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST), images).min(1)
    scales = limits if cfg.INPUT.MIN_SIZE_TEST else np.ones(len(images))
    counts = [len(objects_in(record)) for record in train.records]
    sides = object_sides(train) * np.repeat(scales, counts)[:, None]
    side = float(np.median(np.sqrt(images.prod(1)) * scales))
    family = family_of(cfg)
    choose(cfg, family.fit_sizes(cfg, sides, side), "For these sizes")
    if family.fit_key:  # So that the saved config keeps what was fitted.
        cfg.put(family.fit_key, False, Origin(Rank.DATA, "It has been fitted"))


def fit_class_count(cfg: Config, count: int) -> None:
    """An output for each class. The user may ask for more, which then stay unused."""
    keys = [family_of(cfg).classes_key]
    if "POINT_HEAD" in cfg.MODEL:
        keys.append("MODEL.POINT_HEAD.NUM_CLASSES")
    outputs = cfg.value(keys[0])
    if cfg.is_users(keys[0]) and outputs < count:
        raise ValueError(
            f"You set {keys[0]} to {outputs}, and the data has {count} classes. Set it to {count}, "
            "or leave it out"
        )
    if cfg.is_users(keys[0]) and outputs > count:
        logger.warning("The data has %d classes, and %s stays at your %d", count, keys[0], outputs)
        count = outputs
    choose(cfg, dict.fromkeys(keys, count), "From the data", Rank.DATA)


def fit_to_data(cfg: Config, splits: Splits) -> None:
    train, family = splits.train, family_of(cfg)
    objects = train.objects()
    if train.semantic and len(train.classes) > cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE:
        void = {"MODEL.SEM_SEG_HEAD.IGNORE_VALUE": max(len(train.classes), 255)}
        require(cfg, void, "So that no class is taken for void")
    if cfg.MODEL.MASK_ON:
        _require_masks(cfg, train)
        if any(isinstance(annotation.get("segmentation"), dict) for annotation in objects):
            choose(cfg, {"INPUT.MASK_FORMAT": "bitmask"}, "From the data", Rank.DATA)
    if cfg.MODEL.KEYPOINT_ON:
        if not any("keypoints" in annotation for annotation in objects):
            raise ValueError(f"MODEL.KEYPOINT_ON is set, but {train.source} has no keypoints")
        points = len(train.metadata["keypoint_names"])
        require(cfg, {"MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": points}, "From the data")
    fit_to_channels(cfg, train)
    fit_to_sides(cfg, train)
    if family.fit_key and cfg.value(family.fit_key):
        fit_to_sizes(cfg, splits.learnt_from)
    warn_of_shrinking(cfg, train)
    make_room(cfg, [train, *splits.val.values()], tiles=splits.tiles)


def _require_masks(cfg: Config, train: Dataset) -> None:
    usable = len(learnable_records(cfg, train))
    if not (usable and any("segmentation" in annotation for annotation in train.objects())):
        raise ValueError(
            f"{train.source} has boxes without masks, and this model predicts masks. `panet label` "
            "makes masks from boxes. To predict boxes alone, set MODEL.MASK_ON False, or use "
            "quick/panet_box or COCO/panet_box_R_50_1x"
        )
    if (left_out := len(train.records) - usable) and not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        logger.warning("%d images are not trained on: some of their objects lack a mask", left_out)


def check_solver(cfg: Config) -> None:
    solver, workers = cfg.SOLVER, comm.get_world_size()
    for key in ("IMS_PER_BATCH", "MAX_ITER", "ACCUMULATION_STEPS", "BASE_LR"):
        if not solver[key] > 0:
            raise ValueError(f"SOLVER.{key} is {solver[key]}; it must be above 0")
    if solver.CHECKPOINTS_KEPT < 0:
        raise ValueError(f"SOLVER.CHECKPOINTS_KEPT is {solver.CHECKPOINTS_KEPT}; 0 keeps them all")
    if not 0 <= solver.EMA_DECAY < 1:
        raise ValueError(f"SOLVER.EMA_DECAY is {solver.EMA_DECAY}; it must be from 0 up to 1")
    if solver.IMS_PER_BATCH % (workers * solver.ACCUMULATION_STEPS):
        raise ValueError(
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH} does not divide among {workers} "
            f"processes and SOLVER.ACCUMULATION_STEPS {solver.ACCUMULATION_STEPS}"
        )


def follow_amp_switch(cfg: Config) -> None:
    if cfg.is_users("SOLVER.AMP.ENABLED") and not cfg.SOLVER.AMP.ENABLED:
        choose(cfg, {"SPEED.PRECISION": "float32"}, "SOLVER.AMP.ENABLED is off")


def warn_of_idle_keys(cfg: Config) -> None:
    """Name the user's settings that count only under another optimizer, schedule or switch."""
    optimizer, schedule = cfg.SOLVER.OPTIMIZER, cfg.SOLVER.LR_SCHEDULER_NAME
    switches = {  # For each prefix: the key that decides, and whether it lets them count.
        "SOLVER.NESTEROV": ("SOLVER.OPTIMIZER", optimizer == "SGD"),
        "SOLVER.MOMENTUM": ("SOLVER.OPTIMIZER", optimizer != "AdamW"),
        "SOLVER.STEPS": ("SOLVER.LR_SCHEDULER_NAME", "MultiStep" in schedule),
        "SOLVER.GAMMA": ("SOLVER.LR_SCHEDULER_NAME", "Step" in schedule),
        "SOLVER.POLY_LR_POWER": ("SOLVER.LR_SCHEDULER_NAME", "Poly" in schedule),
    }
    for node in ("SOLVER.CLIP_GRADIENTS", "INPUT.CROP", "INPUT.LARGE_SCALE_JITTER"):
        switches[f"{node}."] = f"{node}.ENABLED", cfg.value(f"{node}.ENABLED")
    for key in cfg.users_keys():
        for start, (switch, counts) in switches.items():
            is_idle = key.startswith(start) and key != switch and not counts
            if is_idle and cfg.value(key) and not cfg.origin(key).dumped:
                logger.warning("%s has no effect, since %s is %s", key, switch, cfg.value(switch))


def frozen_at_random(cfg: Config) -> str:
    """Says what is wrong, if the config freezes layers and names no weights for them."""
    if cfg.MODEL.WEIGHTS:
        return ""
    if "timm" in cfg.MODEL.BACKBONE.NAME and cfg.MODEL.TIMM.FREEZE_AT:
        return (
            "MODEL.WEIGHTS is empty, so the frozen layers would stay random. Give pretrained "
            "weights, or set MODEL.TIMM.FREEZE_AT 0"
        )
    norm = cfg.MODEL.RESNETS.NORM if "resnet" in cfg.MODEL.BACKBONE.NAME else ""
    if lazy := lazy_of(cfg):
        norm = OmegaConf.select(lazy, "model.backbone.bottom_up.stages.norm")
    if norm == "FrozenBN":
        return (
            "MODEL.WEIGHTS is empty and the backbone's BN is frozen (FrozenBN), which diverges. "
            "Give pretrained weights, or train from scratch with MODEL.RESNETS.NORM GN "
            "MODEL.BACKBONE.FREEZE_AT 0"
        )
    return ""
