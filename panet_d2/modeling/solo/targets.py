"""Which cells answer for which objects, and with what masks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...masks.rectangles import RectangleMasks

__all__ = ["Claims", "claim_cells", "mask_targets"]


class Claims(NamedTuple):
    """Pairs of an object and a cell, in the objects' order."""

    objects: Tensor
    cells: Tensor  # row × S + column
    won: Tensor  # False where a later object claims the same cell


def claim_cells(
    boxes: Tensor,
    centroids: Tensor,
    *,
    canvas: Sequence[int],
    grid: int,
    size_range: Sequence[float],
    centre_region: float = 0.2,
) -> Claims:
    """One image on one level. ``boxes`` is (G, 4), ``centroids`` (G, 2) and ``canvas`` H, W."""
    sides = (boxes[:, 2:] - boxes[:, :2]).double()
    size = sides.prod(1).sqrt()

    def cell_of(points: Tensor) -> Tensor:
        # Multiplied first: dividing by 1 / S would misplace exact borders.
        return (points * grid / points.new_tensor([canvas[1], canvas[0]])).floor().long()[..., None]

    reach = sides * centre_region / 2
    # The code caps the region at 3×3 cells, which the paper leaves out.
    lines = cell_of(centroids) + torch.arange(-1, 2, device=boxes.device)
    inside = lines >= cell_of(centroids - reach).clamp(min=0)
    inside &= lines <= cell_of(centroids + reach).clamp(max=grid - 1)
    inside &= ((size >= size_range[0]) & (size <= size_range[1]))[:, None, None]
    objects, row, column = (inside[:, 1, :, None] & inside[:, 0, None, :]).nonzero().unbind(1)
    cells = lines[objects, 1, row] * grid + lines[objects, 0, column]
    latest = cells.new_zeros(grid * grid).scatter_reduce_(0, cells, objects, "amax")
    return Claims(objects, cells, latest[cells] == objects)


def mask_targets(
    masks: RectangleMasks, objects: Tensor, canvas: Sequence[int], stride: int
) -> Tensor:
    """(R, H / stride, W / stride): these objects' masks, resized bilinearly and cut at 0.5.

    At an even stride such a resize reads just the 2×2 pixels in the middle of each cell.
    """
    distinct, copies = objects.unique(return_inverse=True)
    middles = (
        (torch.arange(stride // 2, side, stride)[:, None] - torch.tensor([1, 0])).flatten()
        for side in canvas
    )
    pixels = masks[distinct].sample(*middles).view(torch.uint8)
    rows = pixels[:, ::2] + pixels[:, 1::2]
    return (rows[:, :, ::2] + rows[:, :, 1::2] >= 2)[copies]
