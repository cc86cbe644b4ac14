"""What LVIS and COCO's panoptic task add to a COCO file, which their own metrics need."""

from pathlib import Path
from typing import Any

from ..builder import DatasetBuilder
from ..dataset import LVIS_LISTS, Record
from ..panoptic_maps import segment_masks
from ..shapes import own_id, whole_number

__all__ = ["add_lvis_facts", "add_segments", "is_lvis", "is_panoptic"]


def is_lvis(images: list) -> bool:
    return bool(images) and all(isinstance(i, dict) and LVIS_LISTS[0] in i for i in images)


def is_panoptic(annotations: list) -> bool:
    return any(isinstance(a, dict) and "segments_info" in a for a in annotations[:1])


def add_lvis_facts(
    builder: DatasetBuilder, content: dict, records: dict[Any, Any], class_of: dict[Any, int]
) -> None:
    """``records`` and ``class_of`` are by the file's own ids."""
    frequency = {class_of.get(own_id(c["id"])): c["frequency"] for c in content["categories"]}
    if not set(frequency.values()) <= {"r", "c", "f"}:
        raise ValueError('a frequency must be "r", "c" or "f"')
    for image in content["images"]:
        if record := records.get(own_id(image["id"])):
            for key in LVIS_LISTS:
                # A subset of LVIS may keep the ids of classes that it has dropped.
                listed = map(own_id, image.get(key, ()))
                record[key] = [class_of[data_id] for data_id in listed if data_id in class_of]
    builder.metadata["class_frequency"] = [frequency[i] for i in sorted(set(class_of.values()))]
    builder.benchmark = "lvis"


def add_segments(
    builder: DatasetBuilder, record: Record, path: str, segments: list, class_of: dict[Any, int]
) -> None:
    """Add each segment of a panoptic map."""
    masks = {}
    if record["height"]:
        builder.inventory.use(path)
        masks = segment_masks(Path(path))
    for number, segment in enumerate(segments, start=1):
        where = f"{path}, segment number {number}"
        with builder.reading(where, objects=1):
            segment_id, category = whole_number(segment["id"]), own_id(segment["category_id"])
            if category not in class_of:
                raise ValueError(f"category_id {category} is not among the categories")
            if record["height"] and segment_id not in masks:
                raise ValueError(f"its id {segment_id} is not in the map")
            crowd = bool(segment.get("iscrowd"))
            builder.add_object(
                record, class_of[category], where, mask=masks.pop(segment_id, None), crowd=crowd
            )
    for segment_id in sorted(masks):
        message = "Segments in a panoptic map that segments_info does not list"
        builder.report("fault", message, f"{path}, id {segment_id}", objects=1)
