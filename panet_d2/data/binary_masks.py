"""Telling a mask, which only shows where objects are, from a map with a value for each object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

__all__ = ["Mask", "are_binary", "are_inverted", "as_mask", "on_black", "separate_regions"]

_WHITE = (255, 65535)
_STRAY_PIXELS = 4
_NEIGHBOURS = np.ones((3, 3), np.uint8)


@dataclass
class Mask:
    """What is known of a map that holds one level, give or take stray pixels and soft edges."""

    level: int
    certain: bool  # It is white or soft, as no map of objects is.
    unclean: bool  # It has other values too.
    regions: int
    border: float  # The share of the image's border that it covers.
    gaps: int  # The regions of 0, if one region of the mask surrounds them; otherwise none.

    def pixels(self, labels: np.ndarray) -> np.ndarray:
        return labels > self.level // 2


def _border(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _commonest(values: np.ndarray) -> tuple[int, float]:
    """The value and its share."""
    if values.max() <= _WHITE[-1]:  # Counting is far faster than sorting.
        counts = np.bincount(values.astype(np.intp))
        return int(counts.argmax()), counts.max() / values.size
    kinds, counts = np.unique(values, return_counts=True)
    return int(kinds[counts.argmax()]), counts.max() / values.size


def on_black(labels: np.ndarray) -> tuple[np.ndarray, int]:
    """With 0 for its background, if the map has no 0 and one value frames it; and that value."""
    if labels.min() <= 0 or labels.min() == labels.max():
        return labels, 0
    value, share = _commonest(_border(labels))
    return (np.where(labels == value, 0, labels), value) if share >= 0.75 else (labels, 0)


def as_mask(labels: np.ndarray) -> Mask | None:
    """None for a map that is empty, or that has values for several objects."""
    top = int(labels.max())
    if top <= 0 or labels.min() < 0:
        return None
    if np.count_nonzero(labels[:, 1:] != labels[:, :-1]) > max(labels.size / 2, 500):
        between = (labels > top * 0.1) & (labels < top * 0.9)
        if between.mean() > 0.7:
            raise ValueError("it looks like a photograph, not like a label map")
    values = labels[labels > 0]
    level = top
    if (values != top).any():
        level, share = _commonest(values)
        if share < 0.5:  # Soft edges and JPEG's noise can outnumber the objects' pixels.
            level = _commonest(values[values > top // 2])[0]
            level = level if level in _WHITE else top
    others = int((values != level).sum())
    soft = others > _STRAY_PIXELS and level >= 128 and _are_blemishes(labels, level, values.size)
    if others > min(_STRAY_PIXELS, values.size // 4) and not soft:
        return None
    inside = (labels > level // 2).view(np.uint8)
    count, _, sizes, _ = cv2.connectedComponentsWithStats(inside)
    areas, border, gaps = sizes[1:, cv2.CC_STAT_AREA], float(_border(inside).mean()), 0
    if border > 0.5 and areas.max() >= 0.9 * areas.sum():
        gaps = cv2.connectedComponents(1 - inside)[0] - 1
    return Mask(level, soft or level in _WHITE, others > 0, count - 1, border, gaps)


def _are_blemishes(labels: np.ndarray, level: int, filled: int) -> bool:
    """Whether the pixels of other values are soft edges or specks, rather than objects."""
    pixels: Any = labels.astype(np.float32 if level < 2**24 else np.float64)
    others = (labels > 0) & (labels != level)
    higher, lower = (f(pixels, _NEIGHBOURS)[others] for f in (cv2.dilate, cv2.erode))
    values = pixels[others]
    # On a soft edge nearly every pixel has a brighter neighbour. Inside an object none has.
    rising = (higher > values).mean()
    if level not in _WHITE:
        return bool(rising >= 0.9 and len(np.unique(values)) >= 16)
    share = len(values) / filled
    specks = share < 0.05 and not (higher == lower).any()
    off_white = share < 0.1 and values.min() > 0.9 * level
    return bool(specks or off_white or (rising >= 0.5 and share < 0.9) or rising >= 0.9)


def are_binary(masks: Sequence[Mask], other_maps: int) -> bool:
    """Whether a set's maps are masks as a rule, and not maps that often hold a single object."""
    split = sum(mask.regions > 1 for mask in masks)
    return bool(masks) and (not other_maps or split > (len(masks) + other_maps) / 2)


def are_inverted(masks: Sequence[Mask]) -> list[bool]:
    """Which masks show black objects on a ground of one piece that runs round the image."""
    framed = [mask.gaps > 0 and mask.border >= 0.75 for mask in masks]
    if sum(framed) > sum(mask.gaps > 0 or mask.border < 1 for mask in masks) / 2:
        return [mask.border > 0.25 for mask in masks]
    return [mask.gaps > 1 and mask.border >= 0.95 for mask in masks]


def separate_regions(labels: np.ndarray) -> np.ndarray:
    """A value for each connected region of a mask. A map of many values stays as it is."""
    values: Any = [True] if labels.dtype == bool else np.unique(labels[labels > 0])
    if len(values) > 2:
        return labels
    separate, count = np.where(labels < 0, -1, 0).astype(np.int32), 0
    for value in values:
        found, regions = cv2.connectedComponents((labels == value).view(np.uint8))
        separate += np.where(regions > 0, regions + count, 0)
        count += found - 1
    return separate
