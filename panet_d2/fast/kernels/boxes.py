"""Exact NMS, and the matching of boxes to objects, for a whole batch at once."""

import math
from typing import Any

import torch
import torchvision
from torch import Tensor

from .checked import CHECKS, example, launch, usable

__all__ = ["best_overlaps", "nms"]

_PAIRS_AT_ONCE = 1 << 24
# A fused multiply and add would round an IoU differently from the plain path.
_EXACT = {"enable_fp_fusion": False}


def nms(boxes: Tensor, labels: Tensor, threshold: float, limit: int, use_kernel: bool) -> Tensor:
    """Greedy NMS within each label, for B lists side by side.

    Args:
        boxes: (B, K, 4), best first.
        labels: (B, K). Below 0 marks padding.

    Returns:
        (B, limit): the places of the first boxes that stay, and then -1.
    """
    by_kernel = use_kernel and usable("NMS", boxes.device)
    return _nms(boxes.detach().float(), labels.int(), threshold, limit, by_kernel)


@torch.library.custom_op("panet_d2::nms", mutates_args=())
def _nms(boxes: Tensor, labels: Tensor, threshold: float, limit: int, by_kernel: bool) -> Tensor:
    groups, count = labels.shape
    kept = labels.new_full((groups, limit), -1, dtype=torch.long)
    if by_kernel and count:
        places = torch.arange(1, count + 1, device=labels.device, dtype=torch.int32)
        tensors = boxes.contiguous(), labels.contiguous(), (places * (labels >= 0)).amax(1), kept
        launch("nms", (groups,), *tensors, count, limit, threshold, BLOCK=64, num_warps=8, **_EXACT)
        return kept
    for row, corners, label in zip(kept, boxes, labels, strict=True):
        places = (label >= 0).nonzero()[:, 0]
        chosen = torchvision.ops.batched_nms(
            corners[places], -places.float(), label[places], threshold
        )[:limit]
        row[: len(chosen)] = places[chosen]
    return kept


@_nms.register_fake
def _empty_places(boxes: Tensor, labels: Tensor, threshold: float, limit: int, _: bool) -> Tensor:
    return labels.new_empty(labels.shape[0], limit, dtype=torch.long)


def best_overlaps(
    objects: Tensor, boxes: Tensor, use_kernel: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Match (N or 1, A, 4) boxes to (N, G, 4) objects, of which the padding has no area.

    Returns:
        Each (N, A): a box's best IoU, that object's index, and whether it is some object's best.
    """
    by_kernel = use_kernel and usable("box matching", boxes.device)
    return _best_overlaps(objects.float(), boxes.detach().float(), by_kernel)


@torch.library.custom_op("panet_d2::best_overlaps", mutates_args=())
def _best_overlaps(
    objects: Tensor, boxes: Tensor, by_kernel: bool
) -> tuple[Tensor, Tensor, Tensor]:
    best, owner, favourite = _empty_matches(objects, boxes)
    (images, count), object_count = best.shape, objects.shape[1]
    if by_kernel:
        peaks, flags = objects.new_zeros(images, object_count), favourite.view(torch.uint8)
        tensors = objects.contiguous(), boxes.contiguous(), peaks, best, owner, flags
        sizes = object_count, count, count * (len(boxes) > 1)
        for _ in range(2):
            grid = math.ceil(count / 512), images
            launch("best_overlaps", grid, *tensors, *sizes, BLOCK=512, **_EXACT)
        return best, owner, favourite
    best, owner, favourite = best.zero_(), owner.zero_(), favourite.zero_()
    step = max(_PAIRS_AT_ONCE // (images * count), 1)
    x0, y0, x1, y1 = boxes[:, None].unbind(3)
    for first in range(0, object_count, step):
        a0, b0, a1, b1 = objects[:, first : first + step, None].unbind(3)
        shared = (torch.minimum(a1, x1) - torch.maximum(a0, x0)).clamp_(min=0)
        shared *= (torch.minimum(b1, y1) - torch.maximum(b0, y0)).clamp_(min=0)
        union = (a1 - a0) * (b1 - b0) + (x1 - x0) * (y1 - y0) - shared
        iou = torch.where(shared > 0, shared / union, 0)
        top, nearest = iou.max(1)
        owner, best = torch.where(top > best, nearest + first, owner), torch.maximum(top, best)
        favourite |= ((iou == iou.amax(2, keepdim=True)) & (iou > 0)).any(1)
    return best, owner, favourite


@_best_overlaps.register_fake
def _empty_matches(objects: Tensor, boxes: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    best = boxes.new_empty(objects.shape[0], boxes.shape[1])
    return best, torch.empty_like(best, dtype=torch.long), torch.empty_like(best, dtype=torch.bool)


def _example_boxes(groups: int, count: int, device: torch.device) -> Tensor:
    """On whole pixels, which makes ties, and some without area."""
    boxes = (example(groups, count, 4, device=device, seed=count) * 24).floor()
    return torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], dim=2)


def _check_nms(device: torch.device) -> None:
    boxes = _example_boxes(3, 300, device)
    labels = (example(3, 300, device=device) * 3).int() - 1
    labels[1, 90:], labels[2] = -1, -1
    if not torch.equal(*(_nms(boxes, labels, 0.5, 120, by_kernel) for by_kernel in (True, False))):
        raise ArithmeticError("its results differ")


def _check_matching(device: torch.device) -> None:
    objects = _example_boxes(2, 5, device)
    objects[1, 3:] = 0
    for boxes in (_example_boxes(1, 600, device), _example_boxes(2, 70, device)):
        results = (_best_overlaps(objects, boxes, by_kernel) for by_kernel in (True, False))
        if not all(map(torch.equal, *results)):
            raise ArithmeticError("its results differ")


CHECKS["NMS"], CHECKS["box matching"] = _check_nms, _check_matching
