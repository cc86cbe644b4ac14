"""What every config needs changed, or refused, before it trains on a dataset."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from omegaconf import OmegaConf

from ..config import flatten
from ..config.lazy import lazy_of
from ..data.check import object_sides
from ..data.dataset import Dataset
from ..data.loader import learnable_records
from ..data.splits import Splits
from ..inference.build import settle
from ..modeling.families import family_of
from .fit_images import fit_to_channels, fit_to_sides

__all__ = ["check_trainable", "fit_to_data", "fit_to_sizes", "room_for_objects"]

logger = logging.getLogger(__name__)


def room_for_objects(cfg: CfgNode, datasets: Collection[Dataset]) -> dict[str, int]:
    """The settings that let the model find every object of the fullest image."""
    cap = max((dataset.detection_cap() for dataset in datasets), default=0)
    # With tiles the cap holds for each tile, not for the image.
    if (
        cfg.TEST.TILE.SIZE
        or family_of(cfg).semantic
        or cap <= max(cfg.TEST.DETECTIONS_PER_IMAGE, 100)
    ):
        return {}
    return {"TEST.DETECTIONS_PER_IMAGE": cap, **family_of(cfg).make_room(cfg, cap)}


def fit_to_sizes(cfg: CfgNode, train: Dataset, explicit: Collection[str]) -> None:
    """Fit anchors, grids or crops to the objects as they are at the test size."""
    images = np.sort([(record["height"], record["width"]) for record in train.records], axis=1)
    limits = np.divide((cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST), images).min(1)
    scales = limits if cfg.INPUT.MIN_SIZE_TEST else np.ones(len(images))
    counts = [sum(not a["iscrowd"] for a in record["annotations"]) for record in train.records]
    sides = object_sides(train) * np.repeat(scales, counts)[:, None]
    side = float(np.median(np.sqrt(images.prod(1)) * scales))
    settle(cfg, family_of(cfg).fit_sizes(cfg, sides, side), "For these sizes", explicit)


def fit_to_data(cfg: CfgNode, splits: Splits, explicit: Collection[str] = ()) -> None:
    train = splits.train
    objects = train.objects()
    facts: dict[str, Any] = {family_of(cfg).classes_key: len(train.classes)}
    if train.semantic and len(train.classes) > cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE:
        facts["MODEL.SEM_SEG_HEAD.IGNORE_VALUE"] = max(len(train.classes), 255)
    if "POINT_HEAD" in cfg.MODEL:
        facts["MODEL.POINT_HEAD.NUM_CLASSES"] = len(train.classes)
    if cfg.MODEL.MASK_ON:
        usable = len(learnable_records(cfg, train))
        if not any("segmentation" in annotation for annotation in objects) or not usable:
            raise ValueError(
                f"{train.source} has boxes without masks, and this model predicts masks. Use a "
                "box-only config (quick/panet_box or COCO/panet_box_R_50_1x), or "
                "MODEL.MASK_ON False"
            )
        if usable < len(train.records) and not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
            left_out = len(train.records) - usable
            logger.warning(
                "%d images are not trained on: some of their objects lack a mask", left_out
            )
        if any(isinstance(annotation.get("segmentation"), dict) for annotation in objects):
            facts["INPUT.MASK_FORMAT"] = "bitmask"
    if cfg.MODEL.KEYPOINT_ON:
        if not any("keypoints" in annotation for annotation in objects):
            raise ValueError(f"MODEL.KEYPOINT_ON is set, but {train.source} has no keypoints")
        facts["MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS"] = len(train.metadata["keypoint_names"])
    settle(cfg, facts, "From the data")
    fit_to_channels(cfg, train, explicit)
    fit_to_sides(cfg, train, explicit)
    if cfg.MODEL.SOLO.FIT_TO_DATA:
        fit_to_sizes(cfg, train, set(explicit) - {"MODEL.SOLO.FIT_TO_DATA"})
    crowded = room_for_objects(cfg, [train, *splits.val.values()])
    settle(cfg, crowded, "For the fullest image", explicit)
    # Only this kind of synchronised BN takes a batch with no regions, and it alone runs on gloo.
    on_cpus = cfg.MODEL.DEVICE == "cpu" and comm.get_world_size() > 1
    norms = {
        key: "naiveSyncBN_N"
        for key, value in flatten(cfg.MODEL, "MODEL.")
        if value in ("SyncBN", "nnSyncBN", "naiveSyncBN") and ("HEAD" in key or on_cpus)
    }
    settle(cfg, norms, "So that any batch can be synchronised")


def check_trainable(cfg: CfgNode) -> None:
    solver, workers = cfg.SOLVER, comm.get_world_size()
    for key in ("IMS_PER_BATCH", "MAX_ITER", "ACCUMULATION_STEPS", "CHECKPOINTS_KEPT", "BASE_LR"):
        if not solver[key] > 0:
            raise ValueError(f"SOLVER.{key} is {solver[key]}; it must be above 0")
    if not 0 <= solver.EMA_DECAY < 1:
        raise ValueError(f"SOLVER.EMA_DECAY is {solver.EMA_DECAY}; it must be from 0 up to 1")
    if solver.IMS_PER_BATCH % (workers * solver.ACCUMULATION_STEPS):
        raise ValueError(
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH} does not divide among {workers} "
            f"processes and SOLVER.ACCUMULATION_STEPS {solver.ACCUMULATION_STEPS}"
        )
    if "timm" in cfg.MODEL.BACKBONE.NAME and cfg.MODEL.TIMM.FREEZE_AT and not cfg.MODEL.WEIGHTS:
        raise ValueError(
            "MODEL.WEIGHTS is empty, so the frozen layers would stay random. Give pretrained "
            "weights, or set MODEL.TIMM.FREEZE_AT 0"
        )
    frozen = "resnet" in cfg.MODEL.BACKBONE.NAME and cfg.MODEL.RESNETS.NORM == "FrozenBN"
    if lazy := lazy_of(cfg):
        frozen = OmegaConf.select(lazy, "model.backbone.bottom_up.stages.norm") == "FrozenBN"
    if frozen and not cfg.MODEL.WEIGHTS:
        raise ValueError(
            "MODEL.WEIGHTS is empty and the backbone's BN is frozen (FrozenBN), which diverges. "
            "Give pretrained weights, or train from scratch with MODEL.RESNETS.NORM GN "
            "MODEL.BACKBONE.FREEZE_AT 0"
        )
