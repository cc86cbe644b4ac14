"""What became of each detection in an image: a match, or which kind of mistake."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_util

from ..data.dataset import Dataset, Record, objects_in
from ..inference.detections import Detection
from ..masks.rle import to_rle
from .matching import counted_detections, scored_box
from .pixels import label_maps

__all__ = ["Outcome", "image_errors", "match_images", "mistakes"]

_KINDS = ("correct", "class", "localisation", "duplicate", "background", "missed")
_MATCH, _TOUCH = 0.5, 0.1


@dataclass(slots=True)
class Outcome:
    detection: Detection
    kind: str = "background"  # or "correct", "duplicate", "class" or "localisation"
    truth: int | None = None  # the annotation that it matches, or that explains the mistake
    overlap: float = 0.0  # their IoU

    @property
    def correct(self) -> bool:
        return self.kind == "correct"


def image_errors(
    dataset: Dataset, record: Record, detections: Sequence[Detection], masks: bool
) -> tuple[dict[str, float], float]:
    """The count of each kind of outcome, and the image's quality from 0 to 1."""
    if dataset.semantic:
        return _pixel_errors(*label_maps(dataset, record, detections), len(dataset.classes))
    return mistakes(record, match_image(record, detections, masks))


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


def mistakes(record: Record, outcomes: Sequence[Outcome]) -> tuple[dict[str, float], float]:
    """Quality is panoptic: the matches' summed IoU over matches + (false + unmatched) / 2."""
    counts = Counter(outcome.kind for outcome in outcomes)
    objects = len(objects_in(record))
    counts["missed"] = objects - len({outcome.truth for outcome in outcomes} - {None})
    weight = (len(outcomes) + objects) / 2
    total = sum(outcome.overlap for outcome in outcomes if outcome.correct)
    return {kind: counts[kind] for kind in _KINDS}, total / weight if weight else 1.0


def match_images(
    dataset: Dataset, detections: Sequence[Sequence[Detection]]
) -> list[list[Outcome]]:
    """For each record, by masks if the detections have them."""
    masks = all("segmentation" in detection for found in detections for detection in found)
    if dataset.benchmark == "lvis":  # A class that an image was not checked for is no mistake.
        detections = counted_detections(dataset, detections, "bbox")
    pairs = zip(dataset.records, detections, strict=True)
    return [match_image(record, found, masks) for record, found in pairs]


def match_image(record: Record, detections: Sequence[Detection], masks: bool) -> list[Outcome]:
    """By falling score, at IoU 0.5, less those that the labels cannot judge, as in a crowd.

    An outcome does not depend on detections of a lower score, so it holds at every threshold.
    """
    found = sorted(detections, key=lambda d: -d["score"])
    ignored = ({**region, "iscrowd": 1} for region in record.get("ignored", ()))
    truths: list[Any] = [*record["annotations"], *ignored]
    crowd = np.array([bool(a["iscrowd"]) for a in truths], bool)
    overlaps = np.zeros((len(found), len(truths)))
    if overlaps.size:
        shapes: list = [scored_box(annotation) for annotation in truths]
        if masks and all("segmentation" in a for a in truths):
            shapes = [to_rle(a["segmentation"], record["height"], record["width"]) for a in truths]
        detected = [d["segmentation"] if isinstance(shapes[0], dict) else d["bbox"] for d in found]
        overlaps = mask_util.iou(detected, shapes, crowd.tolist())  # type: ignore[call-overload]
    classes = np.array([d["class_index"] for d in found], int)
    same = classes[:, None] == np.array([a["category_id"] for a in truths], int)
    close, free = overlaps >= _MATCH, ~crowd
    outcomes, undecided = [Outcome(detection) for detection in found], np.ones(len(found), bool)

    def decide(row: int, kind: str, allowed: np.ndarray) -> int:
        best = int((overlaps[row] * allowed).argmax())
        outcomes[row] = Outcome(found[row], kind, best, float(overlaps[row, best]))
        undecided[row] = False
        return best

    for row in np.flatnonzero((close & same & ~crowd).any(1)).tolist():
        if (allowed := close[row] & same[row] & free).any():
            free[decide(row, "correct", allowed)] = False
    # LVIS labels some classes of an image only in part.
    partly_labelled = np.isin(classes, record.get("not_exhaustive_category_ids", ()))
    unjudged = undecided & ((close & crowd).any(1) | partly_labelled)
    rules = {"duplicate": close & same, "class": close, "localisation": (overlaps >= _TOUCH) & same}
    for kind, allowed in rules.items():
        for row in np.flatnonzero(undecided & (allowed & ~crowd).any(1)).tolist():
            decide(row, kind, allowed[row] & ~crowd)
    return [outcome for outcome, left_out in zip(outcomes, unjudged, strict=True) if not left_out]
