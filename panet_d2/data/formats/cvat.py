"""CVAT's own XML, version 1.1: "CVAT for images" and "CVAT for video"."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from ...files import has_pattern
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..images import is_image, list_files
from ..inventory import Inventory
from ..locate import locate_images
from ..partition import named_splits
from ..shapes import whole_number
from .drawn import Drawing, Shape, ellipse, placed, turned
from .listed import listed_splits_of
from .voc import parse_xml, xml_root

__all__ = ["is_cvat", "read_cvat"]

_NO_OBJECTS = ("tag", "points", "skeleton", "cuboid")


@dataclass
class _Image:
    size: tuple[Any, Any]
    shapes: list[tuple[Element, Element]] = field(default_factory=list)  # each with its track


def is_cvat(path: Path) -> bool:
    return xml_root(path) == "annotations" and has_pattern(path, rb"<(image|track)\s")


def read_cvat(path: Path, inventory: Inventory, *, split: str | None = None) -> Dataset:
    try:
        root = parse_xml(path)
    except ValueError as error:
        raise ValueError(f"{path} is {error}") from error
    inventory.use(path)
    builder = DatasetBuilder(path, inventory)
    drawing, images = Drawing(builder, path.parent), _images(root, path, builder)
    _add_classes(root, path, builder)
    # A project keeps each subset's images in a folder of that name.
    files = locate_images([f"{subset}/{name}" if subset else name for subset, name in images], path)
    splits = listed_splits_of(files, path, split, inventory)
    subsets = {subset for subset, _ in images}
    by_subset = named_splits(subsets) if len(subsets) > 1 else {}
    listed = zip(progress_bar(images.items(), "images"), files, splits, strict=True)
    for ((subset, name), image), file, side in listed:
        with builder.reading(f"{path.name}, {name}"):
            record = builder.add_image(file, size=image.size, split=by_subset.get(subset, side))
            drawing.add(record, _shapes(drawing, image, record, f"{path.name}, {name}"))
    return drawing.finish(sort_classes=root.find("meta//labels/label") is None)


def _add_classes(root: Element, path: Path, builder: DatasetBuilder) -> None:
    for label in root.iterfind("meta//labels/label"):
        if label.findtext("type") not in (*_NO_OBJECTS, "polyline"):
            with builder.reading(f"{path.name}, labels"):
                builder.add_class(label.findtext("name"))


def _images(root: Element, path: Path, builder: DatasetBuilder) -> dict[tuple[str, str], _Image]:
    """By subset and name. Of a video, only the frames that have a shape."""

    @functools.cache
    def frame_suffix() -> str:
        frames = (p for p in list_files(path.parent) if re.match(r"frame_\d+\.", p.name))
        return next(filter(is_image, frames), Path("frame.PNG")).suffix

    images: dict[tuple[str, str], _Image] = {}
    for number, node in enumerate(root.iterfind("image"), start=1):
        with builder.reading(f"{path.name}, image number {number}", objects=len(node)):
            name = node.attrib["name"].strip()
            name += frame_suffix() if re.fullmatch(r"frame_\d+", name) else ""
            image = _Image((node.get("height"), node.get("width")))
            if images.setdefault((node.get("subset", ""), name), image) is not image:
                raise ValueError(f"{name} is the name of an earlier image too")
            image.shapes += [(shape, shape) for shape in node]
    sizes = [root.findtext(f"meta//original_size/{side}") for side in ("height", "width")]
    size = (sizes[0], sizes[1]) if len(root.findall("meta//original_size")) == 1 else (None, None)
    for track in root.iterfind("track"):
        for shape in (shape for shape in track if shape.get("outside") != "1"):
            with builder.reading(f"{path.name}, track {track.get('id')}", objects=1):
                name = f"frame_{whole_number(shape.attrib['frame']):06d}{frame_suffix()}"
                image = images.setdefault((track.get("subset", ""), name), _Image(size))
                image.shapes.append((shape, track))
    return images


def _shapes(drawing: Drawing, image: _Image, record: Record, place: str) -> Iterator[Shape]:
    for number, (node, owner) in enumerate(image.shapes, start=1):
        where = f"{place}, {node.tag} {number}"
        with drawing.builder.reading(where, objects=1):
            if node.tag in _NO_OBJECTS:
                message = "Tags, points, skeletons and cuboids were left out"
                drawing.builder.report("note", message, where, objects=1)
            elif geometry := _geometry(drawing, node, record, where):
                group = None if owner.get("group_id") in (None, "", "0") else owner.get("group_id")
                yield Shape(owner.attrib["label"], where, group=group, **geometry)


def _geometry(drawing: Drawing, node: Element, record: Record, where: str) -> dict[str, Any]:
    def numbers(*names: str) -> np.ndarray:
        return np.array([node.attrib[name] for name in names], float)

    degrees = float(node.get("rotation") or 0)
    if node.tag == "box":
        near, far = numbers("xtl", "ytl"), numbers("xbr", "ybr")
        if not degrees % 180:
            return {"box": [*near, *far]}
        corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (far - near) / 2
        return {"mask": turned(corners, (near + far) / 2, degrees)}
    if node.tag == "ellipse":
        return {"mask": ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees)}
    if node.tag == "mask":
        return {"mask": _mask(node, record) if record["height"] else []}
    if node.tag not in ("polygon", "polyline"):
        raise ValueError(f"<{node.tag}> is no shape of CVAT's")
    points = [float(value) for value in re.split("[,;]", node.attrib["points"].strip("; "))]
    outline = points if node.tag == "polygon" else drawing.outline_of_line(points, where)
    return {"mask": outline} if outline else {}


def _mask(node: Element, record: Record) -> Any:
    """Its runs go row by row through its own box, and the first is of background."""
    left, top, width, height = (
        whole_number(node.attrib[name]) for name in ("left", "top", "width", "height")
    )
    if not (0 < width <= 2 * record["width"] and 0 < height <= 2 * record["height"]):
        raise ValueError(f"its box of {width}×{height} does not fit the image")
    runs = [int(run) for run in node.attrib["rle"].split(",")]
    if min(runs) < 0 or sum(runs) != width * height:
        raise ValueError(f"its runs sum to {sum(runs):,}, but its box is {width}×{height}")
    patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return placed(patch, left, top, record["height"], record["width"])
