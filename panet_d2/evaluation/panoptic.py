"""Panoptic quality (Kirillov et al., CVPR 2019), by the rules of panopticapi.

That package, which detectron2's evaluator needs, is not on PyPI.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..data.dataset import Dataset, Record
from ..inference.detections import Detection
from ..masks.rle import crop, paint, to_rle
from ..progress import progress_bar

__all__ = ["panoptic_scores"]

# panopticapi's and detectron2's defaults for turning detections into segments.
_LEAST_SCORE = 0.5
_MOST_HIDDEN = 0.5


def panoptic_scores(
    dataset: Dataset, detections: Sequence[Sequence[Detection]]
) -> dict[str, float]:
    """PQ, SQ and RQ for all classes, things (``_th``) and stuff (``_st``); and each class's PQ."""
    things = np.array(dataset.metadata["is_thing"], bool)
    tallies = np.zeros((3, len(things)))
    for record, found in zip(progress_bar(dataset.records, "scoring"), detections, strict=True):
        _tally(record, *_segments(record, found, things), tallies)
    overlap, matched, unmatched = tallies
    present = matched + unmatched > 0
    sq = 100 * overlap / np.maximum(matched, 1)
    rq = 100 * matched / np.maximum(matched + unmatched / 2, 0.5)
    figures = {"PQ": sq * rq / 100, "SQ": sq, "RQ": rq}
    groups = {"": present, "_th": present & things, "_st": present & ~things}
    scores = {
        name + suffix: float(values[chosen].mean()) if chosen.any() else math.nan
        for suffix, chosen in groups.items()
        for name, values in figures.items()
    }
    each = np.where(present, figures["PQ"], np.nan).tolist()
    return scores | {f"PQ-{name}": pq for name, pq in zip(dataset.classes, each, strict=True)}


def _segments(
    record: Record, detections: Sequence[Detection], things: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """An (H, W) map of segments numbered from 1, and the class of each.

    Things take their pixels by falling score. Each class of stuff is one segment, in what is left.
    """
    ids = np.zeros((record["height"], record["width"]), np.int32)
    classes: list[int] = []
    confident = (d for d in detections if d["score"] >= _LEAST_SCORE)
    for detection in sorted(confident, key=lambda d: (not things[d["class_index"]], -d["score"])):
        index, (patch, left, top) = detection["class_index"], crop(detection["segmentation"])
        window = ids[top : top + len(patch), left : left + patch.shape[1]]
        free = patch & (window == 0)
        if not free.any() or (things[index] and 1 - free.sum() / patch.sum() > _MOST_HIDDEN):
            continue
        if things[index] or index not in classes:
            classes.append(index)
        window[free] = len(classes) if things[index] else classes.index(index) + 1
    return ids, classes


def _tally(record: Record, ids: np.ndarray, classes: list[int], tallies: np.ndarray) -> None:
    """Add each class's summed IoU, its matches, and its false and missed segments."""
    truths, (overlap, matched, unmatched) = record["annotations"], tallies
    masks = ((n, to_rle(a["segmentation"], *ids.shape)) for n, a in enumerate(truths, start=1))
    pairs = paint(np.zeros_like(ids), masks) * (len(classes) + 1) + ids
    shape = len(truths) + 1, len(classes) + 1  # Row 0 is void, and column 0 no prediction.
    table = np.bincount(pairs.ravel(), minlength=math.prod(shape)).reshape(shape)
    shared, void = table[1:, 1:], table[0, 1:]
    true_areas, areas = table[1:].sum(1), table[:, 1:].sum(0)
    true_classes = np.array([a["category_id"] for a in truths], int)
    crowd = np.array([a["iscrowd"] for a in truths], bool)
    same = true_classes[:, None] == np.array(classes, int)
    iou = shared / np.maximum(true_areas[:, None] + areas - shared - void, 1)
    match = same & ~crowd[:, None] & (iou > 0.5)
    excused = 2 * (void + (shared * (same & crowd[:, None])).sum(0)) > areas
    np.add.at(overlap, true_classes, (iou * match).sum(1))
    np.add.at(matched, true_classes, match.any(1))
    np.add.at(unmatched, true_classes, ~match.any(1) & ~crowd)
    np.add.at(unmatched, np.array(classes, int), ~match.any(0) & ~excused)
