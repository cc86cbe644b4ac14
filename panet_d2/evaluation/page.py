"""One HTML file with a model's scores, its counts, and the images that it does worst on."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.channels import as_picture
from ..data.dataset import Dataset, Record, objects_in
from ..data.images import read_record_image
from ..inference.detections import Detection
from ..inference.overlay import Shape, draw, draw_shapes, labels_as_detections
from .counts import count_scores, counted
from .errors import Outcome, image_errors, match_images, mistakes
from .html import PICTURE_SIDE, as_address, fill_template
from .pixels import label_maps
from .scoring import Scores

__all__ = ["render_page"]

_WORST = 12
_CLASSES_IN_MATRIX = 25
_RIGHT, _WRONG = (230, 170, 40), (0, 90, 255)  # BGR: blue and orange, which all eyes tell apart
_WORDS = {"class": "wrong class", "localisation": "poor outline", "background": "false"}


def render_page(
    title: str,
    dataset: Dataset,
    detections: Sequence[Sequence[Detection]],
    scores: Scores,
    thresholds: Sequence[float],
    notes: Sequence[str] = (),
) -> str:
    """``thresholds`` are for the dataset's classes. A semantic model's page needs none."""
    counts, matrix = None, None
    if dataset.semantic:
        worst = _worst_areas(dataset, detections)
    else:
        outcomes = match_images(dataset, detections)
        counts = count_scores(dataset, outcomes, thresholds)
        worst = _worst_objects(dataset, [counted(of_image, thresholds) for of_image in outcomes])
        matrix = _matrix(counts)
    keys = (key for task in scores.values() for key, value in task.items() if not math.isnan(value))
    return fill_template(
        "evaluation/template.html",
        title=title,
        dataset=dataset,
        notes=notes,
        scores=scores,
        keys=list(dict.fromkeys(keys)),
        counts=counts,
        matrix=matrix,
        worst=worst,
    )


def _matrix(counts: dict[str, Any]) -> dict[str, Any]:
    """The confusion matrix of the commonest classes, with None for nothing."""
    classes = counts["classes"]
    common = set(sorted(classes, key=lambda name: -classes[name]["objects"])[:_CLASSES_IN_MATRIX])
    cells = {(cell["labelled"], cell["found"]): cell["count"] for cell in counts["confusion"]}
    names = [*(name for name in classes if name in common), None]
    return {"names": names, "cells": cells, "left_out": len(classes) - len(common)}


def _worst_objects(dataset: Dataset, outcomes: list[list[Outcome]]) -> list[dict[str, Any]]:
    """By the number of false detections and unmatched objects, and then by the masks' quality."""
    ranked = []
    for record, of_image in zip(dataset.records, outcomes, strict=True):
        kinds, quality = mistakes(record, of_image)
        objects = len(objects_in(record))
        if wrong := objects + len(of_image) - 2 * kinds.pop("correct"):
            parts = [f"{count} {_WORDS.get(kind, kind)}" for kind, count in kinds.items() if count]
            caption = f"{objects} labelled, {len(of_image)} counted: {', '.join(parts)}"
            ranked.append((-wrong, quality, caption, record, of_image))
    ranked.sort(key=lambda entry: entry[:2])
    return [
        _example(record, caption, _object_pictures(record, shown, dataset.classes))
        for *_, caption, record, shown in ranked[:_WORST]
    ]


def _example(record: Record, caption: str, pictures: dict[str, np.ndarray]) -> dict[str, Any]:
    addresses = {name: as_address(picture) for name, picture in pictures.items()}
    return {"name": Path(record["file_name"]).name, "caption": caption, "pictures": addresses}


def _object_pictures(
    record: Record, outcomes: list[Outcome], classes: list[str]
) -> dict[str, np.ndarray]:
    matched = {outcome.truth for outcome in outcomes if outcome.correct}
    places = [i for i, annotation in enumerate(record["annotations"]) if not annotation["iscrowd"]]
    named = len(classes) > 1
    labels = [
        Shape(d, _RIGHT if place in matched else _WRONG, [classes[d["class_index"]]] * named)
        for place, d in zip(places, labels_as_detections(record), strict=True)
    ]
    found = []
    for outcome in outcomes:
        d, word = outcome.detection, _WORDS.get(outcome.kind, outcome.kind)
        name = f"{classes[d['class_index']]} " * named + f"{d['score']:.2f}"
        texts = [name] if outcome.correct else [f"{name}: {word}", word]
        found.append(Shape(d, _RIGHT if outcome.correct else _WRONG, texts))
    image = as_picture(read_record_image(record))
    view = _view([s.detection["bbox"] for s in labels + found if s.colour == _WRONG], image.shape)
    part = "" if view == np.s_[:, :] else f", from x {view[1].start}, y {view[0].start}"
    side = max(image[view].shape)
    return {
        f"{name}{part}": draw_shapes(image.copy(), shapes, side)[view]
        for name, shapes in (("Labels", labels), ("Model", found))
    }


def _view(boxes: list[list[float]], shape: Sequence[int]) -> tuple[slice, slice]:
    """The whole image; or if its mistakes would then be specks, the part with the most of them."""
    corners, sizes = np.split(np.array(boxes), 2, axis=1)
    side = max(round(np.median(sizes.max(1)) * PICTURE_SIDE / 12), PICTURE_SIDE)
    if 2 * side > max(shape[:2]):
        return np.s_[:, :]
    cells, counts = np.unique((corners + sizes / 2) // side, axis=0, return_counts=True)
    left, top = np.minimum(cells[counts.argmax()] * side, np.subtract(shape[1::-1], side)).clip(0)
    return np.s_[int(top) : int(top) + side, int(left) : int(left) + side]


def _worst_areas(
    dataset: Dataset, detections: Sequence[Sequence[Detection]]
) -> list[dict[str, Any]]:
    pairs = list(zip(dataset.records, detections, strict=True))
    shares = [image_errors(dataset, record, found, True)[1] for record, found in pairs]
    examples = []
    for index in np.argsort(shares, kind="stable")[:_WORST]:
        record, found = pairs[index]
        truth, predicted = label_maps(dataset, record, found)
        if not (wrong := (truth != predicted) & (truth != len(dataset.classes))).any():
            continue
        image = as_picture(read_record_image(record))
        pictures = {
            "Labels": draw(image, labels_as_detections(record), dataset.classes, areas=True),
            "Model": draw(image, found, dataset.classes, areas=True),
            "Wrong pixels": np.where(wrong[..., None], np.array(_WRONG, np.uint8), image // 2),
        }
        examples.append(_example(record, f"{shares[index]:.0%} of the pixels are right", pictures))
    return examples
