"""COCO run-length masks, handled without ever making a full-size bitmap.

A mask's *edges* are the positions, in column-major order, where it turns on, off, on and so on.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_util

__all__ = [
    "Rle",
    "crop",
    "damaged_rles",
    "decode_counts",
    "from_bitmap",
    "from_edges",
    "from_label_map",
    "from_patch",
    "paint",
    "rectangles",
    "subtract",
    "to_rle",
    "union",
]

Rle = dict[str, Any]


def _as_text(rle: Any) -> Rle:
    return {"size": list(rle["size"]), "counts": rle["counts"].decode()}


def to_rle(segmentation: Any, height: int, width: int) -> Rle:
    """Compressed RLE for a list of polygons or for either form of RLE."""
    if not isinstance(segmentation, dict):
        return _as_text(mask_util.merge(mask_util.frPyObjects(segmentation, height, width)))
    if isinstance(segmentation["counts"], str):
        return segmentation
    if isinstance(segmentation["counts"], bytes):
        return _as_text(segmentation)
    return _as_text(mask_util.frPyObjects(segmentation, height, width))


def from_bitmap(mask: np.ndarray) -> Rle:
    pixels = np.ascontiguousarray(mask, bool)
    left, top, width, height = cv2.boundingRect(pixels.view(np.uint8))
    return from_patch(pixels[top : top + height, left : left + width], left, top, *mask.shape)


def from_edges(edges: np.ndarray, height: int, width: int) -> Rle:
    """``edges`` must not decrease. Two at one position cancel."""
    total = height * width
    if (edges[1:] == edges[:-1]).any():
        edges, repeats = np.unique(edges, return_counts=True)
        edges = edges[repeats % 2 == 1]
    bounds = np.concatenate([[0], edges[edges < total], [total]])
    return to_rle({"size": [height, width], "counts": bounds[1:] - bounds[:-1]}, height, width)


def from_patch(patch: np.ndarray, left: int, top: int, height: int, width: int) -> Rle:
    """The mask of an image that is empty but for this boolean patch."""
    x, y = np.nonzero(np.diff(patch.T, axis=1, prepend=False, append=False))
    return from_edges((x + left) * height + y + top, height, width)


def union(rles: Sequence[Rle]) -> Rle:
    return _as_text(mask_util.merge(list(rles)))  # type: ignore[arg-type]


def subtract(rle: Rle, other: Rle) -> Rle:
    """The pixels of the first mask that are not in the second."""
    edges = np.cumsum(decode_counts([other])[0])
    outside = from_edges(np.concatenate([[0], edges]), *other["size"])
    return _as_text(mask_util.merge([rle, outside], intersect=True))  # type: ignore[list-item]


def from_label_map(labels: np.ndarray) -> Iterator[tuple[int, Rle]]:
    """Each value of an (H, W) map and its mask, in one pass however many there are."""
    flat = labels.ravel(order="F")
    bounds = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [flat.size]])
    order = np.argsort(flat[bounds[:-1]], kind="stable")
    values, first = np.unique(flat[bounds[order]], return_index=True)
    for value, runs in zip(values, np.split(order, first[1:]), strict=True):
        edges = np.stack([bounds[runs], bounds[runs + 1]], axis=1).ravel()
        yield int(value), from_edges(edges, labels.shape[0], labels.shape[1])


def _restarting_cumsum(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The running sum within each stretch of equal ``group``."""
    total = np.cumsum(values)
    first = np.flatnonzero(np.diff(group, prepend=-1))
    return total - np.repeat((total - values)[first], np.diff(first, append=len(values)))


def decode_counts(rles: Sequence[Rle]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The run lengths of all the masks, the mask that each is of, and its place in that mask."""
    texts = [rle["counts"].encode() for rle in rles]
    code = np.frombuffer(b"".join(texts), np.uint8) - np.uint8(48)
    # A number is groups of five bits, lowest first. 0x20: more follow. 0x10 in the last: negative.
    last = np.flatnonzero(code & 0x20 == 0)
    counts = ((code[last] & 0x1F) ^ 0x10).astype(np.int64) - 0x10
    lengths = np.diff(last, prepend=-1)
    for back in range(1, min(int(lengths.max(initial=0)), 8)):
        longer = np.flatnonzero(lengths > back)
        counts[longer] = counts[longer] * 32 + (code[last[longer] - back] & 0x1F)
    ends = np.searchsorted(last, np.cumsum([len(text) for text in texts], dtype=np.int64))
    sizes = np.diff(ends, prepend=0)
    mask = np.repeat(np.arange(len(rles)), sizes)
    place = np.arange(len(counts)) - np.repeat(ends - sizes, sizes)
    # From the fourth on, a number is the difference from the run two before it.
    for parity in (0, 1):
        chain = np.flatnonzero((place & 1 == parity) & (place > 0))
        counts[chain] = _restarting_cumsum(counts[chain], mask[chain])
    return counts, mask, place


def damaged_rles(rles: list[Rle]) -> np.ndarray:
    """Which masks' runs do not add up to their size. pycocotools can hang on those."""
    counts, mask, _ = decode_counts(rles)
    totals = np.bincount(mask, np.where(counts < 0, np.inf, counts), minlength=len(rles))
    return np.flatnonzero(totals != [math.prod(rle["size"]) for rle in rles])


def rectangles(rles: Sequence[Rle], height: int) -> tuple[np.ndarray, np.ndarray]:
    """The masks as disjoint rectangles, (K, 4) of x0, y0, x1, y1, and the mask that each is of."""
    counts, mask, place = decode_counts(rles)
    on = place % 2 == 1
    stop = _restarting_cumsum(counts, mask)[on]
    (x0, y0), (x1, y1) = np.divmod(stop - counts[on], height), np.divmod(stop, height)
    zero, full = np.zeros_like(x0), np.full_like(x0, height)
    # A run is the end of one column, then whole columns, then the start of another.
    parts = [
        [x0, y0, x0 + 1, np.where(x1 > x0, height, y1)],
        [x0 + 1, zero, x1, full],
        [x1, zero, x1 + 1, np.where(x1 > x0, y1, 0)],
    ]
    boxes = np.array(parts).transpose(2, 0, 1).reshape(-1, 4)
    keep = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    return boxes[keep], np.repeat(mask[on], 3)[keep]


def crop(rle: Rle) -> tuple[np.ndarray, int, int]:
    """The mask inside its own bounding box, as booleans, and that box's left and top."""
    left, top, width, height = (int(v) for v in mask_util.toBbox(rle))
    boxes = rectangles([rle], rle["size"][0])[0] - [left, top, left, top]
    # Each rectangle is at most one column wide, or else as high as the image.
    steps = np.zeros((height + 1, width), np.int8)
    wide = boxes[:, 2] - boxes[:, 0] > 1
    steps[boxes[~wide, 1], boxes[~wide, 0]] += 1
    steps[boxes[~wide, 3], boxes[~wide, 0]] -= 1
    for x0, _, x1, _ in boxes[wide]:
        steps[0, x0:x1] = 1
    return np.cumsum(steps[:-1], axis=0, dtype=np.int8).view(bool), left, top


def paint(labels: np.ndarray, masks: Iterable[tuple[int, Rle]]) -> np.ndarray:
    """Write each value into ``labels`` where its mask is, later ones over earlier ones."""
    for value, rle in masks:
        patch, left, top = crop(rle)
        np.copyto(labels[top : top + len(patch), left : left + patch.shape[1]], value, where=patch)
    return labels
