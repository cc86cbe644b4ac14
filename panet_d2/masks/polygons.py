"""Polygon ground truth whose mask targets are drawn in one call, not one for each region."""

import copy
import itertools
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.structures import PolygonMasks
from torch import Tensor

__all__ = ["BatchedPolygonMasks", "draw_in_boxes", "polygon_edges"]

_EDGES_AT_ONCE = 128
_FINE = 5  # pycocotools traces an outline on a grid this many times finer than the mask's.


class BatchedPolygonMasks(PolygonMasks):
    """The stock targets, to the bit. On a GPU the stock loop takes longer than the mask head."""

    polygons: list[list[np.ndarray]]

    def __getitem__(self, item: Any) -> "BatchedPolygonMasks":
        places = torch.arange(len(self))[item.cpu() if isinstance(item, Tensor) else item]
        chosen = copy.copy(self)  # The constructor would check every polygon again.
        chosen.polygons = [self.polygons[place] for place in places.reshape(-1).tolist()]
        return chosen

    def crop_and_resize(self, boxes: Tensor, mask_size: int) -> Tensor:
        if not len(self):
            return super().crop_and_resize(boxes, mask_size)
        parts = list(itertools.chain.from_iterable(self.polygons))
        corners = boxes.cpu().numpy()
        scales = mask_size / np.maximum(corners[:, 2:] - corners[:, :2], 0.1)
        region = np.repeat(np.arange(len(self)), [sum(map(len, p)) // 2 for p in self.polygons])
        points = (np.concatenate(parts).reshape(-1, 2) - corners[region, :2]) * scales[region]
        flat, ends = points.ravel().tolist(), itertools.accumulate(map(len, parts), initial=0)
        moved = [flat[start:stop] for start, stop in itertools.pairwise(ends)]
        drawn = iter(mask_util.frPyObjects(moved, mask_size, mask_size))
        rles = [
            mask_util.merge([next(drawn) for _ in parts]) if len(parts) > 1 else next(drawn)
            for parts in self.polygons
        ]
        return torch.from_numpy(mask_util.decode(rles)).to(boxes.device).permute(2, 0, 1).bool()


def polygon_edges(parts: list[np.ndarray]) -> np.ndarray:
    """One object's edges, (E, 5): x and y of both ends, and the number of the part."""
    edges = [np.zeros((0, 5))]
    for number, part in enumerate(parts):
        points = part.reshape(-1, 2)
        edges.append(np.hstack([points, np.roll(points, -1, 0), np.full((len(points), 1), number)]))
    return np.concatenate(edges)


def draw_in_boxes(
    edges: Tensor, spans: Tensor, boxes: Tensor, side: int, longest: int, parts: int
) -> Tensor:
    """``PolygonMasks.crop_and_resize``, to the bit, on any device and without waiting for it.

    Where an outline crosses the middle of a column, the pixels from there down change sides.

    Args:
        edges: the :func:`polygon_edges` of all objects.
        spans: (R, 2): the first edge of each box's object, and how many it has.
        longest, parts: the most edges and parts that any object has.
    """
    extent = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0.1)
    scale, corner = (torch.full_like(extent, side) / extent).tile(2), boxes[:, :2].tile(2)
    columns = torch.arange(side, device=boxes.device)
    crossings = boxes.new_zeros(len(boxes), parts * (side + 1), side, dtype=torch.uint8)
    for first in range(0, longest, _EDGES_AT_ONCE):
        place = torch.arange(first, min(first + _EDGES_AT_ONCE, longest), device=boxes.device)
        real = place < spans[:, 1:]
        of_object = edges[(spans[:, :1] + place) * real]
        ends = (_FINE * ((of_object[..., :4] - corner[:, None]) * scale[:, None]) + 0.5).trunc()
        crosses, y = _crossings(ends[:, :, None], _FINE * columns + _FINE // 2)
        row = ((y + 0.5) / _FINE - 0.5).nan_to_num().clamp(0, side).ceil()
        row = (row + of_object[..., 4:] * (side + 1)).long()
        crossings.scatter_add_(1, row, (crosses & real[:, :, None]).to(torch.uint8))
    inside = crossings.unflatten(1, (parts, side + 1)).cumsum(2, dtype=torch.uint8) & 1
    return inside[:, :, :side].bool().any(1)


def _crossings(ends: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each edge steps between x = ``left`` and the next x, and the lower y of that step.

    As in pycocotools, an edge is walked along its longer axis, and the other coordinate is rounded.
    """
    dx, dy = (ends[..., 2:] - ends[..., :2]).unbind(-1)
    flat = dx.abs() >= dy.abs()
    backwards = torch.where(flat, dx, dy) < 0
    x, y = torch.where(backwards[..., None], ends[..., 2:], ends[..., :2]).unbind(-1)
    slope = torch.where(flat, dy / dx, dx / dy)
    if_flat = (y + slope * (left - x + (slope < 0)) + 0.5).trunc()
    nearest = ((left + 0.5 - x) / slope).round()
    already_over = (x + slope * nearest + 0.5 >= left + 1) == (slope > 0)
    if_steep = y + nearest - already_over.to(y.dtype)
    crosses = (ends[..., 0] <= left) != (ends[..., 2] <= left)
    return crosses, torch.where(flat, if_flat, if_steep)
