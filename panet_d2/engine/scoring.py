"""COCO's metrics for detections on a dataset of any format."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from ..data.builder import MALFORMED
from ..data.dataset import Annotation, Dataset, annotation_area
from ..data.formats.coco import own_id
from ..data.shapes import normal_rle, rle_box
from ..files import paused_gc, read_json
from ..layers.rle import damaged_rles, to_rle
from .boundary_scoring import BoundaryMatching
from .detections import Detection
from .pixel_scoring import pixel_counts, pixel_scores
from .voc_scoring import voc_scores

__all__ = [
    "Scores",
    "headline",
    "main_metric",
    "match_detections",
    "read_results",
    "score",
    "tasks_of",
]

Scores = dict[str, dict[str, float]]
_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


def tasks_of(dataset: Dataset, masks: bool, keypoints: bool) -> list[str]:
    """What can be scored: what the model gives and the data has."""
    if dataset.semantic:
        return ["sem_seg"]
    wanted = {"bbox": True, "segm": masks, "keypoints": keypoints}
    objects = dataset.objects()
    return [
        t for t in wanted if t == "bbox" or (wanted[t] and any(_FIELDS[t] in a for a in objects))
    ]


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

    Args:
        detections: a list for each record, with indices into the dataset's classes.
        cap: detections counted for each image and class, if more than the data needs.
        voc: add Pascal VOC's mAP to the boxes' scores.
    """
    if dataset.semantic:
        figures = pixel_scores(pixel_counts(dataset, detections).sum(0), dataset.classes)
        return {"sem_seg": {key: float(value) for key, value in figures.items()}}
    scores = {}
    for task in tasks:
        matches = match_detections(dataset, detections, task, cap=cap, sigmas=sigmas)
        matches.accumulate()
        precision = matches.eval["precision"][..., -1]  # IoU, recall, class, size
        parts = {
            "AP": precision[..., 0],
            "AP50": precision[0, ..., 0],
            "AP75": precision[5, ..., 0],
        }
        for index, size in enumerate(matches.params.areaRngLbl[1:], start=1):
            parts[f"AP{size[0]}"] = precision[..., index]
        for index, category in enumerate(matches.params.catIds):
            parts[f"AP-{dataset.classes[category]}"] = precision[:, :, index, 0]
        scores[task] = {
            name: 100 * float(part[part >= 0].mean()) if (part >= 0).any() else math.nan
            for name, part in parts.items()
        }
    if voc:
        scores["bbox"] |= voc_scores(dataset, detections)
    return scores


def main_metric(task: str) -> str:
    return "mIoU" if task == "sem_seg" else "AP"


def headline(scores: Scores) -> tuple[str, float]:
    """The figure that ranks checkpoints: the main one of the model's most detailed output."""
    task = list(scores)[-1]
    return f"{task} {main_metric(task)}", scores[task][main_metric(task)]


def match_detections(
    dataset: Dataset,
    detections: Sequence[Sequence[Detection]],
    task: str,
    *,
    cap: int = 0,
    sigmas: Sequence[float] = (),
    keep_matches: bool = False,
) -> COCOeval_faster:
    """``task`` may also be "boundary", which scores masks by their outlines."""
    shape = "segm" if task == "boundary" else task
    with paused_gc():
        truths = [
            _truth(annotation, shape, image, class_index)
            for image, record in enumerate(dataset.records)
            for annotation, class_index in (
                *((a, None) for a in record["annotations"]),
                *((a, k) for a in record.get("ignored", ()) for k in range(len(dataset.classes))),
            )
        ]
        found = [_found(d, shape, image) for image, listed in enumerate(detections) for d in listed]
        count = len(dataset.metadata.get("keypoint_names", ()))
        sigmas = list(sigmas) or ([] if count in (0, 17) else [0.05] * count)
        matches = (BoundaryMatching if task == "boundary" else COCOeval_faster)(
            _index(dataset, truths),
            _index(dataset, found),
            shape,
            kpt_oks_sigmas=sigmas or None,
            separate_eval=keep_matches,
        )
        if task != "keypoints":
            matches.params.maxDets = [max(cap, dataset.detection_cap())]
        matches.evaluate()
    return matches


def _index(dataset: Dataset, annotations: list[dict]) -> COCO:
    # COCO's matching takes id 0 for "unmatched", so ids start at 1. Ties in score are broken by
    # image id, so the images keep the order of their own ids.
    ids = [record["image_id"] for record in dataset.records]
    order = sorted(range(len(ids)), key=lambda i: (isinstance(ids[i], str), ids[i]))
    rank = {position: number for number, position in enumerate(order)}
    for number, annotation in enumerate(annotations, start=1):
        annotation.update(id=number, image_id=rank[annotation["image_id"]])
    images = [
        {"id": rank[position], "height": record["height"], "width": record["width"]}
        for position, record in enumerate(dataset.records)
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(dataset.classes)]
    return COCO({"images": images, "annotations": annotations, "categories": categories})


