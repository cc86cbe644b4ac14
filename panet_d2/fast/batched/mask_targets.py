"""The mask head's targets for a whole batch, drawn on the device."""

from typing import Any

import torch
from torch import Tensor

from ...masks.polygons import draw_in_boxes
from ...masks.rectangles import RectangleMasks

__all__ = ["draw_targets", "mask_targets"]


def draw_targets(
    boxes: Tensor, spans: Tensor, edges: Tensor, rectangles: Tensor, limits: Tensor, side: int
) -> Tensor:
    """(R, side, side) booleans for (R, 4) boxes. ``Masks`` describes the other arguments."""
    most_edges, most_parts, most_rectangles, height, width = limits.tolist()
    targets = boxes.new_zeros(len(boxes), side, side, dtype=torch.bool)
    if most_edges:
        targets |= draw_in_boxes(edges, spans[:, :2], boxes, side, most_edges, most_parts)
    if most_rectangles:
        masks = RectangleMasks.from_table(
            rectangles, spans[:, 2:], most_rectangles, (height, width)
        )
        targets |= masks.crop_and_resize(boxes, side)
    return targets


# As one operator, so that the compiler does not unroll loops whose length varies with the batch.
mask_targets = torch.library.custom_op("panet_d2::mask_targets", draw_targets, mutates_args=())


@mask_targets.register_fake
def _empty_targets(boxes: Tensor, *arguments: Any) -> Tensor:
    return boxes.new_empty(boxes.shape[0], arguments[-1], arguments[-1], dtype=torch.bool)
