"""Datasets as a semantic model sees them: a class for every pixel."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..masks.rle import paint, to_rle
from .dataset import Dataset, Record, annotation_area

__all__ = ["BACKGROUND", "as_task", "label_map", "predicted_map"]

BACKGROUND = "background"


def as_task(dataset: Dataset, *, semantic: bool) -> Dataset:
    """For a semantic model, objects become their classes' areas, on a background of class 0."""
    if dataset.semantic == semantic:
        return dataset
    if not semantic:
        raise ValueError(
            f"{dataset.source} labels pixels by class and does not tell objects apart, so it needs "
            "a semantic model, such as quick/stlnet"
        )
    if not all("segmentation" in annotation for annotation in dataset.objects()):
        raise ValueError(f"{dataset.source} has boxes without masks; a semantic model needs masks")
    if dataset.benchmark == "panoptic":  # Its pixels outside every segment are void.
        return dataclasses.replace(dataset, semantic=True)
    classes = list(dict.fromkeys([BACKGROUND, *dataset.classes]))
    moved = [classes.index(name) for name in dataset.classes]
    records: list[Any] = [
        {
            **record,
            "annotations": [
                {**a, "category_id": moved[a["category_id"]]} for a in record["annotations"]
            ],
        }
        for record in dataset.records
    ]

    def moved_ids(own_ids: dict[Any, int]) -> dict[Any, int]:
        ids = {data_id: moved[index] for data_id, index in own_ids.items()}
        return ids if 0 in ids.values() else ids | {-1 if 0 in ids else 0: 0}

    return dataclasses.replace(
        dataset,
        records=records,
        classes=classes,
        category_ids=moved_ids(dataset.category_ids),
        metadata={**dataset.metadata, BACKGROUND: 0},
        semantic=True,
        benchmark="" if dataset.benchmark == "lvis" else dataset.benchmark,
        split_ids={split: moved_ids(ids) for split, ids in dataset.split_ids.items()},
    )


def _blank(size: Iterable[int], value: int, void: int) -> np.ndarray:
    return np.full(tuple(size), value, np.uint8 if void < 256 else np.int32)


def label_map(record: Record, void: int, background: int | None = None) -> np.ndarray:
    """(H, W) class indices. Where objects overlap, the smaller one shows."""
    size = record["height"], record["width"]
    regions: list[tuple[int, Any]] = [(void, a) for a in record.get("ignored", ())]
    regions += [(void, {"segmentation": record["void"]})] if "void" in record else []
    regions += [
        (a["category_id"], a) for a in sorted(record["annotations"], key=annotation_area)[::-1]
    ]
    masks = ((v, to_rle(a["segmentation"], *size)) for v, a in regions if "segmentation" in a)
    return paint(_blank(size, void if background is None else background, void), masks)


def predicted_map(detections: Iterable[Any], size: Iterable[int], void: int) -> np.ndarray:
    """(H, W) class indices from a semantic model's results: one mask for each class."""
    rising = sorted(detections, key=lambda detection: detection["score"])
    return paint(_blank(size, void, void), ((d["class_index"], d["segmentation"]) for d in rising))
