"""What kinds of mistake a model makes, among the detections that a user would act on."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_util

from ..data.dataset import Dataset, Record
from ..evaluation.matching import scored_box
from ..evaluation.pixels import label_maps
from ..inference.detections import Detection
from ..masks.rle import to_rle

__all__ = ["image_errors"]

_KINDS = ("correct", "class", "localisation", "duplicate", "background", "missed")
_MATCH, _TOUCH = 0.5, 0.1


def image_errors(
    dataset: Dataset, record: Record, detections: Sequence[Detection], masks: bool
) -> tuple[dict[str, float], float]:
    """The count of each kind of outcome, and the image's quality from 0 to 1."""
    if dataset.semantic:
        return _pixel_errors(*label_maps(dataset, record, detections), len(dataset.classes))
    counts, quality = _object_errors(record, detections, masks)
    return {kind: counts[kind] for kind in _KINDS}, quality


def _pixel_errors(
    truth: np.ndarray, predicted: np.ndarray, void: int
) -> tuple[dict[str, float], float]:
    """In thousands of pixels. The quality is the share that is right."""
    edges = cv2.morphologyEx(truth.astype(np.int16), cv2.MORPH_GRADIENT, np.ones((7, 7))) > 0
    right, labelled = truth == predicted, truth != void
    kinds = {"correct": right, "at a border": ~right & edges, "elsewhere": ~right & ~edges}
    counts = {
        kind: float(np.count_nonzero(pixels & labelled)) / 1000 for kind, pixels in kinds.items()
    }
    return counts, counts["correct"] / (sum(counts.values()) or 1)


def _object_errors(
    record: Record, detections: Sequence[Detection], masks: bool
) -> tuple[Counter, float]:
    """Quality is panoptic: the matches' summed IoU over matches + (false + unmatched) / 2."""
    found = sorted(detections, key=lambda d: -d["score"])
    truths: list[Any] = [
        *record["annotations"],
        *({**a, "iscrowd": 1} for a in record.get("ignored", ())),
    ]
    crowd = np.array([bool(a["iscrowd"]) for a in truths], bool)
    classes = np.array([a["category_id"] for a in truths], int)
    overlaps = np.zeros((len(found), len(truths)))
    if overlaps.size:
        shapes: list = [scored_box(annotation) for annotation in truths]
        if masks and all("segmentation" in a for a in truths):
            shapes = [to_rle(a["segmentation"], record["height"], record["width"]) for a in truths]
        own = [d["segmentation"] if isinstance(shapes[0], dict) else d["bbox"] for d in found]
        overlaps = mask_util.iou(own, shapes, crowd.tolist())  # type: ignore[call-overload]
    counts: Counter = Counter()
    free, explained, total = ~crowd, crowd.copy(), 0.0
    same = np.array([d["class_index"] for d in found], int)[:, None] == classes
    close, touching = overlaps >= _MATCH, overlaps >= _TOUCH
    undecided = np.ones(len(found), bool)
    # Only a match depends on the detections before it.
    for row in np.flatnonzero((close & same & ~crowd).any(1)):
        if (allowed := close[row] & same[row] & free).any():
            best = (overlaps[row] * allowed).argmax()
            undecided[row], free[best], explained[best] = False, False, True
            total += overlaps[row, best]
    counts["correct"] = int((~undecided).sum())
    rules = {
        "in a crowd": close & crowd,
        "duplicate": close & same & ~crowd,
        "class": close & ~crowd,
        "localisation": touching & same & ~crowd,
    }
    for kind, allowed in rules.items():
        if (rows := undecided & allowed.any(1)).any():
            explained[(overlaps * allowed)[rows].argmax(1)] = True
            counts[kind], undecided = int(rows.sum()), undecided & ~rows
    counts["background"] = int(undecided.sum())
    del counts["in a crowd"]
    false = counts.total() - counts["correct"]
    weight = counts["correct"] + (false + free.sum()) / 2
    counts["missed"] = int((~explained).sum())
    return counts, float(total / weight) if weight else 1.0
