"""Anchor matching whose time and memory follow the overlaps, not anchors × objects."""

import torch
from detectron2.structures import Boxes
from torch import Tensor

__all__ = ["best_overlaps"]

_PAIRS_AT_ONCE = 1 << 18
_SMALLEST_BLOCK = 2048


def best_overlaps(objects: Boxes, anchors: Boxes) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor's best IoU and that object's index, and the anchors that are some object's best.

    Consecutive anchors lie in a band of the image, so each block of them meets few objects.
    """
    best = anchors.tensor.new_zeros(len(anchors))
    owner = torch.zeros(len(anchors), dtype=torch.long)
    top, candidates = best.new_zeros(len(objects)), []
    size = max(_PAIRS_AT_ONCE // len(objects), _SMALLEST_BLOCK)
    for first in range(0, len(anchors), size):
        block = anchors[first : first + size]
        _, y0, _, y1 = block.tensor.unbind(1)
        reach_the_block = (objects.tensor[:, 1] < y1.max()) & (objects.tensor[:, 3] > y0.min())
        near = reach_the_block.nonzero()[:, 0]
        if len(near):
            overlaps = _iou(objects[near], block)
            best[first : first + size], nearest = overlaps.max(0)
            owner[first : first + size] = near[nearest] * (best[first : first + size] > 0)
            peak = overlaps.amax(1)
            rising = (peak >= top[near]).logical_and_(peak > 0).nonzero()[:, 0]
            top[near[rising]] = peak[rising]
            row, column = (overlaps[rising] == peak[rising, None]).nonzero().unbind(1)
            candidates.append((near[rising[row]], column + first, peak[rising[row]]))
    chosen = [anchor[overlap == top[index]] for index, anchor, overlap in candidates]
    return best, owner, torch.cat([owner[:0], *chosen])


def _iou(objects: Boxes, anchors: Boxes) -> Tensor:
    """``pairwise_iou`` to the bit, on contiguous rows, which vectorise."""
    (a0, b0, a1, b1), (x0, y0, x1, y1) = objects.tensor.T[:, :, None], anchors.tensor.T.contiguous()
    shared = torch.minimum(a1, x1).sub_(torch.maximum(a0, x0)).clamp_(min=0)
    shared *= torch.minimum(b1, y1).sub_(torch.maximum(b0, y0)).clamp_(min=0)
    return shared.div_((objects.area()[:, None] + anchors.area()).sub_(shared))
