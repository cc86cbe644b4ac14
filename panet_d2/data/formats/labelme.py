"""LabelMe: one JSON file an image."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
from PIL import Image

from ...files import read_json
from ...layers.rle import from_bitmap, to_rle
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..images import is_image
from ..locate import locate_images

__all__ = ["read_labelme"]


def read_labelme(source: Path, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(source)
    images = {path.with_suffix(""): path for path in files if is_image(path)}
    for path in (file for file in files if file.suffix.lower() == ".json"):
        with builder.reading(path):
            content = read_json(path)
            if not (isinstance(content, dict) and "shapes" in content):
                builder.report("note", "JSON files that are not LabelMe's were left out", path)
                continue
            # Renaming both files leaves the old name inside the JSON.
            image = images.pop(path.with_suffix(""), None)
            record = builder.add_image(
                image or locate_images([content["imagePath"]], path)[0],
                size=(content.get("imageHeight"), content.get("imageWidth")),
            )
            _read_shapes(builder, record, content["shapes"], path.name)
    labelled = {record["file_name"] for record in builder.records}
    for image in images.values():
        if str(image) not in labelled:
            builder.report("note", "Images with no LabelMe file were left out", image)
    return builder.finish(sort_classes=True)


def _read_shapes(builder: DatasetBuilder, record: Record, shapes: list, name: str) -> None:
    objects: dict[tuple, tuple[str, list]] = {}
    for number, shape in enumerate(shapes, start=1):
        where = f"{name}, shape {number}"
        with builder.reading(where):
            part, group = _outline(shape, record), shape.get("group_id")
            if part is None:
                builder.report("note", "Points and lines were left out", where)
            elif shape["label"] != "_background_":
                key = (str(shape["label"]).strip(), number if group is None else f"group {group}")
                objects.setdefault(key, (where, []))[1].append(part)
    size = record["height"], record["width"]
    for (label, _), (where, parts) in objects.items():
        with builder.reading(where):
            mask: Any = parts
            if any(isinstance(part, dict) for part in parts):
                mask = mask_util.merge(
                    [to_rle(p if isinstance(p, dict) else [p], *size) for p in parts]
                )
            index = None if label == "__ignore__" else builder.add_class(label)
            builder.add_object(record, index, where, mask=mask)


def _outline(shape: dict, record: Record) -> Any:
    """A flat polygon or RLE; None for a shape with no inside."""
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    if kind in ("point", "points", "line", "linestrip"):
        return None
    if kind == "rectangle":
        (x0, y0), (x1, y1) = points.min(0), points.max(0)
        points = np.array([x0, y0, x1, y0, x1, y1, x0, y1])
    elif kind == "circle":
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        radius = np.linalg.norm(points[1] - points[0])
        points = points[0] + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    elif kind == "mask":
        canvas = Image.new("L", (record["width"], record["height"]))
        try:
            patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")
        except OSError as error:
            raise ValueError("its mask is not an image") from error
        canvas.paste(patch, (int(points[0, 0]), int(points[0, 1])))
        return from_bitmap(np.asarray(canvas) > 0)
    elif kind not in ("polygon", "rotation", "oriented_rectangle"):
        raise ValueError(f"unknown shape_type {kind!r}")
    return points.ravel().tolist()
