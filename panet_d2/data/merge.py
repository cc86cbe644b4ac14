"""Joining datasets."""

from typing import Any

from .dataset import Dataset

__all__ = ["merge_datasets"]


def merge_datasets(parts: dict[str, Dataset]) -> Dataset:
    """One dataset, with classes matched by name. A key "train" or "val" marks its part's images.

    It takes over the parts' records.
    """
    first, *rest = parts.values()
    if not rest:
        return first
    if any(part.semantic != first.semantic for part in rest):
        raise ValueError("Label maps of classes cannot be joined with a dataset of objects")
    classes = list(dict.fromkeys(name for part in parts.values() for name in part.classes))
    records = []
    for key, part in parts.items():
        moved = [classes.index(name) for name in part.classes]
        for record in part.records:
            for annotation in record["annotations"]:
                annotation["category_id"] = moved[annotation["category_id"]]
            if key in ("train", "val"):
                record["split"] = key
            records.append(record)
    ids: dict[Any, int] = dict(first.category_ids)
    for index in range(len(first.classes), len(classes)):
        ids[max((own for own in ids if isinstance(own, int)), default=0) + 1] = index
    findings = [finding for part in parts.values() for finding in part.findings]
    source = " and ".join(part.source for part in parts.values())
    return Dataset(
        source, records, classes, ids, findings, first.metadata, first.named, first.semantic
    )
