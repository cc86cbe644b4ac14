"""From a mask head's small probability grids straight to RLE."""

import numpy as np

from .rle import Rle, from_edges

__all__ = ["paste_as_rle"]

_MASKS_AT_ONCE = 25


def paste_as_rle(
    grids: np.ndarray, boxes: np.ndarray, height: int, width: int, threshold: float = 0.5
) -> list[Rle]:
    """What detectron2's ``paste_masks_in_image`` gives for (R, M, M) grids, as RLE.

    Down each image column the pasted probability is piecewise linear, so the points where it
    crosses the threshold are solved for. The work grows with a box's width, not its area.
    """
    rles = []
    for first in range(0, len(grids), _MASKS_AT_ONCE):
        part = slice(first, first + _MASKS_AT_ONCE)
        edges, owner = _crossings(grids[part], boxes[part].astype(float), height, width, threshold)
        cuts = np.searchsorted(owner, np.arange(1, len(grids[part])))
        rles += [from_edges(own, height, width) for own in np.split(edges, cuts)]
    return rles


def _crossings(
    grids: np.ndarray, boxes: np.ndarray, height: int, width: int, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """The edges of all the masks, and the mask that each is of."""
    count, side, _ = grids.shape
    sizes = boxes[:, 2:] - boxes[:, :2]
    # As in detectron2, a mask reaches at most a pixel beyond its box.
    low = (np.floor(boxes[:, :2]) - 1).clip(0, (width, height)).astype(np.int64)
    high = (np.ceil(boxes[:, 2:]) + 1).clip(0, (width, height)).astype(np.int64)
    spans = (high - low)[:, 0] * (sizes > 0).all(1)
    mask = np.repeat(np.arange(count), spans)
    x = np.arange(len(mask)) - np.repeat(np.cumsum(spans) - spans - low[:, 0], spans)

    knots = np.full((count, side + 3, side + 2), -threshold, np.float32)
    knots[:, 1 : side + 1, 1:-1] += grids.transpose(0, 2, 1)
    position = ((x + 0.5 - boxes[mask, 0]) * side / sizes[mask, 0] + 0.5).clip(0, side + 1)
    cell = position.astype(np.int64)
    excess = np.diff(knots, axis=1)[mask, cell]
    excess *= (position - cell).astype(np.float32)[:, None]
    excess += knots[mask, cell]
    inside = excess >= 0
    column, knot = np.nonzero(inside[:, 1:] != inside[:, :-1])
    before, after, owner = excess[column, knot], excess[column, knot + 1], mask[column]
    crossing = boxes[owner, 1] + (knot + before / (before - after) - 0.5) * sizes[owner, 1] / side
    y = np.where(after >= 0, np.ceil(crossing - 0.5), np.floor(crossing - 0.5) + 1)
    return x[column] * height + y.clip(low[owner, 1], high[owner, 1]).astype(np.int64), owner
