"""Functions on (..., 4) boxes whose shapes never depend on the boxes' values."""

import torch
from torch import Tensor

__all__ = ["clipped", "iou_and_giou", "or_unit_box", "own_deltas", "sides"]


def sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def clipped(boxes: Tensor, extents: Tensor) -> Tensor:
    """(N, R, 4) boxes inside images of (N, 2) widths and heights."""
    return torch.minimum(boxes.clamp(min=0), extents.repeat(1, 2)[:, None])


def or_unit_box(boxes: Tensor, valid: Tensor) -> Tensor:
    """A harmless box of one pixel takes the place of each that is not valid."""
    unit = (torch.arange(4, device=boxes.device) > 1).to(boxes.dtype)
    return torch.where(valid[..., None], boxes, unit)


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Of each box with its counterpart. The GIoU is fvcore's."""
    inner, outer = torch.minimum(first, second), torch.maximum(first, second)
    shared = _area((inner[..., 2:] - outer[..., :2]).clamp(min=0))
    union = _area(sides(first)) + _area(sides(second)) - shared
    hull = _area(outer[..., 2:] - inner[..., :2])
    iou = shared / (union + 1e-7)
    return iou, iou - (hull - union) / (hull + 1e-7)


def own_deltas(deltas: Tensor, classes: Tensor) -> Tensor:
    """(R, 4 or 4K) to the (R, 4) for each region's class. Background gets some class's."""
    deltas = deltas.unflatten(1, (-1, 4))
    column = classes.clamp(0, deltas.shape[1] - 1)
    return deltas.gather(1, column[:, None, None].expand(-1, 1, 4))[:, 0]
