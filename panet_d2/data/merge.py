"""Joining datasets, and cutting a validation share from one."""

import hashlib
from pathlib import Path
from typing import Any

from .dataset import Dataset, Record

__all__ = ["hold_out", "merge_datasets"]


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


def hold_out(dataset: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """A training part and a validation part. The choice depends on the file names alone."""

    def group(record: Record) -> str:
        # Roboflow's augmented copies of one photo must not land on both sides.
        name = Path(record["file_name"]).name.split(".rf.")[0]
        return hashlib.sha256(name.encode(errors="replace")).hexdigest()

    groups = sorted({group(record) for record in dataset.records})
    labelled = sorted({group(record) for record in dataset.records if record["annotations"]})
    if len(labelled) < 2 or not 0 < share < 1:
        raise ValueError(
            f"Cannot hold out a share of {share} (DATASETS.HOLDOUT) from the {len(labelled)} "
            f"labelled images of {dataset.source}; give validation data, or set it to 0"
        )
    empty = sorted(set(groups) - set(labelled))
    count = min(max(round(len(labelled) * share), 1), len(labelled) - 1)
    held = {*labelled[:count], *empty[: round(len(empty) * share)]}
    return (
        dataset.with_records([r for r in dataset.records if group(r) not in held]),
        dataset.with_records([r for r in dataset.records if group(r) in held]),
    )
