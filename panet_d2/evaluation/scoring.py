"""The field's metrics for detections on a dataset of any format."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..inference.detections import Detection
from .cityscapes import cityscapes_mask_scores, cityscapes_pixel_scores, follows_cityscapes
from .matching import FIELDS, counted_detections, match_detections
from .panoptic import panoptic_scores
from .pixels import pixel_counts, pixel_scores
from .voc import voc_scores

__all__ = ["Scores", "headline", "main_metric", "score", "score_as_read", "tasks_of"]

logger = logging.getLogger(__name__)

Scores = dict[str, dict[str, float]]


def tasks_of(dataset: Dataset, masks: bool, keypoints: bool) -> list[str]:
    """What can be scored: what the model gives and the data has."""
    if dataset.semantic:
        return ["sem_seg"]
    wanted = {"bbox": True, "segm": masks, "keypoints": keypoints}
    objects = dataset.objects()
    tasks = [
        t for t in wanted if t == "bbox" or (wanted[t] and any(FIELDS[t] in a for a in objects))
    ]
    return tasks + ["panoptic_seg"] * (masks and dataset.benchmark == "panoptic")


def score(
    dataset: Dataset,
    detections: Sequence[Sequence[Detection]],
    tasks: Sequence[str],
    *,
    cap: int = 0,
    sigmas: Sequence[float] = (),
    voc: bool = False,
) -> Scores:
    """detectron2's result keys, from 0 to 100; NaN where there is no such object.

    The rules are those of ``dataset.benchmark``, and otherwise COCO's.

    Args:
        detections: a list for each record, with indices into the dataset's classes.
        cap: detections counted for each image and class, if more than the data needs.
        voc: add Pascal VOC's mAP to the boxes' scores.
    """
    cityscapes = follows_cityscapes(dataset)
    if dataset.semantic:
        figures = pixel_scores(pixel_counts(dataset, detections).sum(0), dataset.classes)
        official = cityscapes_pixel_scores(dataset, detections) if cityscapes else {}
        return {"sem_seg": {key: float(value) for key, value in figures.items()} | official}
    scores = {}
    for task in tasks:
        if task == "panoptic_seg":
            scores[task] = panoptic_scores(dataset, detections)
        elif task == "segm" and cityscapes:
            scores[task] = cityscapes_mask_scores(dataset, detections)
        else:
            scores[task] = _average_precisions(dataset, detections, task, cap, sigmas)
    if voc:
        scores["bbox"] |= voc_scores(dataset, detections)
    return scores


def _average_precisions(
    dataset: Dataset,
    detections: Sequence[Sequence[Detection]],
    task: str,
    cap: int,
    sigmas: Sequence[float],
) -> dict[str, float]:
    sizes = "ml" if task == "keypoints" else "sml"
    # By class, IoU and size. As in the library, -1 stands for no objects.
    ap = np.full((len(dataset.classes), 10, 1 + len(sizes)), -1.0)
    for matches in match_detections(dataset, detections, task, cap=cap, sigmas=sigmas):
        precision = matches.eval["precision"][..., -1]  # IoU, recall, class, size
        ap[list(matches.images)] = precision.mean(1).swapaxes(0, 1)
    parts: dict[str, np.ndarray] = {"AP": ap[..., 0], "AP50": ap[:, 0, 0], "AP75": ap[:, 5, 0]}
    parts |= {f"AP{size}": ap[..., index] for index, size in enumerate(sizes, start=1)}
    if dataset.benchmark == "lvis":
        frequency = np.array(dataset.metadata["class_frequency"])
        parts |= {f"AP{group}": ap[frequency == group, :, 0] for group in "rcf"}
    parts |= {f"AP-{name}": ap[index, :, 0] for index, name in enumerate(dataset.classes)}
    return {
        name: 100 * float(part[part >= 0].mean()) if (part >= 0).any() else math.nan
        for name, part in parts.items()
    }


def score_as_read(dataset: Dataset, detections: list[list[Detection]], *, voc: bool) -> Scores:
    """The scores of a results file's detections, for each task that they and the data have."""
    found = [detection for listed in detections for detection in listed]
    masks = all("segmentation" in detection for detection in found)
    keypoints = bool(found) and all("keypoints" in detection for detection in found)
    tasks = tasks_of(dataset, masks, keypoints)
    for task in (task for task in tasks if task in ("bbox", "keypoints")):
        if uncounted := len(found) - sum(map(len, counted_detections(dataset, detections, task))):
            logger.info(
                "By its rules, %s AP passes over %d of the %d detections: those beyond an image's "
                "limit%s",
                *(task, uncounted, len(found)),
                ", and those of a class that it was not checked for"
                * (dataset.benchmark == "lvis"),
            )
    return score(dataset, detections, tasks, voc=voc)


def main_metric(task: str) -> str:
    return {"sem_seg": "mIoU", "panoptic_seg": "PQ"}.get(task, "AP")


def headline(results: Mapping[str, Any]) -> tuple[str, float]:
    """The figure that ranks checkpoints: the first set's main one, for its most detailed task.

    Its name is empty if a project's own evaluator gives none that we know.
    """
    nested = {name: value for name, value in results.items() if isinstance(value, Mapping)}
    for task, scores in reversed(nested.items()):
        if (metric := main_metric(task)) in scores:
            return f"{task} {metric}", scores[metric]
    return headline(next(iter(nested.values()))) if nested else ("", math.nan)
