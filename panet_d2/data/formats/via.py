"""The VGG Image Annotator (VIA), versions 1 and 2: its JSON export and its project file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...files import has_pattern, read_json
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..inventory import Inventory
from ..locate import locate_images
from .drawn import Drawing, Shape, ellipse
from .listed import listed_splits_of

__all__ = ["is_via", "read_via"]

# VIA has no classes, only attributes that its user names. The first of these names is the class.
_CLASS_ATTRIBUTES = ("class", "classes", "label", "labels", "category", "type", "name", "names")


def is_via(path: Path) -> bool:
    return has_pattern(path, rb'"shape_attributes"\s*:\s*\{')


def read_via(path: Path, inventory: Inventory, *, split: str | None = None) -> Dataset:
    inventory.use(path)
    builder = DatasetBuilder(path, inventory)
    drawing, images = Drawing(builder, path.parent), _images(read_json(path), path, builder)
    attribute = _class_attribute([r for _, regions in images for r in regions], path, builder)
    files = locate_images([name for name, _ in images], path)
    splits = listed_splits_of(files, path, split, inventory)
    for (name, regions), file, side in zip(
        progress_bar(images, "images"), files, splits, strict=True
    ):
        if regions:
            record = builder.add_image(file, split=side)
            drawing.add(record, _shapes(drawing, regions, attribute, f"{path.name}, {name}"))
        else:  # VIA lists every image that was ever opened in it.
            message = "Images with no regions were left out, as they may not be labelled yet"
            builder.report("note", message, name, files=[file])
    return drawing.finish()


def _images(content: Any, path: Path, builder: DatasetBuilder) -> list[tuple[str, list]]:
    """Each image's name and regions."""
    if isinstance(content, dict):
        content = content.get("_via_img_metadata", content)
    images = []
    for key, entry in content.items() if isinstance(content, dict) else enumerate(content, start=1):
        with builder.reading(f"{path.name}, image {key}"):
            regions = entry["regions"] or []  # VIA 1 numbers them in a dict.
            regions = list(regions.values() if isinstance(regions, dict) else regions)
            images.append((entry["filename"].strip(), regions))
    return images


def _class_attribute(regions: list, path: Path, builder: DatasetBuilder) -> str | None:
    attributes = (region.get("region_attributes") for region in regions if type(region) is dict)
    filled = sorted(
        {key for given in attributes if type(given) is dict for key in given if _chosen(given[key])}
    )
    if len(filled) <= 1:
        return filled[0] if filled else None
    known = [key for name in _CLASS_ATTRIBUTES for key in filled if key.strip().lower() == name]
    if not known:
        raise ValueError(
            f"The regions of {path} have the attributes {filled}. In VIA, rename the one that "
            'holds the classes to "class"'
        )
    message = 'Of several attributes, one was read as the class; one named "class" comes first'
    builder.report("note", message, f"{known[0]} of {', '.join(filled)}")
    return known[0]


def _chosen(value: Any) -> list:
    """A checkbox has a dict of its options. Any other kind of attribute has one value, or none."""
    if isinstance(value, dict):
        return [option for option, checked in value.items() if checked]
    return [value] if value is not None and str(value).strip() else []


def _shapes(drawing: Drawing, regions: list, attribute: str | None, place: str) -> Iterator[Shape]:
    for number, region in enumerate(regions, start=1):
        where = f"{place}, region {number}"
        with drawing.builder.reading(where, objects=1):
            labels = _chosen((region.get("region_attributes") or {}).get(attribute))
            if labels[1:]:
                raise ValueError(f"it has several classes, {labels}")
            if geometry := _geometry(drawing, region["shape_attributes"], where):
                yield Shape(labels[0] if labels else None, where, **geometry)


def _geometry(drawing: Drawing, shape: dict, where: str) -> dict[str, Any]:
    def numbers(*names: str) -> np.ndarray:
        return np.array([shape[name] for name in names], float)

    kind = shape["name"]
    if kind == "rect":
        return {"box": [*numbers("x", "y"), *numbers("x", "y") + numbers("width", "height")]}
    if kind in ("circle", "ellipse"):
        radii = numbers("r", "r") if kind == "circle" else numbers("rx", "ry")
        degrees = np.degrees(float(shape.get("theta") or 0))
        return {"mask": ellipse(numbers("cx", "cy"), radii, degrees)}
    if kind == "point":
        drawing.leave_out(where)
        return {}
    if kind not in ("polygon", "polyline"):
        raise ValueError(f"{kind!r} is no shape of VIA's")
    if len(shape["all_points_x"]) != len(shape["all_points_y"]):
        raise ValueError("all_points_x and all_points_y differ in length")
    points = numbers("all_points_x", "all_points_y").T.ravel().tolist()
    outline = points if kind == "polygon" else drawing.outline_of_line(points, where)
    return {} if outline is None else {"mask": outline}
