"""LabelMe: one JSON file an image."""

import base64
import hashlib
import io
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
from PIL import Image

from ...files import cache_folder, read_json
from ...masks.rle import Rle, subtract, to_rle, union
from ...progress import progress_bar
from ..builder import DatasetBuilder, class_name
from ..dataset import Dataset, Record
from ..images import is_image
from ..inventory import Inventory
from ..pairing import ImageFinder
from ..shapes import normal_polygons
from .drawn import ellipse, placed

__all__ = ["is_labelme", "read_labelme"]

_NO_INSIDE = ("point", "points", "line", "linestrip")


@dataclass
class _Object:
    label: str
    where: str = ""
    parts: list = field(default_factory=list)  # Each a flat polygon or RLE.


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("shapes"), list)


def read_labelme(source: Path, files: list[Path], inventory: Inventory) -> Dataset:
    builder = DatasetBuilder(source, inventory)
    labels = [path for path in files if path.suffix.lower() == ".json" or path == source]
    finder = ImageFinder(labels, list(filter(is_image, files)))
    for path in progress_bar(labels, "label files"):
        if inventory.partition.split_of(path) == "test":
            continue
        with builder.reading(path):
            content = read_json(path)
            if not (isinstance(content, dict) and "shapes" in content):
                continue
            builder.described_as(content.get("description"))
            name, data = content.get("imagePath") or "", content.get("imageData")
            image = finder.beside(path, name)
            if not image and data:
                image = _unpack(data, path, name)
                message = "Images held in LabelMe files were copied to the cache folder"
                builder.report("note", message, path)
            record = builder.add_image(
                image or finder.anywhere(path, name),
                path,
                size=(content.get("imageHeight"), content.get("imageWidth")),
            )
            _read_shapes(builder, record, content["shapes"], path.name)
    return builder.finish(sort_classes=True)


def _unpack(data: str, labels: Path, name: str) -> Path:
    """Everything else reads images from files. The user's folder is not ours to write in."""
    content = base64.b64decode(data)
    suffix = Path(name).suffix if is_image(Path(name)) else ".png"
    folder = cache_folder("images") / hashlib.sha256(content).hexdigest()[:32]
    image = folder / (labels.stem + suffix)
    if not (image.is_file() and image.stat().st_size == len(content)):
        folder.mkdir(parents=True, exist_ok=True)
        # Several processes may be unpacking it at once.
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(content)
        os.replace(draft.name, image)
    return image


def _read_shapes(builder: DatasetBuilder, record: Record, shapes: list, name: str) -> None:
    """As in LabelMe's own export, a ``_background_`` shape erases from the shapes before it."""
    if not isinstance(shapes, list):
        raise ValueError('"shapes" is not a list')
    size = record["height"], record["width"]
    objects: dict[tuple, _Object] = {}
    erased: Rle | None = None
    first_places: dict[tuple, int] = {}
    for number, shape in reversed(list(enumerate(shapes, start=1))):
        where = f"{name}, shape {number}"
        with builder.reading(where, objects=1):
            label, group = class_name(shape["label"]), shape.get("group_id")
            if shape.get("shape_type") in _NO_INSIDE:
                builder.report("note", "Points and lines were left out", where, objects=1)
                continue
            part = _outline(shape, *size) if record["height"] else []
            if isinstance(part, list) and part:
                parts = normal_polygons([part], *size, lambda m: builder.report("repair", m, where))  # noqa: B023
                part = part if parts[0] else []
            if label == "_background_":
                message = "Shapes labelled _background_ were cut out of the shapes before them"
                builder.report("repair", message, where)
                if part:
                    erased = union([_as_rle(part, size), *filter(None, [erased])])
                continue
            if part and erased:
                whole = _as_rle(part, size)
                rest = subtract(whole, erased)
                part = part if mask_util.area(rest) == mask_util.area(whole) else rest  # type: ignore[call-overload]
            key = (label, number if group is None else f"group {group}")
            found = objects.setdefault(key, _Object(label))
            found.where, first_places[key] = where, number
            found.parts += [part] if part else []
    for key in sorted(objects, key=first_places.__getitem__):
        found = objects[key]
        with builder.reading(found.where, objects=1):
            mask: Any = found.parts[::-1]
            if any(isinstance(part, dict) for part in mask):
                mask = union([_as_rle(part, size) for part in mask])
            ignored = found.label == "__ignore__" or not record["height"]
            index = None if ignored else builder.add_class(found.label)
            builder.add_object(record, index, found.where, mask=mask, box=[0, 0, 0, 0])


def _as_rle(part: Any, size: tuple[int, int]) -> Rle:
    return to_rle(part if isinstance(part, dict) else [part], *size)


def _outline(shape: dict, height: int, width: int) -> Any:
    """A flat polygon or RLE."""
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    if points.size and not np.abs(points).max() < 2**31:
        raise ValueError("its points are undefined or far outside the image")
    if kind == "rectangle":
        (x0, y0), (x1, y1) = points.min(0), points.max(0)
        points = np.array([x0, y0, x1, y0, x1, y1, x0, y1])
    elif kind == "circle":
        return ellipse(points[0], np.linalg.norm(points[1] - points[0]))
    elif kind == "mask":
        return _placed_mask(shape["mask"], int(points[0, 0]), int(points[0, 1]), height, width)
    elif kind not in ("polygon", "rotation", "oriented_rectangle"):
        raise ValueError(f"unknown shape_type {kind!r}")
    return points.ravel().tolist()


def _placed_mask(code: str, left: int, top: int, height: int, width: int) -> Rle:
    try:
        with Image.open(io.BytesIO(base64.b64decode(code)), formats=["PNG", "JPEG"]) as picture:
            if picture.width > 2 * width or picture.height > 2 * height:
                raise ValueError("its mask is far larger than the image")
            patch = np.asarray(picture.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("its mask is not an image") from error
    return placed(patch, left, top, height, width)
