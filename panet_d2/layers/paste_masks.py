"""From a mask head's small probability grids straight to RLE."""

import numpy as np

from .rle import Rle, from_edges

__all__ = ["paste_as_rle"]


def paste_as_rle(
    grid: np.ndarray, box: np.ndarray, height: int, width: int, threshold: float = 0.5
) -> Rle:
    """What detectron2's ``paste_masks_in_image`` gives for one (M, M) grid, as RLE.

    Down each image column the pasted probability is piecewise linear, so the points where it
    crosses the threshold are solved for. The work grows with the box's width, not its area.
    """
    x0, y0, x1, y1 = (float(v) for v in box)
    side = len(grid)
    columns = np.arange(max(int(x0) - 1, 0), min(int(np.ceil(x1)) + 1, width))
    if x1 <= x0 or y1 <= y0:
        columns = columns[:0]
    knots = np.zeros((side + 3, side + 2), np.float32)
    knots[1 : side + 1, 1:-1] = grid.T
    position = ((columns + 0.5 - x0) * (side / max(x1 - x0, 1e-9)) + 0.5).clip(0, side + 1)
    cell = position.astype(int)
    share = (position - cell).astype(np.float32)[:, None]
    excess = knots[cell] * (1 - share) + knots[cell + 1] * share - threshold
    inside = excess >= 0
    column, knot = np.nonzero(inside[:, 1:] != inside[:, :-1])
    before, after = excess[column, knot], excess[column, knot + 1]
    crossing = y0 + (knot + before / (before - after) - 0.5) * ((y1 - y0) / side) - 0.5
    row = np.where(after >= 0, np.ceil(crossing), np.floor(crossing) + 1)
    row = row.clip(max(int(y0) - 1, 0), min(int(np.ceil(y1)) + 1, height)).astype(np.int64)
    return from_edges(columns[column] * height + row, height, width)
