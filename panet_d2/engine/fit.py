"""What every config needs changed, or refused, before it trains on a dataset."""

import logging
from collections.abc import Collection
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm
from omegaconf import OmegaConf

from ..config import flatten
from ..data.dataset import Dataset
from ..data.loader import learnable_records
from ..data.splits import Splits
from ..lazy import lazy_of
from .build import class_count_key, settle

__all__ = ["check_trainable", "fit_to_data", "room_for_objects"]

logger = logging.getLogger(__name__)


def room_for_objects(cfg: CfgNode, datasets: Collection[Dataset]) -> dict[str, int]:
    """The settings that let the model find every object of the fullest image."""
    cap = max((dataset.detection_cap() for dataset in datasets), default=0)
    # With tiles the cap holds for each tile, not for the image.
    if cfg.TEST.TILE.SIZE or cap <= max(cfg.TEST.DETECTIONS_PER_IMAGE, 100):
        return {}
    proposals = {
        f"MODEL.RPN.{key}": max(cfg.MODEL.RPN[key], share * cap)
        for key, share in (("PRE_NMS_TOPK_TEST", 8), ("POST_NMS_TOPK_TEST", 3))
    }
    return {"TEST.DETECTIONS_PER_IMAGE": cap, **proposals}


def fit_to_data(cfg: CfgNode, splits: Splits, explicit: Collection[str] = ()) -> None:
    train = splits.train
    objects = train.objects()
    facts: dict[str, Any] = {class_count_key(cfg): len(train.classes)}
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
    frozen = "resnet" in cfg.MODEL.BACKBONE.NAME and cfg.MODEL.RESNETS.NORM == "FrozenBN"
    if lazy := lazy_of(cfg):
        frozen = OmegaConf.select(lazy, "model.backbone.bottom_up.stages.norm") == "FrozenBN"
    if frozen and not cfg.MODEL.WEIGHTS:
        raise ValueError(
            "MODEL.WEIGHTS is empty and the backbone's BN is frozen (FrozenBN), which diverges. "
            "Give pretrained weights, or train from scratch with MODEL.RESNETS.NORM GN "
            "MODEL.BACKBONE.FREEZE_AT 0"
        )
