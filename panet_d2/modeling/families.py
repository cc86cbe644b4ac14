"""All that the commands need to know about a kind of model. A new family adds an entry here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from .scaling import Demand, scale_rcnn, scale_semantic, scale_solo

__all__ = ["Family", "family_of"]

Settings = dict[str, Any]

_WITHOUT_ROI_HEADS = ("RetinaNet", "ProposalNetwork")


def _nothing(*_: Any) -> Settings:
    return {}


@dataclass(frozen=True)
class Family:
    """A kind of model.

    Attributes:
        classes_key, threshold_key: the config keys of the class count and the lowest score kept.
        semantic: it labels pixels, not objects.
        staged: it trains in stages, on images at their own size.
        roi_heads: it can take PANet's pooling and mask head, not just the neck.
        confident: the score from which a person would act on a detection.
        fit_sizes: settings for objects of these (width, height) in pixels, on images of this side.
        make_room: settings that let it find this many objects in one image.
        scale: the widths, levels and regions of its ``auto/`` config.
        sharing_keys: the switches that make all classes share an output.
    """

    name: str
    classes_key: str
    threshold_key: str = ""
    semantic: bool = False
    staged: bool = False
    roi_heads: bool = False
    confident: float = 0.5
    fit_sizes: Callable[[CfgNode, np.ndarray, float], Settings] = _nothing
    make_room: Callable[[CfgNode, int], Settings] = _nothing
    scale: Callable[[Demand], Settings] = _nothing
    sharing_keys: tuple[str, ...] = ()

    @property
    def catalog_prefix(self) -> str:
        """What the keys for its classes start with in detectron2's metadata."""
        return "stuff" if self.semantic else "thing"


def _anchors(cfg: CfgNode, sides: np.ndarray, image: float) -> Settings:
    """The sizes that overlap the objects best. Smaller ones lie further apart for their size."""
    shapes = sides[:, 1] / sides[:, 0]
    flat, tall = int((shapes < 1 / 3).mean() > 0.05), int((shapes > 3).mean() > 0.05)
    ratios = [0.25] * flat + [0.5, 1.0, 2.0] + [4.0] * tall
    objects, levels = (
        sides[:: len(sides) // 10_000 + 1, None, None],
        2 ** np.arange(5)[:, None, None],
    )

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
    return {
        f"MODEL.RPN.{key}": max(cfg.MODEL.RPN[key], share * count)
        for key, share in (("PRE_NMS_TOPK_TEST", 8), ("POST_NMS_TOPK_TEST", 3))
    }


def _grids(cfg: CfgNode, sides: np.ndarray, image: float) -> Settings:
    """The published proportions, with a finest cell about as large as the small objects."""
    small, median = np.percentile(np.sqrt(sides.prod(1)), [10, 50])
    finest = float(np.clip(image / np.clip(small, 8, 24), 16, 80))
    top = 16 * round(np.clip(1.2 * median, 32, 96) / 16)
    ranges = [[1, top], *([top * 2**i // 2, top * 2**i * 2] for i in range(3)), [top * 4, 100_000]]
    grids = [round(finest * share) for share in (1, 0.9, 0.6, 0.4, 0.3)]
    five_levels = len(cfg.MODEL.SOLO.IN_FEATURES) == 5
    fitted = {"MODEL.SOLO.GRIDS": grids, "MODEL.SOLO.RANGES": ranges} if five_levels else {}
    return fitted | {"MODEL.SOLO.FIT_TO_DATA": False}


def _more_candidates(cfg: CfgNode, count: int) -> Settings:
    return {"MODEL.SOLO.PRE_NMS_TOPK_TEST": max(cfg.MODEL.SOLO.PRE_NMS_TOPK_TEST, 5 * count)}


def _crops(cfg: CfgNode, sides: np.ndarray, image: float) -> Settings:
    short = cfg.INPUT.MIN_SIZE_TEST or round(image)
    return {
        "INPUT.MIN_SIZE_TRAIN": (round(short * 0.75), round(short * 1.5)),
        "INPUT.MAX_SIZE_TRAIN": round(cfg.INPUT.MAX_SIZE_TEST * 1.5),
        "INPUT.CROP.SIZE": [round(short * 0.75 / 16) * 16] * 2,
    }


def family_of(cfg: CfgNode) -> Family:
    architecture = cfg.MODEL.META_ARCHITECTURE

    def keys(node: str) -> tuple[str, str]:
        return f"MODEL.{node}.NUM_CLASSES", f"MODEL.{node}.SCORE_THRESH_TEST"

    if architecture in ("SOLO", "DecoupledSOLO", "PANetSOLOv2"):
        return Family(
            "SOLO", *keys("SOLO"), fit_sizes=_grids, make_room=_more_candidates, scale=scale_solo
        )
    if architecture == "SemanticSegmentor":
        return Family(
            "semantic",
            keys("SEM_SEG_HEAD")[0],
            semantic=True,
            fit_sizes=_crops,
            scale=scale_semantic,
        )
    if architecture == "ClassicRCNN":
        own = cfg.MODEL.CLASSIC_RCNN
        if own.SEGMENTATION.ENABLED:
            return Family("classic R-CNN", keys("CLASSIC_RCNN")[0], semantic=True, staged=True)
        return Family(
            "classic R-CNN",
            *keys("CLASSIC_RCNN"),
            staged=True,
            confident=0.5 * (not own.SVM.ENABLED),
        )
    node = "RETINANET" if architecture == "RetinaNet" else "ROI_HEADS"
    return Family(
        "R-CNN",
        *keys(node),
        roi_heads=architecture not in _WITHOUT_ROI_HEADS,
        fit_sizes=_anchors,
        make_room=_more_proposals,
        scale=scale_rcnn,
        sharing_keys=(
            "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG",
            "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK",
        ),
    )
