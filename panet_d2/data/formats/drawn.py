"""What the readers of drawing tools share: from shapes to objects."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as mask_util

from ...masks.rle import Rle, decode_counts, from_edges, from_patch, to_rle, union
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..shapes import normal_polygons
from .class_list import NAMELESS, only_class

__all__ = ["IGNORED", "Drawing", "Shape", "closed_line", "ellipse", "even_odd", "placed", "turned"]

IGNORED = "__ignore__"  # The label of a region in which no detection counts against a model.
_LARGEST_GAP = 0.05  # between the ends of a line that is meant as an outline, by its length
_SAME_BOX = 0.6  # the IoU from which a box only repeats a mask


@dataclass
class Shape:
    label: Any  # None or empty, where the file names no class
    where: str
    mask: Any = None  # a flat polygon, or RLE
    box: list[float] | None = None
    group: Hashable = None  # The masks of one group and label are one object.


class Drawing:
    """Turns each image's shapes into objects, and at last into a dataset."""

    def __init__(self, builder: DatasetBuilder, folder: Path) -> None:
        self.builder, self._folder = builder, folder
        self._nameless: list[str] = []
        self._has_names = False

    @functools.cached_property
    def _given_name(self) -> str | None:
        return only_class(self._folder, self.builder.inventory)

    def leave_out(self, where: str) -> None:
        self.builder.report("note", "Points and lines were left out", where, objects=1)

    def outline_of_line(self, points: Any, where: str) -> list[float] | None:
        """A line that ends where it began is an outline. Any other is left out."""
        outline = closed_line(points)
        if outline is None:
            self.leave_out(where)
        else:
            self.builder.report("repair", "Lines that close were read as polygons", where)
        return outline

    def add(self, record: Record, shapes: Iterable[Shape]) -> None:
        groups: dict[Any, list[Shape]] = defaultdict(list)
        boxes = []
        for shape in shapes:
            if shape.mask is None:
                boxes.append(shape)
            else:
                alone = shape.group is None
                groups[id(shape) if alone else (str(shape.label), shape.group)].append(shape)
        masked = defaultdict(list)
        for first, *rest in groups.values():
            with self.builder.reading(first.where, objects=1):
                mask = _joined([part.mask for part in (first, *rest)], record)
                if added := self._add(record, first, mask=mask, box=[0, 0, 0, 0]):
                    masked[str(first.label)].append(_as_coco_box(added["bbox"]))
        for shape in boxes:
            with self.builder.reading(shape.where, objects=1):
                others = masked[str(shape.label)]
                if (str(shape.label), shape.group) in groups or _repeats(shape.box, others):
                    message = "Boxes that belong to a mask were not read as objects of their own"
                    self.builder.report("note", message, shape.where, objects=1)
                else:
                    self._add(record, shape, box=shape.box)

    def _add(self, record: Record, shape: Shape, **geometry: Any) -> Any:
        label, index = shape.label, None
        if record["height"] and label != IGNORED:
            if label is None or not str(label).strip():
                label = self._given_name
                self._nameless += [] if label else [shape.where]
            self._has_names |= label is not None
            index = self.builder.add_class(NAMELESS if label is None else label)
        return self.builder.add_object(record, index, shape.where, **geometry)

    def finish(self, *, sort_classes: bool = True) -> Dataset:
        for where in self._nameless if self._has_names else ():
            message = f"Shapes with no class, among others with one, got the class {NAMELESS!r}"
            self.builder.report("repair", message, where)
        named = self._has_names or not self._nameless
        return self.builder.finish(sort_classes=sort_classes, named=named)


def _as_coco_box(box: Any) -> list[float]:
    x0, y0, x1, y1 = map(float, box)
    return [x0, y0, x1 - x0, y1 - y0]


def _repeats(box: Any, others: list[list[float]]) -> bool:
    overlaps = mask_util.iou([_as_coco_box(box)], others, [0] * len(others))  # type: ignore[list-item,arg-type]
    return bool(np.greater(overlaps, _SAME_BOX).any())


def _joined(parts: list, record: Record) -> Any:
    """Polygons, or RLE if any part is."""
    if not any(isinstance(part, dict) for part in parts):
        return [part for part in parts if len(part)]
    masks = [part if isinstance(part, dict) else even_odd([part], record) for part in parts]
    return union(masks) if masks[1:] else masks[0]


def even_odd(rings: Iterable[Any], record: Record) -> Any:
    """RLE of what lies inside an odd number of rings, so that a ring inside another is a hole."""
    height, width = record["height"], record["width"]
    if not height:  # The image is left out, and its objects are only counted.
        return []
    edges = [np.zeros(0, np.int64)]
    for ring in rings:
        polygons, _ = normal_polygons([np.ravel(ring)], height, width, lambda _: None)
        if polygons:
            edges.append(np.cumsum(decode_counts([to_rle(polygons, height, width)])[0]))
    return from_edges(np.sort(np.concatenate(edges)), height, width)


def placed(patch: np.ndarray, left: int, top: int, height: int, width: int) -> Rle:
    """The mask of an image that holds this boolean patch, which may reach over its edges."""
    rows = slice(max(-top, 0), max(height - top, 0))
    columns = slice(max(-left, 0), max(width - left, 0))
    return from_patch(patch[rows, columns], max(left, 0), max(top, 0), height, width)


def turned(offsets: Any, centre: Any, degrees: float) -> list[float]:
    """The flat polygon of points that are given from a centre, turned clockwise about it."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (np.asarray(offsets, float) @ [[cos, sin], [-sin, cos]] + centre).ravel().tolist()


def ellipse(centre: Any, radii: Any, degrees: float = 0) -> list[float]:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return turned(np.stack([np.cos(angles), np.sin(angles)], 1) * radii, centre, degrees)


def closed_line(points: Any) -> list[float] | None:
    points = np.asarray(points, float).reshape(-1, 2)
    length = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
    closes = len(points) > 3 and np.linalg.norm(points[-1] - points[0]) <= _LARGEST_GAP * length
    return points.ravel().tolist() if closes else None
