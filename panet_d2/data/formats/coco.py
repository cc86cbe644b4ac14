"""COCO JSON, as any tool writes it."""

from collections import Counter
from pathlib import Path
from typing import Any

from ...files import read_json
from ...progress import progress_bar
from ..builder import MALFORMED, DatasetBuilder
from ..dataset import Dataset, Record
from ..locate import locate_images
from ..shapes import whole_number

__all__ = ["listed_image_ids", "own_id", "read_coco"]

_BACKGROUND = ("_background_", "__background__")


def own_id(value: Any) -> int | str:
    """An id as the file means it: ``7``, ``7.0`` and ``"7"`` are one, and other text stays."""
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() else value
    return whole_number(value)


def listed_image_ids(path: Path) -> dict[str, int | str]:
    """The id of each image file that a COCO file lists; none if it is not a valid one."""
    try:
        images = read_json(path)["images"]
        files = locate_images([image["file_name"] for image in images], path)
        return {file: own_id(image["id"]) for file, image in zip(files, images, strict=True)}
    except MALFORMED:
        return {}


def read_coco(path: Path) -> Dataset:
    content = read_json(path)
    if not (isinstance(content, dict) and isinstance(content.get("images"), list)):
        raise ValueError(f'{path} is not a COCO dataset: it has no list of "images"')
    annotations, categories = content.get("annotations") or [], content.get("categories") or []
    if not (isinstance(annotations, list) and isinstance(categories, list)):
        raise ValueError(f'{path}: "annotations" and "categories" must be lists')
    builder = DatasetBuilder(path)
    class_of = _read_categories(builder, categories, annotations, path.name)
    records = _read_images(builder, content["images"], path)
    all_crowd = all(isinstance(a, dict) and _is_crowd(a) for a in annotations)
    corner_boxes = []
    for position in progress_bar(range(len(annotations)), "annotations", unit="object"):
        # Each entry is let go once read, so the two forms are never both held whole.
        entry, annotations[position] = annotations[position], None
        where = f"{path.name}, annotation number {position + 1}"
        try:
            if "id" in entry:
                where = f"{path.name}, annotation {entry['id']}"
            image_id, category_id = own_id(entry["image_id"]), own_id(entry["category_id"])
            if image_id not in records:
                raise ValueError(f"image_id {image_id} is not among the images")
            if category_id not in class_of:
                raise ValueError(f"category_id {category_id} is not among the categories")
            record, mask, crowd = records[image_id], entry.get("segmentation"), _is_crowd(entry)
            # CVAT, known by its attributes, sets the flag to say that the mask is RLE.
            if crowd and (all_crowd or "occluded" in (entry.get("attributes") or ())):
                crowd = False
                builder.report(
                    "repair", "Masks flagged iscrowd were read as ordinary objects", where
                )
            box = None
            if not mask or mask == [[]]:
                mask, box = None, _corners(entry["bbox"])
                corner_boxes.append(_looks_like_corners(box, record))
            annotation = builder.add_object(
                record,
                class_of[category_id],
                where,
                mask=mask,
                box=box,
                crowd=crowd,
                keypoints=_keypoints(entry.get("keypoints"), builder),
            )
            if annotation and entry.get("bbox") and entry.get("area"):
                annotation["stated_bbox"] = _corners(entry["bbox"])
                annotation["area"] = float(entry["area"])
        except MALFORMED as error:
            builder.malformed(where, error)
    if (
        corner_boxes
        and all(fits for fits, _ in corner_boxes)
        and any(out for _, out in corner_boxes)
    ):
        message = "Boxes look like [x1, y1, x2, y2], but COCO's are [x, y, width, height]"
        builder.report("fault", message, path.name)
    return builder.finish()


def _is_crowd(entry: dict) -> bool:
    return entry.get("iscrowd") in (1, "1", "true", "True")


def _corners(bbox: list) -> list[float]:
    x, y, width, height = map(float, bbox)
    return [x, y, x + width, y + height]


def _looks_like_corners(box: list[float], record: Record) -> tuple[bool, bool]:
    """Whether the numbers fit the image as corners, and whether they overflow it as COCO's."""
    x0, y0, x1, y1 = box
    width, height = record["width"], record["height"]
    fits = x0 < x1 - x0 <= width + 1 and y0 < y1 - y0 <= height + 1
    return fits, x1 > width * 1.05 or y1 > height * 1.05


def _keypoints(values: list | None, builder: DatasetBuilder) -> list[float] | None:
    if not values:
        return None
    names = builder.metadata.setdefault("keypoint_names", [str(i) for i in range(len(values) // 3)])
    if len(values) != 3 * len(names):
        raise ValueError(f"it has {len(values)} keypoint values, and {3 * len(names)} are expected")
    # COCO gives the pixel; detectron2 wants its centre.
    return [float(value) + 0.5 * (index % 3 < 2) for index, value in enumerate(values)]


def _read_categories(
    builder: DatasetBuilder, categories: list, annotations: list, name: str
) -> dict[Any, int]:
    used = {
        str(a.get("category_id")).removesuffix(".0") for a in annotations if isinstance(a, dict)
    }
    listed = []
    for category in categories:
        with builder.reading(f"{name}, category {category}"):
            listed.append((own_id(category["id"]), str(category["name"]).strip(), category))
    parents = {c.get("supercategory") for _, _, c in listed}
    ids_of = Counter(label for _, label in {(i, label) for i, label, _ in listed})
    in_use = {label for i, label, _ in listed if str(i) in used}
    class_of: dict[Any, int] = {}
    for category_id, label, category in sorted(listed, key=lambda c: (type(c[0]) is str, c[0])):
        where = f"{name}, category {category_id} ({label})"
        # Roboflow lists the project's name as a first, unused category.
        placeholder = category.get("supercategory") == "none" and label in parents
        twin = ids_of[label] > 1 and label in in_use
        if str(category_id) not in used and (placeholder or twin or label in _BACKGROUND):
            builder.report("repair", "Unused placeholder categories were left out", where)
            continue
        with builder.reading(where):
            index = builder.add_class(label, category_id)
            if category_id not in class_of and index in class_of.values():
                builder.report("repair", "Categories of the same name were merged", where)
            class_of[category_id] = index
            if category.get("keypoints"):
                builder.metadata.setdefault("keypoint_names", list(category["keypoints"]))
    return class_of


def _read_images(builder: DatasetBuilder, images: list, path: Path) -> dict[Any, Record]:
    entries: dict[Any, dict] = {}
    for position, image in enumerate(images, start=1):
        with builder.reading(f"{path.name}, image number {position}"):
            image_id, name = own_id(image["id"]), image["file_name"].strip()
            first = entries.setdefault(image_id, image)
            if first["file_name"].strip() != name:
                where = f"{path.name}, id {image_id} ({first['file_name']} and {name})"
                builder.report("fault", "Duplicate image ids", where)
            elif first is not image:
                builder.report("repair", "Duplicate image ids for one file were merged", name)
    files = locate_images([image["file_name"].strip() for image in entries.values()], path)
    records = {}
    for (image_id, image), file in zip(entries.items(), progress_bar(files, "images"), strict=True):
        with builder.reading(f"{path.name}, image {image_id}"):
            size = (image.get("height"), image.get("width"))
            records[image_id] = builder.add_image(file, size=size, image_id=image_id)
    return records
