"""SOLO's keys, and how it fits the data."""

import numpy as np
from detectron2.config import CfgNode

from ...config import add_keys
from ..families import Demand, Family, Settings, register_family

_KEYS = {
    "NUM_CLASSES": 80,
    "IN_FEATURES": ("p2", "p3", "p4", "p5", "p6"),
    "STRIDES": (8, 8, 16, 32, 32),
    "GRIDS": (40, 36, 24, 16, 12),
    "RANGES": ([1, 96], [48, 192], [96, 384], [192, 768], [384, 2048]),
    "FIT_TO_DATA": False,
    "CENTRE_REGION": 0.2,
    "CONV_DIM": 256,
    "NUM_CONVS": 7,
    "NORM": "GN",
    "COORDINATES": True,
    "ALIGNMENT": "bilinear",
    "SHARED_TOWER": False,
    "KERNEL_DIM": 256,
    "MASK_FEATURE_DIM": 128,
    "MASK_LOSS": "dice",
    "POINT_NMS": True,
    "NMS": "gaussian",
    "CANDIDATE_THRESH": 0.1,
    "PRE_NMS_TOPK_TEST": 500,
    "SCORE_THRESH_TEST": 0.05,
}


def _grids(cfg: CfgNode, sides: np.ndarray, image: float) -> Settings:
    """The published proportions, with a finest cell about as large as the small objects."""
    small, median = np.percentile(np.sqrt(sides.prod(1)), [10, 50])
    finest = float(np.clip(image / np.clip(small, 8, 24), 16, 80))
    top = 16 * round(np.clip(1.2 * median, 32, 96) / 16)
    ranges = [[1, top], *([top * 2**i // 2, top * 2**i * 2] for i in range(3)), [top * 4, 100_000]]
    grids = [round(finest * share) for share in (1, 0.9, 0.6, 0.4, 0.3)]
    five_levels = len(cfg.MODEL.SOLO.IN_FEATURES) == 5
    return {"MODEL.SOLO.GRIDS": grids, "MODEL.SOLO.RANGES": ranges} if five_levels else {}


def _more_candidates(cfg: CfgNode, count: int) -> Settings:
    return {"MODEL.SOLO.PRE_NMS_TOPK_TEST": max(cfg.MODEL.SOLO.PRE_NMS_TOPK_TEST, 5 * count)}


def _scale(demand: Demand) -> Settings:
    keys = ("FPN.OUT_CHANNELS", "SOLO.CONV_DIM", "SOLO.KERNEL_DIM", "SOLO.MASK_FEATURE_DIM")
    return {f"MODEL.{key}": demand.width for key in keys}


_SOLO = Family(
    "SOLO",
    "MODEL.SOLO.NUM_CLASSES",
    "MODEL.SOLO.SCORE_THRESH_TEST",
    per_class_layers=r"(^|\.)cls_score\.",
    fit_sizes=_grids,
    fit_key="MODEL.SOLO.FIT_TO_DATA",
    make_room=_more_candidates,
    scale=_scale,
)

add_keys("MODEL.SOLO", _KEYS, lambda cfg: "SOLO" in cfg.MODEL.META_ARCHITECTURE)
for _architecture in ("SOLO", "DecoupledSOLO", "PANetSOLOv2"):
    register_family(_architecture, _SOLO)
