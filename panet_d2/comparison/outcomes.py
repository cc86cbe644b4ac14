"""How each detection fared in COCO's matching, which the library keeps under a private name."""

from typing import Any, NamedTuple

import numpy as np

from ..evaluation.matching import Matches

__all__ = ["Outcome", "outcomes_of"]


class Outcome(NamedTuple):
    """For one class, size and image. The flags have a row of detections for each IoU threshold."""

    matched: Any
    scores: Any
    ignored_objects: Any
    ignored: Any


def outcomes_of(matches: Matches, place: int, size: int) -> list[Outcome]:
    """For each image of the class at this place in ``matches.images``, at one of COCO's sizes."""
    index, images = list(matches.images.items())[place]
    evaluated = getattr(matches, "_evalImgs_cpp", None)
    if not evaluated:
        return [_matched_again(matches, index, image, size) for image in range(len(images))]
    first = (place * len(matches.params.areaRng) + size) * len(matches.params.imgIds)
    states = (cell.__getstate__() for cell in evaluated[first : first + len(images)])
    return [Outcome(state[0], *state[2:5]) for state in states]


def _matched_again(matches: Matches, index: int, image: int, size: int) -> Outcome:
    """The same, slowly: by falling score, each detection takes the best object that is free."""
    (low, high), thresholds = matches.params.areaRng[size], matches.params.iouThrs
    truths, found = matches.cell(index, image)
    crowd = np.array([truth["iscrowd"] for truth in truths], bool)
    left_out = crowd | np.array([not low <= truth["area"] <= high for truth in truths], bool)
    ious = matches.computeIoU(image, index) if truths and found else np.zeros((len(found), 0))
    matched, ignored = np.zeros((2, len(thresholds), len(found)), bool)
    for row, threshold in enumerate(thresholds):
        free = np.ones(len(truths), bool)
        for column, (detection, overlaps) in enumerate(zip(found, ious, strict=True)):
            if close := np.flatnonzero(free & (overlaps >= threshold)).tolist():
                best = max(close, key=lambda i: (not left_out[i], overlaps[i], i))
                free[best] = crowd[best]
                matched[row, column] = True
                ignored[row, column] = left_out[best]
            else:
                outside = not low <= detection["area"] <= high
                ignored[row, column] = outside or detection.get("lvis_mark", False)
    return Outcome(matched.ravel(), [d["score"] for d in found], left_out, ignored.ravel())
