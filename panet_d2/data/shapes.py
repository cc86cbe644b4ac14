"""From a mask or box as some tool wrote it to the normal form, with its tight box."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pycocotools.mask as mask_util

from ..layers.rle import Rle, decode_counts, from_edges, to_rle

__all__ = ["clip_box", "normal_polygons", "normal_rle", "rle_box", "whole_number"]

Box = list[float]


def whole_number(value: Any) -> int:
    """``7``, ``7.0`` and ``"7"`` are all 7."""
    if type(value) is int:
        return value
    number = float(value)
    if not number.is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def clip_box(box: Box, height: int, width: int) -> Box | None:
    """The part of an x1, y1, x2, y2 box inside the image, if that has any area."""
    x0, y0, x1, y1 = box
    if x0 < 0 or y0 < 0 or x1 > width or y1 > height:
        box = x0, y0, x1, y1 = [max(x0, 0.0), max(y0, 0.0), min(x1, width), min(y1, height)]
    return box if x1 > x0 and y1 > y0 else None


def normal_rle(segmentation: dict[str, Any], height: int, width: int) -> Rle:
    size = [whole_number(side) for side in segmentation.get("size", (height, width))]
    if size != [height, width]:
        raise ValueError(f"its mask is {size[1]}×{size[0]}, but the image is {width}×{height}")
    counts = segmentation["counts"]
    if isinstance(counts, str | bytes):
        return to_rle({"size": size, "counts": counts}, height, width)
    runs = np.array(counts, float).astype(np.int64)
    if runs.ndim != 1 or (runs < 0).any() or runs.sum() > height * width:
        raise ValueError(f"its RLE runs do not fit an image of {width}×{height}")
    # Some tools leave out the last run of background.
    return from_edges(np.cumsum(runs), height, width)


def rle_box(rle: Rle) -> Box:
    x, y, width, height = mask_util.toBbox(rle).tolist()  # type: ignore[call-overload]
    return [x, y, x + width, y + height]


def normal_polygons(
    polygons: list, height: int, width: int, repaired: Callable[[str], None]
) -> tuple[Any, Box | None]:
    """A list of flat polygons, or RLE if there are holes; and the box, if anything is left."""
    first = polygons[0]
    if not isinstance(first, list | tuple | np.ndarray) or all(len(p) == 2 for p in polygons):
        polygons = [polygons]
    kept, boxes = [], []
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
        xs, ys = sorted(polygon[::2]), sorted(polygon[1::2])
        kept.append(polygon)
        boxes.append([xs[0], ys[0], xs[-1], ys[-1]])
    if not kept:
        return None, None
    box = boxes[0]
    if len(boxes) > 1:
        x0, y0, x1, y1 = zip(*boxes, strict=True)
        box = [min(x0), min(y0), max(x1), max(y1)]
    if min(box) < -10 * max(height, width) or max(box) > 10 * max(height, width):
        raise ValueError(f"a polygon lies far outside the image of {width}×{height}")
    holed = _with_holes(kept, boxes, height, width) if len(kept) > 1 else None
    if holed:
        repaired("Polygons inside another polygon of the same object were read as holes")
    return holed or kept, box


def _with_holes(polygons: list, boxes: list[Box], height: int, width: int) -> Rle | None:
    """The even-odd mask, if some polygon lies wholly inside another: it can only mean a hole."""
    nested = [
        (i, j)
        for (i, a), (j, b) in itertools.permutations(enumerate(boxes), 2)
        if a[0] > b[0] and a[1] > b[1] and a[2] < b[2] and a[3] < b[3]
    ]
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
