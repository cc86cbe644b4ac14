"""From a mask head's small probability grids straight to RLE."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .rle import Rle, from_edges

__all__ = ["paste_as_edges", "paste_as_rle", "rles_from_edges"]

_MASKS_AT_ONCE = 25
_KNOTS_AT_ONCE = 1 << 25
_EDGES_A_COLUMN = 4  # The room for a mask, on average over its whole image.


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
        rles += [from_edges(of_mask, height, width) for of_mask in np.split(edges, cuts)]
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


def paste_as_edges(grids: Tensor, boxes: Tensor, sizes: np.ndarray) -> Tensor:
    """:func:`paste_as_rle` for a GPU: no shape depends on a value, so it never waits.

    Args:
        sizes: (R, 2), the height and width of each mask's image.

    Returns:
        (R, E): each mask's edges, and then -1. A row without a -1 had no room for them all.
    """
    width = int(sizes[:, 1].max())
    limits = torch.from_numpy(sizes[:, ::-1].astype(float)).to(grids.device, non_blocking=True)
    step = max(_KNOTS_AT_ONCE // (width * grids.shape[1]), 1)
    parts = zip(grids.split(step), boxes.double().split(step), limits.split(step), strict=True)
    return torch.cat([_padded_crossings(*part, width) for part in parts])


def _padded_crossings(grids: Tensor, boxes: Tensor, limits: Tensor, width: int) -> Tensor:
    """The steps of :func:`_crossings`, for every column of the image."""
    side, device = grids.shape[1], grids.device
    corner, sizes = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    low = (corner.floor() - 1).clamp(min=0).minimum(limits)
    high = (boxes[:, 2:].ceil() + 1).clamp(min=0).minimum(limits)
    x = torch.arange(width, device=device)
    reached = (x >= low[:, :1]) & (x < high[:, :1]) & (sizes > 0).all(1, keepdim=True)

    knots = F.pad(grids.transpose(1, 2), (1, 1, 1, 2)) - 0.5
    position = (x + 0.5 - corner[:, :1]) * side / sizes[:, :1] + 0.5
    position = position.nan_to_num().clamp(0, side + 1)
    mask, cell = torch.arange(len(grids), device=device)[:, None], position.long()
    excess = knots[mask, cell] + knots.diff(dim=1)[mask, cell] * position.frac().float()[..., None]
    inside = excess >= 0
    crosses = (inside[..., 1:] != inside[..., :-1]) & reached[..., None]

    # The n-th crossing is where their running count first reaches n.
    running = crosses.flatten(1).cumsum(1, dtype=torch.int32)
    wanted = torch.arange(1, _EDGES_A_COLUMN * width + 1, device=device, dtype=torch.int32)
    place = torch.searchsorted(running, wanted.repeat(len(grids), 1))
    place = place.clamp(max=running.shape[1] - 1)
    column, knot = place // (side + 1), place % (side + 1)
    before, after = excess[mask, column, knot], excess[mask, column, knot + 1]
    crossing = (
        corner[:, 1:] + (knot.double() + before / (before - after) - 0.5) * sizes[:, 1:] / side
    )
    y = torch.where(after >= 0, (crossing - 0.5).ceil(), (crossing - 0.5).floor() + 1)
    edges = column * limits[:, 1:] + y.clamp(low[:, 1:], high[:, 1:])
    return torch.where(wanted <= running[:, -1:], edges, -1).int()


def rles_from_edges(
    edges: np.ndarray, grids: np.ndarray, boxes: np.ndarray, height: int, width: int
) -> list[Rle]:
    """From :func:`paste_as_edges`. A mask that had no room there is pasted here."""
    return [
        from_edges(of_mask[of_mask >= 0], height, width)
        if of_mask[-1] < 0
        else paste_as_rle(grid[None], box[None], height, width)[0]
        for of_mask, grid, box in zip(edges, grids, boxes, strict=True)
    ]
