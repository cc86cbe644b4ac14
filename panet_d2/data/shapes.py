"""From a mask or box as some tool wrote it to the normal form, with its tight box."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pycocotools.mask as mask_util

from ..masks.rle import Rle, decode_counts, from_edges, to_rle

__all__ = [
    "clip_box",
    "is_rectangle",
    "normal_polygons",
    "normal_rle",
    "own_id",
    "rle_box",
    "whole_number",
]

Box = list[float]

# pycocotools reads past the end of counts that stop in the middle of a number.
_BAD_COUNTS = re.compile(r"[^0-o]|[P-o]{7}|[P-o]$|^$")
# It draws an outline in steps of a fifth of a pixel, each in memory, and counts them in an int.
_LONGEST_OUTLINE = 2**22
_FARTHEST = 2**26
_MOST_POLYGONS = 10_000
_MOST_NESTINGS = 100_000
_SEQUENCES = (list, tuple, np.ndarray)


def whole_number(value: Any) -> int:
    """``7``, ``7.0`` and ``"7"`` are all 7."""
    if type(value) is int:
        return value
    number = float(value)
    if not number.is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def own_id(value: Any) -> int | str:
    """An id as the file means it: ``7``, ``7.0`` and ``"7"`` are one, and other text stays."""
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() else value
    return whole_number(value)


def clip_box(box: Box, height: int, width: int) -> Box | None:
    """The part of an x1, y1, x2, y2 box inside the image, if that has any area."""
    x0, y0, x1, y1 = box
    if x0 < 0 or y0 < 0 or x1 > width or y1 > height:
        box = x0, y0, x1, y1 = [max(x0, 0.0), max(y0, 0.0), min(x1, width), min(y1, height)]
    return box if x1 > x0 and y1 > y0 else None


def is_rectangle(mask: Any) -> bool:
    """Whether a mask is one upright rectangle, which is how some tools write a box."""
    if isinstance(mask, dict) or len(mask) != 1 or len(mask[0]) > 10:
        return False
    points = set(zip(mask[0][::2], mask[0][1::2], strict=True))
    return len(points) == 4 and all(len(set(side)) == 2 for side in zip(*points, strict=True))


def normal_rle(segmentation: dict[str, Any], height: int, width: int, box: Any = None) -> Rle:
    """Compressed RLE. ``box`` is the x1, y1, x2, y2 that the file gives for it, if any."""
    size = [whole_number(side) for side in segmentation.get("size", (height, width))]
    if len(size) != 2:
        raise ValueError("its mask's size is not a height and a width")
    if size != [height, width]:
        raise ValueError(f"its mask is {size[1]}×{size[0]}, but the image is {width}×{height}")
    counts = segmentation["counts"]
    if isinstance(counts, str | bytes):
        rle = to_rle({"size": size, "counts": counts}, height, width)
        if _BAD_COUNTS.search(rle["counts"]):
            raise ValueError("its RLE counts are not in COCO's compressed form")
        return rle
    runs, pixels = np.array(counts, float), height * width
    if runs.ndim != 1 or not ((runs >= 0) & (runs <= pixels) & (runs == np.rint(runs))).all():
        raise ValueError(f"its RLE runs do not fit an image of {width}×{height}")
    total, rle = int(runs.sum()), from_edges(np.cumsum(runs.astype(np.int64)), height, width)
    # Some tools leave out the last run of background. Only the box can confirm that.
    short = total < pixels and len(runs) % 2 == 0 and box is not None
    if total != pixels and not (short and np.allclose(rle_box(rle), box, rtol=0, atol=1)):
        raise ValueError(f"its RLE runs sum to {total:,}, but the image has {pixels:,} pixels")
    return rle


def rle_box(rle: Rle) -> Box:
    x, y, width, height = mask_util.toBbox(rle).tolist()  # type: ignore[call-overload]
    return [x, y, x + width, y + height]


def normal_polygons(
    polygons: list, height: int, width: int, repaired: Callable[[str], object]
) -> tuple[Any, Box | None]:
    """A list of flat polygons, or RLE if there are holes; and the box, if anything is left."""
    if isinstance(polygons, str):
        raise ValueError("its mask is text, not polygons or RLE")
    first = polygons[0]
    if not isinstance(first, _SEQUENCES) or (
        len(first) == 2 and all(len(p) == 2 for p in polygons)
    ):
        polygons = [polygons]
    kept, boxes, numbers = [], [], 0
    for polygon in polygons:
        try:
            total = sum(polygon) if type(polygon) is list else None
        except TypeError:
            total = None
        if total is None:  # Pairs of coordinates, or numbers as strings.
            polygon = np.array(polygon, float).ravel().tolist()
            total = sum(polygon)
        if len(polygon) % 2 or not math.isfinite(total):
            raise ValueError("a polygon needs finite x and y for every point")
        if len(polygon) < 6:
            repaired("Polygons of fewer than three points were left out")
            continue
        xs, ys = polygon[::2], polygon[1::2]
        xs.sort()
        ys.sort()
        numbers += len(polygon)
        kept.append(polygon)
        boxes.append([xs[0], ys[0], xs[-1], ys[-1]])
    if not kept:
        return None, None
    box = boxes[0]
    if len(boxes) > 1:
        x0, y0, x1, y1 = zip(*boxes, strict=True)
        box = [min(x0), min(y0), max(x1), max(y1)]
    left, top, right, bottom = box
    far = 10 * (height if height > width else width)
    far = far if far < _FARTHEST else _FARTHEST
    if left < -far or top < -far or right > far or bottom > far:
        raise ValueError(f"a polygon lies far outside the image of {width}×{height}")
    if numbers * (right - left + bottom - top) > _LONGEST_OUTLINE:
        steps = (np.diff(np.reshape([*p, *p[:2]], (-1, 2)), axis=0) for p in kept)
        if sum(np.abs(step).max(1).sum() for step in steps) > _LONGEST_OUTLINE:
            raise ValueError(f"its outline is over {_LONGEST_OUTLINE:,} pixels long")
    holed = _with_holes(kept, boxes, height, width) if len(kept) > 1 else None
    if holed:
        repaired("Polygons inside another polygon of the same object were read as holes")
    return holed or kept, box


def _nested_boxes(boxes: list[Box]) -> list[tuple[int, int]]:
    """Each box that lies inside another, with that other."""
    if len(boxes) <= 32:  # For the usual few, plain Python is the faster.
        return [
            (i, j)
            for i, a in enumerate(boxes)
            for j, b in enumerate(boxes)
            if a[0] > b[0] and a[1] > b[1] and a[2] < b[2] and a[3] < b[3]
        ]
    if len(boxes) > _MOST_POLYGONS:
        raise ValueError(f"it has over {_MOST_POLYGONS:,} polygons; give such a mask as RLE")
    sides, nested = np.array(boxes, float).T * [[1], [1], [-1], [-1]], []
    for i in range(len(boxes)):
        nested += [(i, int(j)) for j in np.flatnonzero((sides[:, i, None] > sides).all(0))]
        if len(nested) > _MOST_NESTINGS:
            raise ValueError("too many of its polygons lie in each other; give such a mask as RLE")
    return nested


def _with_holes(polygons: list, boxes: list[Box], height: int, width: int) -> Rle | None:
    """The even-odd mask, if some polygon lies wholly inside another: it can only mean a hole."""
    nested = _nested_boxes(boxes)
    if not nested:
        return None
    rings = mask_util.frPyObjects(polygons, height, width)
    depth = [0] * len(rings)
    for inner, outer in nested:
        shared = mask_util.area(mask_util.merge([rings[inner], rings[outer]], intersect=True))
        depth[inner] += bool(0 < shared == mask_util.area(rings[inner]))
    if not any(depth):
        return None
    layers = [[p for p, d in zip(polygons, depth, strict=True) if d == n] for n in set(depth)]
    edges = [np.cumsum(decode_counts([to_rle(layer, height, width)])[0]) for layer in layers]
    return from_edges(np.sort(np.concatenate(edges)), height, width)
