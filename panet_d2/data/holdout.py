"""Cutting a validation share from a dataset."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from .dataset import Dataset, Record

__all__ = ["Cut", "hold_out", "hold_out_by_name"]

Cut = Callable[[Dataset, float], tuple[Dataset, Dataset]]


def hold_out_by_name(dataset: Dataset, share: float) -> tuple[Dataset, Dataset]:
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


hold_out = hold_out_by_name
