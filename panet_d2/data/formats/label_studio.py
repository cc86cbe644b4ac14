"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's size."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from ...files import has_pattern, read_json
from ...masks.rle import from_bitmap
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..images import is_image, list_files
from ..inventory import Inventory
from ..locate import locate_images
from ..names import fold, plain_text
from .brush import decode_brush
from .drawn import Drawing, Shape, ellipse, turned
from .listed import listed_splits_of

__all__ = ["is_label_studio", "read_label_studio"]

Region = dict[str, Any]  # Every field of the results that share an id, and of their values.

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_GEOMETRY = {"points", "rle", "x", "imageDataURL", "vertices"}


def is_label_studio(path: Path) -> bool:
    # A plain word is found far faster than a choice of words, so those tests come first.
    if has_pattern(path, b'"from_name"') and has_pattern(path, rb'"result"\s*:\s*\['):
        return True
    labels = rb'"(polygon|brush|rectangle|ellipse)labels"'  # JSON-MIN has no results.
    return has_pattern(path, b'"original_width"') and has_pattern(path, labels)


def read_label_studio(path: Path, inventory: Inventory, *, split: str | None = None) -> Dataset:
    inventory.use(path)
    builder, content = DatasetBuilder(path, inventory), read_json(path)
    drawing, tasks = Drawing(builder, path.parent), []
    for number, task in enumerate(content if isinstance(content, list) else [content], start=1):
        with builder.reading(f"{path.name}, task number {number}"):
            place = f"{path.name}, task {task.get('id', number)}"
            name = _image_name(task.get("data", task))
            tasks.append((place, name, _regions(task, place, builder)))
    files = _locate([name for _, name, _ in tasks], path)
    splits = listed_splits_of(files, path, split, inventory)
    for (place, _, regions), file, side in zip(
        progress_bar(tasks, "images"), files, splits, strict=True
    ):
        if regions is None:
            message = "Tasks that were skipped or have no annotation were left out"
            builder.report("note", message, place, files=[file])
            continue
        with builder.reading(place):
            first = regions[0] if regions else {}
            size = [first.get("original_height"), first.get("original_width")]
            record = builder.add_image(file, size=size, split=side)
            drawing.add(record, _shapes(drawing, regions, record, place))
    return drawing.finish()


def _image_name(data: dict) -> str:
    """The path in the address of a task's image. Nothing is ever downloaded."""
    names = {key: _path_in(value) for key, value in data.items() if isinstance(value, str)}
    if "image" in names:
        return names["image"]
    images = {name for name in names.values() if is_image(Path(name))}
    if len(images) != 1:
        raise ValueError(f"its data names {len(images)} images, and one is needed")
    return images.pop()


def _path_in(address: str) -> str:
    address = address.strip()
    if not re.match(r"/data/|[a-z][a-z0-9+-]+://", address):
        return address
    parts = urlsplit(address)
    local = parse_qs(parts.query.replace("+", "%2B")).get("d")  # /data/local-files/?d=PATH
    return local[0] if local else unquote(parts.path).lstrip("/")


def _locate(names: list[str], path: Path) -> list[str]:
    """An upload gets a random prefix and a simpler name, so the user's own copy has another."""

    def simple(name: str) -> str:
        return fold(re.sub(r"[^-\w.]", "", plain_text(name).strip().replace(" ", "_")))

    files = locate_images(names, path)
    originals = {
        file: simple(_UPLOAD_PREFIX.sub("", os.path.basename(file)))
        for file in files
        if not os.path.exists(file)
    }
    local = defaultdict(list)
    for image in filter(is_image, list_files(path.parent) if originals else ()):
        local[simple(image.name)].append(str(image))
    claims, taken = Counter(originals.values()), set(files)
    found = {
        file: local[name][0]
        for file, name in originals.items()
        if claims[name] == len(local[name]) == 1 and local[name][0] not in taken
    }
    return [found.get(file, file) for file in files]


