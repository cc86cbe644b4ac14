"""Semantic segmentation's metrics, under the keys and by the rules of detectron2's git head."""

from collections.abc import Sequence

import numpy as np

from ..data.dataset import Dataset, Record
from ..data.semantic import BACKGROUND, label_map, predicted_map
from ..inference.detections import Detection

__all__ = ["label_maps", "pixel_counts", "pixel_scores"]


def label_maps(
    dataset: Dataset, record: Record, found: Sequence[Detection]
) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted map. Void, and no prediction, are one past the last class."""
    void = len(dataset.classes)
    truth = label_map(record, void, dataset.metadata.get(BACKGROUND))
    return truth, predicted_map(found, truth.shape, void)


def pixel_counts(dataset: Dataset, detections: Sequence[Sequence[Detection]]) -> np.ndarray:
    """(images, 3, K): each class's pixels that are right, labelled and predicted, void aside."""
    side, counts = len(dataset.classes) + 1, []
    for record, found in zip(dataset.records, detections, strict=True):
        truth, predicted = label_maps(dataset, record, found)
        pairs = (truth.astype(np.int32) * side + predicted).ravel()
        table = np.bincount(pairs, minlength=side * side).reshape(side, side)[:-1]
        counts.append([table.diagonal(), table.sum(1), table.sum(0)[:-1]])
    return np.array(counts, float)


def pixel_scores(counts: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
    """From (..., 3, K) totals. A class with no labelled pixel is NaN, and in no mean."""
    right, labelled, predicted = np.moveaxis(counts, -2, 0)
    present = labelled > 0
    with np.errstate(invalid="ignore", divide="ignore"):
        iou = np.where(present, 100 * right / (labelled + predicted - right), np.nan)
        accuracy = 100 * right / labelled
        return {
            "mIoU": np.nansum(iou, -1) / present.sum(-1),
            "fwIoU": np.nansum(iou * labelled, -1) / labelled.sum(-1),
            "mACC": np.nansum(accuracy, -1) / present.sum(-1),
            "pACC": 100 * right.sum(-1) / labelled.sum(-1),
            **{f"IoU-{name}": iou[..., index] for index, name in enumerate(classes)},
        }
