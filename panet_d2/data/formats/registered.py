"""A dataset in detectron2's ``DatasetCatalog``."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ...compat import quiet_iopath
from ...files import read_json
from ...progress import progress_bar
from ..builder import MALFORMED, DatasetBuilder
from ..dataset import Dataset, Record
from ..inventory import Inventory
from ..partition import split_word
from ..shapes import own_id
from .benchmarks import add_lvis_facts, add_segments, is_lvis
from .cityscapes import read_cityscapes
from .semantic import add_class_maps, decode_maps
from .stated import corners, keep_stated

__all__ = ["read_registered"]

_LARGE_BYTES = 100 * 2**20


def read_registered(name: str, inventory: Inventory) -> Dataset:
    quiet_iopath()
    try:
        entries = DatasetCatalog.get(name)
    except (OSError, AssertionError, ImportError) as error:
        metadata = MetadataCatalog.get(name).as_dict()
        if (
            isinstance(error, ImportError)
            and metadata.get("evaluator_type") == "cityscapes_instance"
        ):
            # On detectron2's git head, this loader imports a package that is not public.
            folder = Path(os.path.abspath(metadata["gt_dir"]))
            return read_cityscapes(folder, inventory.list_files(folder), inventory)
        raise ValueError(f"The registered dataset {name} cannot be loaded: {error}") from error
    # Only now, since it is the loader of a COCO file that enters its classes and their ids.
    metadata = MetadataCatalog.get(name).as_dict()
    builder = DatasetBuilder(name, inventory)
    builder.metadata = {
        key: value
        for key, value in metadata.items()
        if key.startswith(("keypoint", "stuff", "ignore"))
    }
    objectless = entries and not any("annotations" in entry for entry in entries)
    panoptic = objectless and all("segments_info" in entry for entry in entries)
    semantic = objectless and not panoptic and all("sem_seg_file_name" in e for e in entries)
    if (panoptic or semantic) and "stuff_classes" not in metadata:
        raise ValueError(f"The registered dataset {name} needs stuff_classes in its metadata")
    read = _read_panoptic if panoptic else _read_semantic if semantic else _read_objects
    read(builder, entries, metadata)
    if str(metadata.get("evaluator_type")).startswith("cityscapes") and "gt_dir" in metadata:
        _add_instance_maps(builder, metadata["gt_dir"])
    return builder.finish(semantic=bool(semantic))


def _add_classes(builder: DatasetBuilder, labels: Sequence, own_ids: dict[int, Any]) -> list[int]:
    """Some sets, ADE20K among them, give two classes one name."""
    return [
        builder.add_class(f"{label} ({i})" if label in labels[:i] else label, own_ids.get(i, i))
        for i, label in enumerate(labels)
    ]


def _own_ids(metadata: dict[str, Any], kind: str) -> dict[int, Any]:
    return {i: id_ for id_, i in metadata.get(f"{kind}_dataset_id_to_contiguous_id", {}).items()}


def _add_image(builder: DatasetBuilder, entry: dict) -> Record:
    size = (entry.get("height"), entry.get("width"))
    record = builder.add_image(entry["file_name"], size=size, image_id=entry.get("image_id"))
    record.update({key: value for key, value in entry.items() if key not in record})  # type: ignore[typeddict-item]
    return record


def _read_semantic(builder: DatasetBuilder, entries: list, metadata: dict[str, Any]) -> None:
    classes = _add_classes(builder, metadata["stuff_classes"], {})
    class_of = {**dict(enumerate(classes)), metadata.get("ignore_label", 255): None}
    pairs = [(entry["file_name"], entry["sem_seg_file_name"]) for entry in entries]
    add_class_maps(builder, decode_maps(builder, pairs), class_of)


def _read_panoptic(builder: DatasetBuilder, entries: list, metadata: dict[str, Any]) -> None:
    """detectron2 lists things and stuff alike in stuff_classes, and numbers them together."""
    things = _own_ids(metadata, "thing")
    classes = _add_classes(builder, metadata["stuff_classes"], _own_ids(metadata, "stuff") | things)
    builder.metadata["is_thing"] = [index in things for index in classes]
    builder.benchmark = "panoptic"
    for entry in progress_bar(entries, "label maps"):
        with builder.reading(path := entry["pan_seg_file_name"]):
            record = _add_image(builder, entry)
            add_segments(builder, record, path, entry["segments_info"], dict(enumerate(classes)))


def _read_objects(builder: DatasetBuilder, entries: list, metadata: dict[str, Any]) -> None:
    highest = max((a["category_id"] for e in entries for a in e.get("annotations", ())), default=0)
    names = metadata.get("thing_classes") or range(highest + 1)
    own_ids = _own_ids(metadata, "thing")
    if lvis := is_lvis(entries):  # detectron2's loader takes 1 off LVIS's ids.
        own_ids = own_ids or {index: index + 1 for index in range(len(names))}
    class_of = [builder.add_class(label, own_ids.get(i, i)) for i, label in enumerate(names)]
    content = _own_file(builder.source, metadata, needed=lvis)
    areas, records = _areas(content), {}
    for entry in progress_bar(entries, "images"):
        record = records[entry.get("image_id")] = _add_image(builder, entry)
        for number, source in enumerate(entry.get("annotations", ()), start=1):
            where = f"{entry['file_name']}, annotation {number}"
            with builder.reading(where, objects=1):
                if not 0 <= source["category_id"] < len(class_of):
                    raise ValueError(
                        f"category_id {source['category_id']} is outside thing_classes"
                    )
                box = source.get("bbox")
                if box is not None and source["bbox_mode"] == BoxMode.XYWH_ABS:
                    box = corners(box)
                elif box is not None:
                    box = BoxMode.convert(list(box), source["bbox_mode"], BoxMode.XYXY_ABS)
                    box = [float(value) for value in box]
                annotation = builder.add_object(
                    record,
                    class_of[source["category_id"]],
                    where,
                    mask=source.get("segmentation"),
                    box=box,
                    crowd=bool(source.get("iscrowd")),
                    keypoints=list(source.get("keypoints", ())),
                )
                if annotation:
                    category = own_ids.get(source["category_id"], source["category_id"])
                    stated = areas.get((record["image_id"], category, *(box or ())))
                    area = stated.pop(0) if stated else source.get("area")
                    keep_stated(builder, annotation, box, area, where, has_areas=bool(areas))
    if lvis and content:
        with builder.reading(metadata["json_file"]):
            by_id = {data_id: class_of[index] for index, data_id in own_ids.items()}
            add_lvis_facts(builder, content, records, by_id)


def _own_file(name: str, metadata: dict[str, Any], *, needed: bool) -> dict:
    """The COCO file behind a set, for what scoring needs of it and detectron2's loaders drop."""
    path = metadata.get("json_file")
    if not (path and os.path.isfile(path)):
        return {}
    # A second parse of a large training set would cost a minute, for images that are not scored.
    if not needed and split_word(name) == "train" and os.path.getsize(path) > _LARGE_BYTES:
        return {}
    content = read_json(Path(path))
    return content if isinstance(content, dict) else {}


def _areas(content: dict) -> dict[tuple, list]:
    """The areas that the file states, by image, category and box."""
    areas: dict[tuple, list] = {}
    for entry in content.get("annotations") or ():
        try:
            key = entry["image_id"], own_id(entry["category_id"]), *(corners(entry["bbox"]) or ())
            areas.setdefault(key, []).append(entry.get("area"))
        except MALFORMED:
            continue  # keep_stated reports an object for which no area is found.
    return areas


def _add_instance_maps(builder: DatasetBuilder, folder: str) -> None:
    """Cityscapes' own scorer reads these, and finds them as detectron2's loader does."""
    for record in builder.records:
        image = Path(record["file_name"])
        name = image.name.replace("leftImg8bit.png", "gtFine_instanceIds.png")
        record["instance_ids_file"] = os.path.join(folder, image.parent.name, name)
    builder.benchmark = "cityscapes"
