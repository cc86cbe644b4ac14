"""Boundary IoU (Cheng et al., CVPR 2021), at a cost that follows the objects' sizes."""

import functools
import math
from typing import NamedTuple

import cv2
import numpy as np

from ..masks.rle import Rle, decode_counts

__all__ = ["boundary_ious"]

_BAND = 0.02  # of the image's diagonal


class _Band(NamedTuple):
    """The pixels of a mask that are near its edge, within the mask's box."""

    pixels: np.ndarray  # (width, height), the order in which RLE runs
    left: int
    top: int
    area: int

    def within(self, other: "_Band") -> np.ndarray:
        """The part of ``pixels`` that lies in the other's box."""
        x, y = other.left - self.left, other.top - self.top
        width, height = other.pixels.shape
        return self.pixels[max(x, 0) : max(x + width, 0), max(y, 0) : max(y + height, 0)]

    def iou(self, other: "_Band") -> float:
        shared = np.count_nonzero(self.within(other) & other.within(self))
        return shared / (self.area + other.area - shared)


def _band(runs: np.ndarray, height: int, kernel: np.ndarray) -> _Band:
    """For a mask that is not empty. Only the columns that it touches are painted."""
    left, runs[0] = divmod(int(runs[0]), height)
    if len(runs) % 2:
        runs[-1] %= height
    values = np.zeros(len(runs), np.uint8)
    values[1::2] = 1
    columns = values.repeat(runs).reshape(-1, height)
    top, _, rows, _ = cv2.boundingRect(columns)
    pixels = columns[:, top : top + rows]
    if min(pixels.shape) >= len(kernel):
        pixels = np.bitwise_xor(pixels, cv2.erode(pixels, kernel, borderValue=[0]))
    return _Band(pixels, left, top, int(np.count_nonzero(pixels)))


def boundary_ious(
    ious: np.ndarray, found: list[Rle], truths: list[Rle], crowd: list[int], thresholds: np.ndarray
) -> np.ndarray:
    """The lower of the mask IoU and the boundary IoU, wherever that can decide a match.

    faster-coco-eval's own "boundary" erodes a full-size bitmap of every mask.

    Args:
        ious: (D, G) mask IoUs, for detections by falling score.
    """
    close = ious >= thresholds[0]
    pairs = np.argwhere(close & np.logical_not(crowd)).tolist()
    if not pairs:
        return ious
    size = truths[0]["size"]
    side = 2 * max(round(_BAND * math.hypot(*size)), 1) + 1
    kernel, masks = np.ones((side, side), np.uint8), [*truths, *found]
    needed = sorted({place for row, column in pairs for place in (column, len(truths) + row)})
    counts, _, order = decode_counts([masks[place] for place in needed])
    runs = dict(zip(needed, np.split(counts, np.flatnonzero(order == 0)[1:]), strict=True))
    band = functools.cache(lambda place: _band(runs[place], size[0], kernel))
    levels, choices = np.searchsorted(thresholds, ious, "right"), close.sum(1)
    taken = [0] * len(truths)  # At how many thresholds a better detection is sure to have each.
    for row, column in pairs:
        if levels[row, column] > taken[column]:
            ious[row, column] = min(ious[row, column], band(column).iou(band(len(truths) + row)))
            if choices[row] == 1:
                level = int(thresholds.searchsorted(ious[row, column], "right"))
                taken[column] = max(taken[column], level)
    return ious