def _truth(annotation: Annotation, task: str, image: int, ignored_for: int | None) -> dict:
    x0, y0, x1, y1 = annotation["bbox"]
    truth = {
        "image_id": image,
        "category_id": annotation["category_id"] if ignored_for is None else ignored_for,
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "area": annotation_area(annotation),
        "iscrowd": int(annotation["iscrowd"] or ignored_for is not None),
    }
    if task == "segm":
        truth["segmentation"] = annotation.get("segmentation", [[x0, y0, x1, y0, x1, y1, x0, y1]])
        truth["iscrowd"] = 1 if "segmentation" not in annotation else truth["iscrowd"]
    if task == "keypoints":
        points = np.reshape(annotation.get("keypoints", ()), (-1, 3)) - [0.5, 0.5, 0]
        truth |= {
            "keypoints": points.ravel().tolist(),
            "num_keypoints": int((points[:, 2] > 0).sum()),
        }
    return truth


def _found(detection: Detection, task: str, image: int) -> dict:
    found = {
        "image_id": image,
        "category_id": detection["class_index"],
        "score": detection["score"],
    }
    area = detection["bbox"][2] * detection["bbox"][3]
    if task == "segm":
        area = annotation_area(detection)  # type: ignore[arg-type]
    return {**found, _FIELDS[task]: dict(detection)[_FIELDS[task]], "area": area, "iscrowd": 0}


def read_results(path: Path, dataset: Dataset) -> list[list[Detection]]:
    """A COCO results file as a list for each record. File and class names outrank ids."""
    entries = read_json(path)
    entries = entries.get("annotations") if isinstance(entries, dict) else entries
    if not isinstance(entries, list):
        raise ValueError(f"{path} is not a COCO results file, which is a list of detections")
    places: dict[Any, list[int]] = {}
    for position, record in enumerate(dataset.records):
        parts = Path(record["file_name"]).parts
        for key in (record["image_id"], *(parts[start:] for start in range(len(parts)))):
            places.setdefault(key, []).append(position)
    detections: list[list[Detection]] = [[] for _ in dataset.records]
    masks = []
    for number, entry in enumerate(entries, start=1):
        try:
            name = Path(entry.get("file_name", "")).parts
            matching = places.get(name) or places.get(name[-1:] or own_id(entry["image_id"]), [])
            if len(matching) != 1:
                image = entry.get("file_name") or entry["image_id"]
                raise ValueError(f"{len(matching)} images of {dataset.source} match {image}")
            if detection := _read_detection(entry, dataset, matching[0]):
                detections[matching[0]].append(detection)
                masks += (
                    [(number, detection["segmentation"])] if "segmentation" in detection else []
                )
        except MALFORMED as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path}, detection number {number}: {cause}") from error
    for first in range(0, len(masks), 256):
        for index in damaged_rles([mask for _, mask in masks[first : first + 256]]):
            raise ValueError(f"{path}, detection number {masks[first + index][0]}: damaged RLE")
    return detections


def _read_detection(entry: dict, dataset: Dataset, position: int) -> Detection | None:
    if "category" in entry and dataset.named:
        if entry["category"] not in dataset.classes:
            return None
        index = dataset.classes.index(entry["category"])
    elif (index := dataset.category_ids.get(own_id(entry["category_id"]), -1)) < 0:
        raise ValueError(f"{dataset.source} has no category {entry['category_id']}")
    if dataset.semantic and not entry.get("segmentation"):
        raise ValueError("it has no mask, and the data is semantic")
    size = dataset.records[position]["height"], dataset.records[position]["width"]
    detection: Detection = {
        "class_index": index,
        "score": float(entry.get("score", 1) if dataset.semantic else entry["score"]),
        "bbox": [],
    }
    if mask := entry.get("segmentation"):
        rle = normal_rle(mask, *size) if isinstance(mask, dict) else to_rle(mask, *size)
        x0, y0, x1, y1 = rle_box(rle)
        detection["segmentation"], detection["bbox"] = rle, [x0, y0, x1 - x0, y1 - y0]
    x, y, width, height = map(float, entry.get("bbox") or detection["bbox"] or entry["bbox"])
    detection["bbox"] = [x, y, width, height]
    if entry.get("keypoints"):
        detection["keypoints"] = [float(value) for value in entry["keypoints"]]
    return detection
