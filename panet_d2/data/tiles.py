"""Large images as a dataset of tiles, so that small objects are learnt at full resolution."""

import tempfile
import weakref
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile

from ..masks.rle import crop, from_patch, to_rle
from ..progress import progress_bar
from .dataset import Annotation, Dataset, Record, annotation_area
from .images import read_record_image

__all__ = ["cut_into_tiles"]

Window = tuple[int, int, int, int]

_BACKGROUND_TILES = 0.25  # for each tile with objects
# A cut object stays if this share of it is in view, or if it fills this share of the tile.
_LEAST_OF_OBJECT, _LEAST_OF_TILE = 0.2, 0.01
_SAME_IN_A_TILE = ("category_id", "bbox_mode", "iscrowd")
_TRIES = 10  # places tried for each tile of background


def cut_into_tiles(dataset: Dataset, side: int) -> Dataset:
    """Tiles in which each object is whole once, if it fits, and some with no object.

    Each image is decoded once. The tiles are temporary files, which go when the result does.
    """
    if side < 32:
        raise ValueError(f"INPUT.TILE_SIZE is {side}; it must be at least 32, or 0 for none")
    if dataset.semantic:
        raise ValueError("INPUT.TILE_SIZE is for objects; a semantic model trains on INPUT.CROP")
    folder, random = tempfile.TemporaryDirectory(prefix="panet-tiles-"), np.random.default_rng(0)
    records: list[Record] = []
    owed = 0.0
    for record in progress_bar(dataset.records, "cutting tiles"):
        height, width = record["height"], record["width"]
        if max(height, width) <= side:
            records.append(record)
            continue
        boxes = np.reshape([a["bbox"] for a in record["annotations"]], (-1, 4))
        windows = _covering(boxes, side, (width, height))
        # An image with no objects was put in to be learnt from too.
        owed += _BACKGROUND_TILES * len(windows) if windows else 1
        windows += _background(boxes, side, (width, height), int(owed), random)
        owed %= 1
        pixels = read_record_image(record)
        for x0, y0, x1, y1 in windows:
            path = _write(pixels[y0:y1, x0:x1], Path(folder.name, str(len(records))))
            pieces = (_inside(a, record, (x0, y0, x1, y1)) for a in record["annotations"])
            tile: Any = {"file_name": str(path), "height": y1 - y0, "width": x1 - x0}
            tile |= {"image_id": len(records), "annotations": list(filter(None, pieces))}
            records.append(tile)
    tiles = dataset.with_records(records)
    weakref.finalize(tiles, folder.cleanup)
    return tiles


def _window(centre: np.ndarray, side: int, size: tuple[int, int]) -> Window:
    x, y = np.clip(np.round(centre - side / 2), 0, np.maximum(np.subtract(size, side), 0)).tolist()
    return int(x), int(y), min(int(x) + side, size[0]), min(int(y) + side, size[1])


def _covering(boxes: np.ndarray, side: int, size: tuple[int, int]) -> list[Window]:
    """From the top down, each window takes the highest object left and most others with it."""
    left, windows = boxes[np.argsort(boxes[:, 1], kind="stable")], []
    while len(left):
        x0, y0, x1, _ = left[0]
        near = (left[:, 3] <= y0 + side) & (left[:, 0] >= x1 - side) & (left[:, 2] <= x0 + side)
        near = np.flatnonzero(near)
        starts = np.append(left[near, 0], x0).clip(max=x0)[:, None]
        fits = (left[near, 0] >= starts) & (left[near, 2] <= starts + side)
        taken = np.union1d([0], near[fits[fits.sum(1).argmax()]])
        centre = (left[taken, :2].min(0) + left[taken, 2:].max(0)) / 2
        windows.append(_window(centre, side, size))
        left = np.delete(left, taken, 0)
    return windows


def _background(
    boxes: np.ndarray, side: int, size: tuple[int, int], count: int, random: np.random.Generator
) -> list[Window]:
    """Up to ``count`` windows that touch no object. A crowded image may have none."""
    tried = (_window(centre, side, size) for centre in random.random((_TRIES * count, 2)) * size)
    free = [w for w in tried if not ((boxes[:, :2] < w[2:]) & (boxes[:, 2:] > w[:2])).all(1).any()]
    return free[:count]


def _write(pixels: np.ndarray, stem: Path) -> Path:
    if pixels.shape[2] != 3:
        path = stem.with_suffix(".tif")
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    elif not cv2.imwrite(str(path := stem.with_suffix(".png")), pixels):
        raise OSError(f"Cannot write tiles in {stem.parent}; is the disk full? TMPDIR moves them")
    return path


def _inside(annotation: Annotation, record: Record, window: Window) -> Annotation | None:
    """What a window shows of an object, in its own coordinates; None for a sliver or nothing."""
    x0, y0, x1, y1 = window
    left, top, right, bottom = annotation["bbox"]
    if right <= x0 or bottom <= y0 or left >= x1 or top >= y1:
        return None
    whole = left >= x0 and top >= y0 and right <= x1 and bottom <= y1
    piece: Any = {key: value for key, value in annotation.items() if key in _SAME_IN_A_TILE}
    shown = max(left, x0), max(top, y0), min(right, x1), min(bottom, y1)
    piece["bbox"] = [edge - origin for edge, origin in zip(shown, (x0, y0, x0, y0), strict=True)]
    mask = annotation.get("segmentation")
    if whole and isinstance(mask, list):
        piece["segmentation"] = [(np.reshape(p, (-1, 2)) - [x0, y0]).ravel().tolist() for p in mask]
    elif mask is not None:
        patch, x, y = crop(to_rle(mask, record["height"], record["width"]))
        patch = patch[max(y0 - y, 0) : max(y1 - y, 0), max(x0 - x, 0) : max(x1 - x, 0)]
        if not patch.any():
            return None
        x, y = max(x - x0, 0), max(y - y0, 0)
        piece["segmentation"] = from_patch(patch, x, y, y1 - y0, x1 - x0)
        dx, dy, width, height = cv2.boundingRect(patch.astype(np.uint8))
        piece["bbox"] = [x + dx, y + dy, x + dx + width, y + dy + height]
    if "keypoints" in annotation:
        points = np.reshape(annotation["keypoints"], (-1, 3)) - [x0, y0, 0]
        seen = (points[:, :2] >= 0).all(1) & (points[:, :2] <= [x1 - x0, y1 - y0]).all(1)
        piece["keypoints"] = (points * (seen & (points[:, 2] > 0))[:, None]).ravel().tolist()
    least = min(
        _LEAST_OF_OBJECT * annotation_area(annotation), _LEAST_OF_TILE * (x1 - x0) * (y1 - y0)
    )
    return piece if whole or annotation_area(piece) >= least else None
