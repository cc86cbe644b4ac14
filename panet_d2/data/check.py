"""A summary of a dataset, for people to look over before they train."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from .dataset import Dataset, Finding, annotation_area
from .likeness import copies_among
from .shapes import is_rectangle

__all__ = ["object_sides", "summarize"]


def object_sides(dataset: Dataset) -> np.ndarray:
    """(objects, 2): the width and height of every box, in pixels."""
    boxes = np.array([annotation["bbox"] for annotation in dataset.objects()]).reshape(-1, 4)
    return boxes[:, 2:] - boxes[:, :2]


def _spread(values: Any) -> dict[str, float]:
    if not len(values):
        return {}
    points = np.percentile(values, [0, 50, 100]).round(1).tolist()
    return dict(zip(("min", "median", "max"), points, strict=True))


def _observations(dataset: Dataset, counts: Counter) -> list[Finding]:
    """What is valid, and yet may not be what the user meant."""
    records = dataset.records
    masks = [a["segmentation"] for r in records for a in r["annotations"] if "segmentation" in a]
    masked = bool(masks)
    observed = {
        "Images without objects, which train as negatives": [
            r["file_name"] for r in records if not r["annotations"]
        ],
        "Images with objects that lack a mask, which mask models do not train on": [
            r["file_name"]
            for r in records
            if masked and any("segmentation" not in a for a in r["annotations"])
        ],
        "There are only boxes, so make masks with `panet label`, or train quick/panet_box": (
            [dataset.source] if counts and not masked else []
        ),
        "Every mask is a rectangle; if they stand for boxes, `panet label` makes real masks": (
            [dataset.source] if masked and all(map(is_rectangle, masks)) else []
        ),
        "Validation images that are in the training set too": (
            copies_among(dataset.part("val").records, dataset.part("train").records)
            if dataset.is_split
            else []
        ),
        "Classes without objects": [n for i, n in enumerate(dataset.classes) if not counts[i]],
    }
    findings = [Finding("note", text, len(at), at[:5]) for text, at in observed.items() if at]
    if records and not counts:
        findings.append(Finding("fault", "There are no objects", 1, [dataset.source]))
    return findings


def _pixel_shares(dataset: Dataset) -> dict[str, float]:
    shares = dict.fromkeys(dataset.classes, 0.0)
    total = sum(record["height"] * record["width"] for record in dataset.records)
    for annotation in dataset.objects():
        shares[dataset.classes[annotation["category_id"]]] += annotation_area(annotation) / total
    return shares


def summarize(dataset: Dataset) -> dict[str, Any]:
    """Counts, classes, sizes and findings, ready for JSON."""
    objects = dataset.objects()
    counts = Counter(annotation["category_id"] for annotation in objects)
    findings = [*dataset.findings, *_observations(dataset, counts)]
    marked = any("split" in record for record in dataset.records)
    sizes = np.sqrt(object_sides(dataset).prod(1))
    return {
        "source": dataset.source,
        "usable": all(finding.severity != "fault" for finding in findings),
        "images": len(dataset.records),
        "splits": dict(Counter(r.get("split", "train") for r in dataset.records)) if marked else {},
        "instances": len(objects),
        "masks": sum("segmentation" in annotation for annotation in objects),
        "crowd_regions": sum(len(r["annotations"]) for r in dataset.records) - len(objects),
        "most_instances_in_an_image": dataset.most_objects(),
        "semantic": dataset.semantic,
        "classes": dataset.classes,
        "instances_per_class": {name: counts[i] for i, name in enumerate(dataset.classes)},
        **({"pixel_share_per_class": _pixel_shares(dataset)} if dataset.semantic else {}),
        "image_short_side": _spread([min(r["height"], r["width"]) for r in dataset.records]),
        "object_size": _spread(sizes),
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }
