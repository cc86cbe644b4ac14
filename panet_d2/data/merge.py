"""Joining datasets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .dataset import LVIS_LISTS, Dataset, Record

__all__ = ["merge_datasets", "separate_image_ids"]

_CLASS_FACTS = ("class_frequency", "is_thing")  # in the metadata, a value for each class


def merge_datasets(parts: Sequence[Dataset]) -> Dataset:
    """One dataset, with classes matched by name. It takes over the parts' records."""
    first, *rest = parts
    if not rest:
        return first
    if any(part.semantic != first.semantic for part in rest):
        raise ValueError("Label maps of classes cannot be joined with a dataset of objects")
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    place = {name: index for index, name in enumerate(classes)}
    moves = [[place[name] for name in part.classes] for part in parts]
    ids: dict[str, list[dict]] = defaultdict(list)
    for part, moved in zip(parts, moves, strict=True):
        for record in part.records:
            _move_classes(record, moved)
        for split in {record.get("split", "train") for record in part.records}:
            part_ids = part.split_ids.get(split, part.category_ids)
            ids[split].append({own_id: moved[index] for own_id, index in part_ids.items()})
    records = [record for part in parts for record in part.records]
    for split in ids:
        separate_image_ids([record for record in records if record.get("split", "train") == split])
    benchmark = first.benchmark if all(p.benchmark == first.benchmark for p in rest) else ""
    return Dataset(
        " and ".join(part.source for part in parts),
        records,
        classes,
        _for_every_class([*ids["train"], first.category_ids][0], len(classes)),
        [finding for part in parts for finding in part.findings],
        _merged_metadata(parts, classes, benchmark),
        any(part.named for part in parts),
        first.semantic,
        benchmark,
        {
            split: _for_every_class(tables[0], len(classes))
            for split, tables in ids.items()
            if tables
        },
    )


def _move_classes(record: Any, moved: list[int]) -> None:
    for annotation in record["annotations"]:
        annotation["category_id"] = moved[annotation["category_id"]]
    for key in LVIS_LISTS:
        if key in record:
            record[key] = [moved[index] for index in record[key]]


def _next_id(ids: Iterable) -> int:
    return max((id_ for id_ in ids if isinstance(id_, int)), default=0) + 1


def _for_every_class(ids: dict[Any, int], count: int) -> dict[Any, int]:
    """One part's own ids, and new ones for the classes that it lacks."""
    return ids | dict(enumerate(sorted(set(range(count)) - set(ids.values())), _next_id(ids)))


def separate_image_ids(records: list[Record]) -> None:
    """Results name images by id, so no two of one split may share one."""
    seen, fresh = set(), _next_id(record["image_id"] for record in records)
    for record in records:
        if record["image_id"] in seen:
            record["image_id"], fresh = fresh, fresh + 1
        seen.add(record["image_id"])


def _merged_metadata(parts: Sequence[Dataset], classes: list[str], benchmark: str) -> dict:
    keypoints = {
        tuple(p.metadata["keypoint_names"]) for p in parts if "keypoint_names" in p.metadata
    }
    if len(keypoints) > 1:
        sources = " and ".join(part.source for part in parts)
        raise ValueError(f"{sources} name different keypoints, so they cannot be joined")
    metadata = {key: value for part in reversed(parts) for key, value in part.metadata.items()}
    for key in _CLASS_FACTS:
        if metadata.pop(key, None) is not None and benchmark:
            facts = {
                name: value
                for part in reversed(parts)
                for name, value in zip(part.classes, part.metadata[key], strict=True)
            }
            metadata[key] = [facts[name] for name in classes]
    return metadata
