"""What the RPN and the ROI heads share: labelling boxes, sampling them, and the box loss."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling.matcher import Matcher
from fvcore.nn import smooth_l1_loss
from torch import Tensor

from ...layers.boxes import iou_and_giou, or_unit_box, sides
from ..kernels.boxes import best_overlaps

__all__ = ["BOX_LOSSES", "Sample", "best", "box_loss", "match", "sample", "take", "weighted"]

BOX_LOSSES = ("smooth_l1", "giou")


def take(values: Tensor, places: Tensor) -> Tensor:
    """Each image's own rows: from (N, M, ...) and (N, R) to (N, R, ...). -1 takes the first."""
    places, rest = places.clamp(min=0), values.shape[2:]
    return values.gather(1, places[(..., *[None] * len(rest))].expand(-1, -1, *rest))


def best(scores: Tensor, count: int) -> Tensor:
    """(N, count): the places of the highest of (N, M) scores that are above -∞, and then -1."""
    # With the padding there are always enough, so no M is a case of its own for the compiler.
    top, places = F.pad(scores, (0, count), value=-math.inf).topk(count, dim=1)
    return torch.where(top == -math.inf, -1, places)


def match(
    matcher: Matcher, objects: Tensor, boxes: Tensor, use_kernels: bool
) -> tuple[Tensor, ...]:
    """What ``matcher`` gives: each box's object, and its label of 1, 0 or -1."""
    overlap, owner, favourite = best_overlaps(objects, boxes, use_kernels)
    label = torch.full_like(owner, matcher.labels[0], dtype=torch.int8)
    for threshold, kind in zip(matcher.thresholds[1:-1], matcher.labels[1:], strict=True):
        label = label.masked_fill(overlap >= threshold, kind)
    return owner, label.masked_fill(favourite, 1) if matcher.allow_low_quality_matches else label


class Sample(NamedTuple):
    """Each is (N, R). The positives come first, then the negatives, and then places of -1."""

    places: Tensor
    positive: Tensor
    valid: Tensor


def sample(label: Tensor, count: int, fraction: float, rivals: Tensor | None = None) -> Sample:
    """detectron2's ``subsample_labels`` for (N, M) labels.

    Args:
        rivals: (N, M). A positive is drawn with a weight of one over this.
    """
    # The highest of log(u) / weight are a weighted draw without replacement.
    keys = torch.rand(label.shape, device=label.device).clamp(min=1e-20).log()
    wanted, weighed = int(count * fraction), keys if rivals is None else keys * rivals
    positives = best(weighed.masked_fill(label != 1, -math.inf), wanted)
    negatives = best(keys.masked_fill(label != 0, -math.inf), count)
    found, slot = (positives >= 0).sum(1, keepdim=True), torch.arange(count, device=label.device)
    positive = slot < found
    places = torch.where(positive, slot, slot - found + wanted)
    places = take(torch.cat([positives, negatives], dim=1), places)
    return Sample(places, positive, places >= 0)


def box_loss(head: Any, deltas: Tensor, regions: Tensor, wanted: Tensor, active: Tensor) -> Tensor:
    """The sum over the ``active`` of (R, 4) regions, by the settings of an RPN or box predictor."""
    regions, wanted = or_unit_box(regions, active), or_unit_box(wanted, active)
    transform = head.box2box_transform
    if head.box_reg_loss_type == "giou":
        losses = 1 - iou_and_giou(transform.apply_deltas(deltas, regions), wanted)[1]
    else:  # The transform's own ``get_deltas`` waits for the device, to check the boxes.
        shift = (wanted[:, :2] + wanted[:, 2:] - regions[:, :2] - regions[:, 2:]) / 2
        steps = torch.cat([shift / sides(regions), (sides(wanted) / sides(regions)).log()], dim=1)
        columns = [steps[:, axis] * weight for axis, weight in enumerate(transform.weights)]
        losses = smooth_l1_loss(deltas, torch.stack(columns, 1), head.smooth_l1_beta).sum(1)
    return (losses * active).sum()


def weighted(head: Any, losses: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: loss * head.loss_weight.get(name, 1.0) for name, loss in losses.items()}
