"""COCO JSON, as any tool writes it, with the additions of LVIS and of panoptic files."""

from collections import Counter
from pathlib import Path
from typing import Any

from ...files import read_json
from ...progress import progress_bar
from ..builder import MALFORMED, DatasetBuilder, class_name
from ..dataset import Dataset, Record
from ..inventory import Inventory
from ..locate import locate_images
from ..shapes import own_id
from .benchmarks import add_lvis_facts, add_segments, is_lvis, is_panoptic
from .listed import listed_splits_of
from .stated import corners, keep_stated

__all__ = ["listed_image_ids", "read_coco"]

_BACKGROUND = ("_background_", "__background__")
_CROWD = (1, "1", "true", "True")


def _image_name(image: dict) -> str:
    if "file_name" not in image and "coco_url" in image:  # as in LVIS
        return "/".join(image["coco_url"].split("/")[-2:])
    return image["file_name"].strip()


def listed_image_ids(path: Path) -> dict[str, int | str]:
    """The id of each image file that a COCO file lists; none if it is not a valid one."""
    try:
        images = read_json(path)["images"]
        files = locate_images([_image_name(image) for image in images], path)
        return {file: own_id(image["id"]) for file, image in zip(files, images, strict=True)}
    except MALFORMED:
        return {}


def read_coco(
    path: Path, inventory: Inventory, *, split: str | None = None, content: Any = None
) -> Dataset:
    """``split`` is that of the whole file, if it has one. ``content`` saves parsing it again."""
    content = read_json(path) if content is None else content
    if not (isinstance(content, dict) and isinstance(content.get("images"), list)):
        raise ValueError(f'{path} is not a COCO dataset: it has no list of "images"')
    annotations, categories = content.get("annotations") or [], content.get("categories") or []
    if not (isinstance(annotations, list) and isinstance(categories, list)):
        raise ValueError(f'{path}: "annotations" and "categories" must be lists')
    inventory.use(path)
    builder = DatasetBuilder(path, inventory)
    if isinstance(content.get("info"), dict):
        builder.described_as(content["info"].get("description"))
    panoptic, lvis = is_panoptic(annotations), is_lvis(content["images"])
    class_of = _read_categories(builder, categories, [] if panoptic else annotations, path.name)
    # LVIS's validation images lie in COCO's train2017 too, so their folders say nothing.
    if split is None and lvis:
        split = ""
    records = _read_images(builder, content["images"], path, split)
    if panoptic:
        _read_panoptic(builder, annotations, categories, records, class_of, path)
    else:
        _read_annotations(builder, annotations, records, class_of, path.name)
    if lvis:
        with builder.reading(f"{path.name}, LVIS's fields"):
            add_lvis_facts(builder, content, records, class_of)
    return builder.finish()


def _record_of(entry: dict, records: dict[Any, Record]) -> Record:
    image_id = own_id(entry["image_id"])
    if image_id not in records:
        raise ValueError(f"image_id {image_id} is not among the images")
    return records[image_id]


def _read_annotations(
    builder: DatasetBuilder,
    annotations: list,
    records: dict[Any, Record],
    class_of: dict[Any, int],
    name: str,
) -> None:
    flagged = sum(type(a) is dict and a.get("iscrowd") in _CROWD for a in annotations)
    # Crowds are rare. Where nearly everything is flagged, a tool has used the flag to mean RLE.
    no_crowds = flagged == len(annotations) or flagged > max(0.75 * len(annotations), 9)
    if not no_crowds and flagged > len(annotations) / 4:
        message = "Many objects are flagged iscrowd, so they are neither trained on nor scored"
        builder.report("note", message, f"{flagged} of {len(annotations)} in {name}")
    corner_boxes = []
    for position in progress_bar(range(len(annotations)), "annotations", unit="object"):
        # Each entry is let go once read, so the two forms are never both held whole.
        entry, annotations[position] = annotations[position], None
        try:
            where = f"{name}, annotation {entry['id']}"
        except MALFORMED:
            where = f"{name}, annotation number {position + 1}"
        try:
            record = records.get(entry["image_id"]) or _record_of(entry, records)
            index = class_of.get(entry["category_id"])
            if index is None and (index := class_of.get(own_id(entry["category_id"]))) is None:
                raise ValueError(f"category_id {entry['category_id']} is not among the categories")
            mask, crowd = entry.get("segmentation"), entry.get("iscrowd") in _CROWD
            # CVAT, known by its attributes, sets the flag to say that the mask is RLE.
            if crowd and (no_crowds or "occluded" in (entry.get("attributes") or ())):
                crowd = False
                builder.report(
                    "repair", "Masks flagged iscrowd were read as ordinary objects", where
                )
            box = corners(entry.get("bbox"))
            if not mask or mask == [[]]:
                if box is None:
                    raise ValueError(f"it has no mask, and its bbox is {entry['bbox']}")
                mask = None
                if record["height"]:
                    corner_boxes.append(_looks_like_corners(box, record))
            points = entry.get("keypoints")
            annotation = builder.add_object(
                record,
                index,
                where,
                mask=mask,
                box=box,
                crowd=crowd,
                keypoints=points and _keypoints(points, builder),
            )
            if annotation:
                keep_stated(builder, annotation, box, entry.get("area"), where)
        except MALFORMED as error:
            builder.malformed(where, error, objects=1)
    if all(fits for fits, _ in corner_boxes) and any(out for _, out in corner_boxes):
        message = "Boxes look like [x1, y1, x2, y2], but COCO's are [x, y, width, height]"
        builder.report("fault", message, name)


