"""Which detections count as objects."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pycocotools.mask as mask_util
from detectron2.config import CfgNode

from ..modeling.families import family_of
from ..weights.checkpoint import ModelCard
from .detections import Detection

__all__ = ["is_near_the_limit", "reaching", "suppress_duplicates", "thresholds_of"]


def suppress_duplicates(detections: Sequence[Detection], overlap: float) -> list[int]:
    """Soft NMS on masks: lower the scores in place, and return the places by falling score.

    A mask's score falls with its IoU with each better mask of its class: not at all up to
    ``overlap``, and to 0 at an IoU of 1. Touching objects share no pixels, and a small object has
    a low IoU with one around it, so both keep their scores. Nothing is removed, since now and
    then the second mask is the better one, and AP would lose it.
    """
    classes = np.array([d["class_index"] for d in detections], int)
    for index in np.flatnonzero(np.bincount(classes) > 1):
        rivals = [detections[place] for place in np.flatnonzero(classes == index).tolist()]
        masks = [d["segmentation"] for d in rivals]
        ious = mask_util.iou(masks, masks, [False] * len(masks))  # type: ignore[call-overload]
        np.fill_diagonal(ious, 0)
        factors = ((1 - ious) / (1 - overlap)).clip(max=1)
        scores, unsettled = np.array([d["score"] for d in rivals]), (factors < 1).any(1)
        while unsettled.any():
            best = np.where(unsettled, scores, -1).argmax()
            unsettled[best] = False
            rivals[best]["score"] = float(np.float32(scores[best]))
            scores *= factors[best]
    return sorted(range(len(detections)), key=lambda place: -detections[place]["score"])


def thresholds_of(card: ModelCard, threshold: float | None = None) -> list[float]:
    """For each class: the user's threshold, else validation's, else the family's usual one."""
    if threshold is not None or not card.thresholds:
        usual = family_of(card.cfg).confident
        return [usual if threshold is None else threshold] * len(card.classes)
    if len(card.thresholds) != len(card.classes):
        raise ValueError(
            f"The model has {len(card.classes)} classes, but {len(card.thresholds)} thresholds"
        )
    return list(card.thresholds)


def reaching(detections: Sequence[Detection], thresholds: Sequence[float]) -> list[int]:
    """The places of the detections that reach their class's threshold."""
    return [i for i, d in enumerate(detections) if d["score"] >= thresholds[d["class_index"]]]


def is_near_the_limit(objects: Sequence[Detection], cfg: CfgNode) -> bool:
    """Whether the objects of an image, or of a tile's area, nearly fill the model's list."""
    side = cfg.TEST.TILE.SIZE or float("inf")
    cells = Counter((d["bbox"][0] // side, d["bbox"][1] // side) for d in objects)
    return max(cells.values(), default=0) >= 0.85 * cfg.TEST.DETECTIONS_PER_IMAGE > 0