def _regions(task: dict, place: str, builder: DatasetBuilder) -> list[Region] | None:
    """Those of the task's one annotation; None if it has none."""
    if "data" not in task:  # JSON-MIN has a list of bare values under each control's name.
        values = [item for field in task.values() if isinstance(field, list) for item in field]
        regions = [item for item in values if isinstance(item, dict) and _GEOMETRY & item.keys()]
        return regions if regions or task.get("annotation_id") else None
    given = task.get("annotations") or task.get("completions") or []
    done = [annotation for annotation in given if not annotation.get("was_cancelled")]
    if not done:
        return None
    if done[1:]:
        message = "Of a task's several annotations, the ground truth or else the newest was read"
        builder.report("note", message, place)
    done.sort(key=lambda a: (bool(a.get("ground_truth")), str(a.get("updated_at") or "")))
    merged: dict[Any, Region] = {}
    for number, result in enumerate(done[-1]["result"]):
        # A region's shape, its label and its other answers may each be a result of their own.
        key, value = result.get("id") or (number,), result.get("value") or {}
        known = merged.get(key, {})
        if any(known[name] != value[name] for name in _GEOMETRY & known.keys() & value.keys()):
            key = (number,)  # A script has given two regions one id.
        merged.setdefault(key, {}).update({**result, **value})
    regions = [region for region in merged.values() if _GEOMETRY & region.keys()]
    if len({(region.get("to_name"), region.get("item_index")) for region in regions}) > 1:
        raise ValueError("its regions are on several images, and a task must have one")
    if len(regions) < len(merged):
        builder.report("note", "Relations and answers about whole images were not read", place)
    return regions


def _shapes(drawing: Drawing, regions: list[Region], record: Record, place: str) -> Iterator[Shape]:
    owner, parts = None, 0  # The last imported box, while the polygons after it lie in it.
    for number, region in enumerate(regions, start=1):
        where = f"{place}, region {number}"
        with drawing.builder.reading(where, objects=1):
            lists = (names for key, names in region.items() if key.endswith("labels") and names)
            labels = list(dict.fromkeys(label for names in lists for label in names))
            if labels[1:]:
                raise ValueError(f"it has several labels, {labels}")
            if not (geometry := _geometry(region, record)):
                drawing.leave_out(where)
                continue
            shape = Shape(labels[0] if labels else None, where, **geometry)
            if _is_imported_box(region):
                shape.group, owner, parts = number, shape, 0
            elif owner and _is_part(shape, owner):
                shape.group, parts = owner.group, parts + 1
                if parts == 2:
                    message = "Polygons in one imported box were read as parts of one object"
                    drawing.builder.report("repair", message, owner.where)
            else:
                owner = None
            yield shape


def _geometry(region: Region, record: Record) -> dict[str, Any]:
    scale = np.array([record["width"], record["height"]]) / 100

    def pixels(*names: str) -> np.ndarray:
        return np.array([region[name] for name in names], float) * scale

    degrees = float(region.get("rotation") or 0)
    if "rle" in region:
        size = record["height"], record["width"]
        return {"mask": from_bitmap(decode_brush(region["rle"], *size)) if size[0] else []}
    if "points" in region:
        return {"mask": (np.array(region["points"], float).reshape(-1, 2) * scale).ravel().tolist()}
    if "radiusX" in region:  # The docs call x and y a corner, but the editor draws round them.
        return {"mask": ellipse(pixels("x", "y"), pixels("radiusX", "radiusY"), degrees)}
    if "height" in region:
        corner, sides = pixels("x", "y"), pixels("width", "height")
        if not degrees % 360:
            return {"box": [*corner, *corner + sides]}
        return {"mask": turned(sides * [[0, 0], [1, 0], [1, 1], [0, 1]], corner, degrees)}
    if "x" not in region:
        raise ValueError("only polygons, brushes, ellipses and rectangles can be read")
    return {}


def _is_imported_box(region: Region) -> bool:
    """Label Studio's importer turns a COCO object into a box and a polygon for each part."""
    return str(region.get("from_name")).endswith("_rectangles")


def _is_part(shape: Shape, owner: Shape) -> bool:
    if not (owner.box and shape.label == owner.label and type(shape.mask) is list and shape.mask):
        return False
    centre = np.reshape(shape.mask, (-1, 2)).mean(0)
    return bool((centre >= owner.box[:2]).all() and (centre <= owner.box[2:]).all())