def _read_panoptic(
    builder: DatasetBuilder,
    annotations: list,
    categories: list,
    records: dict[Any, Record],
    class_of: dict[Any, int],
    path: Path,
) -> None:
    with builder.reading(f"{path.name}, categories"):
        things = {class_of.get(own_id(c["id"])) for c in categories if c["isthing"] in _CROWD}
        count = len(set(class_of.values()))
        builder.metadata["is_thing"] = [index in things for index in range(count)]
        builder.benchmark = "panoptic"
    with builder.reading(f"{path.name}, annotations"):
        # COCO keeps the maps in a folder of the file's own name.
        folder = path.with_suffix("") if path.with_suffix("").is_dir() else None
        maps = locate_images([entry["file_name"] for entry in annotations], path, folder)
        for entry, label_map in zip(progress_bar(annotations, "label maps"), maps, strict=True):
            with builder.reading(label_map):
                record = _record_of(entry, records)
                add_segments(builder, record, label_map, entry["segments_info"], class_of)


def _looks_like_corners(box: list[float], record: Record) -> tuple[bool, bool]:
    """Whether the numbers fit the image as corners, and whether they overflow it as COCO's."""
    x0, y0, x1, y1 = box
    width, height = record["width"], record["height"]
    fits = x0 < x1 - x0 <= width + 1 and y0 < y1 - y0 <= height + 1
    return fits, x1 > width * 1.05 or y1 > height * 1.05


def _keypoints(values: list, builder: DatasetBuilder) -> list[float]:
    names = builder.metadata.setdefault("keypoint_names", [str(i) for i in range(len(values) // 3)])
    if len(values) != 3 * len(names):
        raise ValueError(f"it has {len(values)} keypoint values, and {3 * len(names)} are expected")
    # COCO gives the pixel; detectron2 wants its centre.
    return [float(value) + 0.5 * (index % 3 < 2) for index, value in enumerate(values)]


def _read_categories(
    builder: DatasetBuilder, categories: list, annotations: list, name: str
) -> dict[Any, int]:
    spelt = {
        given
        for a in annotations
        if type(a) is dict and type(given := a.get("category_id")) in (int, float, str)
    }
    used = {str(given).strip().removesuffix(".0") for given in spelt}
    listed = []
    for number, category in enumerate(categories, start=1):
        with builder.reading(f"{name}, category number {number}"):
            listed.append((own_id(category["id"]), class_name(category["name"]), category))
    parents = {parent for *_, c in listed if isinstance(parent := c.get("supercategory"), str)}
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
            class_of[category_id] = builder.add_class(label, category_id)
            if category.get("keypoints"):
                points = [class_name(point) for point in category["keypoints"]]
                builder.metadata.setdefault("keypoint_names", points)
    return class_of


def _read_images(
    builder: DatasetBuilder, images: list, path: Path, split: str | None
) -> dict[Any, Record]:
    entries: dict[Any, tuple[str, dict]] = {}
    for position, image in enumerate(images, start=1):
        try:
            image_id, name = own_id(image["id"]), _image_name(image)
        except MALFORMED as error:
            builder.malformed(f"{path.name}, image number {position}", error)
            continue
        first_name, first = entries.setdefault(image_id, (name, image))
        if first_name != name:
            where = f"{path.name}, id {image_id} ({first_name} and {name})"
            builder.report("fault", "Duplicate image ids", where)
        elif first is not image:
            builder.report("repair", "Duplicate image ids for one file were merged", name)
    files = locate_images([name for name, _ in entries.values()], path)
    sides, records = listed_splits_of(files, path, split, builder.inventory), {}
    for (image_id, (_, image)), file, side in zip(
        entries.items(), progress_bar(files, "images"), sides, strict=True
    ):
        try:
            size = (image.get("height"), image.get("width"))
            records[image_id] = builder.add_image(file, size=size, image_id=image_id, split=side)
        except MALFORMED as error:
            builder.malformed(f"{path.name}, image {image_id}", error)
    return records
