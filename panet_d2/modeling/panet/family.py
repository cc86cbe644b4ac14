"""PANet and detectron2's other detectors with anchors: their keys, and how they fit the data."""

from dataclasses import replace

import numpy as np
from detectron2.config import CfgNode

from ...config import add_keys
from ..families import Demand, Family, Settings, register_family

_KEYS = {
    "RAMP_STEPS": 500,
    "BOTTOM_UP.BASE": "build_resnet_backbone",
    "BOTTOM_UP.RELU": True,
    "BOTTOM_UP.GATE": 0.0,
    "POOLING.BRANCHES": ("box", "mask", "keypoint"),
    "POOLING.FUSION": "max",
    "POOLING.FUSE_AFTER_FIRST_LAYER": True,
    "POOLING.SHARED": False,
    "POOLING.COARSE_GAIN": 1.0,
    "POOLING.GATE": 0.0,
    "POOLING.INCLUSIVE_BOXES": False,
    "BOX_HEAD.FC_NORM": "",
    "MASK_FC.AFTER_CONV": 3,
    "MASK_FC.CONV_DIMS": (256, 128),
    "MASK_FC.MERGE": "sum",
    "MASK_FC.RELU": True,
    "MASK_FC.GAIN": 1.0,
}
_FINEST_LEVEL_BELOW = 20  # Smaller objects, in pixels, need the pyramid's level of stride 4.
_CROWDED = 8  # objects an image


def _anchors(cfg: CfgNode, sides: np.ndarray, image: float) -> Settings:
    """The sizes that overlap the objects best. Smaller ones lie further apart for their size."""
    shapes = sides[:, 1] / sides[:, 0]
    flat, tall = int((shapes < 1 / 3).mean() > 0.05), int((shapes > 3).mean() > 0.05)
    ratios = [0.25] * flat + [0.5, 1.0, 2.0] + [4.0] * tall
    objects = sides[:: len(sides) // 10_000 + 1, None, None]
    levels = 2 ** np.arange(5)[:, None, None]

    def mean_overlap(first: int) -> float:
        anchors = first * levels * np.power.outer(ratios, [-0.5, 0.5])
        # On average the nearest anchor is off by a quarter of the stride, which starts at 4.
        shared = np.minimum((objects + anchors) / 2 - levels, np.minimum(objects, anchors))
        shared = shared.clip(0).prod(-1)
        return (shared / (objects.prod(-1) + anchors.prod(-1) - shared)).max((1, 2)).mean()

    first = max((8, 16, 32), key=mean_overlap)
    steps = [[1], [2], [4], [8], [16]]
    if len(cfg.MODEL.RPN.IN_FEATURES) == 4:  # The same range, with no level of stride 4.
        steps = [[1, 2], [3, 4], [6, 8], [12, 16]]
    return {
        "MODEL.ANCHOR_GENERATOR.SIZES": [[first * step for step in level] for level in steps],
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
    }


def _more_proposals(cfg: CfgNode, count: int) -> Settings:
    """As many proposals for each detection as the config has now, from one to three."""
    rpn = cfg.MODEL.RPN
    kept = count * np.clip(rpn.POST_NMS_TOPK_TEST / cfg.TEST.DETECTIONS_PER_IMAGE, 1, 3)
    return {
        "MODEL.RPN.PRE_NMS_TOPK_TEST": max(rpn.PRE_NMS_TOPK_TEST, round(kept * 8 / 3)),
        "MODEL.RPN.POST_NMS_TOPK_TEST": max(rpn.POST_NMS_TOPK_TEST, round(kept)),
    }


def _scale(demand: Demand) -> Settings:
    width, crowded = demand.width, 2 if demand.objects >= _CROWDED else 1
    light = demand.regions < 1
    settings: Settings = {
        "MODEL.FPN.OUT_CHANNELS": width,
        "MODEL.ROI_BOX_HEAD.CONV_DIM": width,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 4 * width,
        "MODEL.ROI_BOX_HEAD.NUM_CONV": 1 if light else 2,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": width // 2 if light else width,
        "MODEL.ROI_MASK_HEAD.NUM_CONV": 3 if light else 4,
        "MODEL.PANET.MASK_FC.CONV_DIMS": (32,) if light else (width, width // 2),
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": round(48 * crowded * max(demand.regions, 1)),
        "MODEL.REFINING.MASKS_PER_IMAGE": round(6 * crowded * max(demand.regions, 1)),
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": round(150 * crowded * max(demand.regions, 1)),
        "MODEL.RPN.POST_NMS_TOPK_TEST": round(150 * crowded * demand.regions),
    }
    for phase in ("TRAIN", "TEST"):
        kept = settings[f"MODEL.RPN.POST_NMS_TOPK_{phase}"]
        settings[f"MODEL.RPN.PRE_NMS_TOPK_{phase}"] = max(2 * kept, 300 if light else 600)
    if demand.small_object < _FINEST_LEVEL_BELOW:
        return settings
    # The finest level costs three times as much as all the others, so these can be twice as wide.
    return settings | {
        "MODEL.FPN.OUT_CHANNELS": width if light else min(2 * width, 256),
        "MODEL.FPN.IN_FEATURES": ["res3", "res4", "res5"],
        "MODEL.RPN.IN_FEATURES": ["p3", "p4", "p5", "p6"],
        "MODEL.ROI_HEADS.IN_FEATURES": ["p3", "p4", "p5"],
    }


_RCNN = Family(
    "R-CNN",
    "MODEL.ROI_HEADS.NUM_CLASSES",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    roi_heads=True,
    per_class_layers=r"\.(cls_score|bbox_pred|(mask|point)_head\.predictor|prediction)\.",
    sharing_keys=(
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG",
        "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK",
    ),
    fit_sizes=_anchors,
    make_room=_more_proposals,
    scale=_scale,
)
_RETINANET = replace(
    _RCNN,
    classes_key="MODEL.RETINANET.NUM_CLASSES",
    threshold_key="MODEL.RETINANET.SCORE_THRESH_TEST",
    roi_heads=False,
)

add_keys("MODEL.PANET", _KEYS)
add_keys("MODEL.REFINING", {"MASKS_PER_IMAGE": 16, "SECOND_PASS": True})
register_family("GeneralizedRCNN", _RCNN)
register_family("LazyConfig", _RCNN)  # Its values are read into the R-CNN's keys.
register_family("ProposalNetwork", replace(_RCNN, roi_heads=False))
register_family("RetinaNet", _RETINANET)
