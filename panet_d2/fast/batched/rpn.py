"""detectron2's ``RPN`` on a padded batch."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.boxes import clipped, or_unit_box, sides
from ..kernels.boxes import nms
from .sampling import best, box_loss, match, sample, take, weighted

__all__ = ["Regions", "Scored", "propose", "rpn_losses", "score_anchors"]


class Regions(NamedTuple):
    """(N, R, 4) boxes, and (N, R) whether each is real. The others are safe to pool."""

    boxes: Tensor
    valid: Tensor


class Scored(NamedTuple):
    """All levels' A anchors: (A, 4), with each level's (N, Ai) logits, and (N, A, 4) deltas."""

    anchors: Tensor
    logits: list[Tensor]
    deltas: Tensor


def score_anchors(rpn: Any, features: dict[str, Tensor]) -> Scored:
    maps = [features[name] for name in rpn.in_features]
    generator = rpn.anchor_generator
    anchors = []
    # The stock generator lays its grids out on the host, and waits to send each.
    for x, stride, cells in zip(maps, generator.strides, generator.cell_anchors.buffers()):  # noqa: B905
        rows, columns = (torch.arange(side, device=x.device) for side in x.shape[2:])
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy") * 2, dim=2)
        anchors.append(((centres[:, :, None] + generator.offset) * stride + cells).flatten(0, 2))
    logits, deltas = ([x.permute(0, 2, 3, 1).flatten(1) for x in xs] for xs in rpn.rpn_head(maps))
    return Scored(torch.cat(anchors), logits, torch.cat(deltas, dim=1).unflatten(1, (-1, 4)))


@torch.no_grad()
def propose(rpn: Any, scored: Scored, extents: Tensor, use_kernels: bool) -> Regions:
    before, after = rpn.pre_nms_topk[rpn.training], rpn.post_nms_topk[rpn.training]
    chosen, first = [], 0
    for logits in scored.logits:
        places = best(logits, before)
        chosen.append(torch.where(places >= 0, places + first, -1))
        first = first + logits.shape[1]
    places, images, levels = torch.cat(chosen, dim=1), extents.shape[0], len(chosen)
    scores = take(torch.cat(scored.logits, dim=1), places).float()
    deltas, anchors = take(scored.deltas, places), scored.anchors[places.clamp(min=0)]
    boxes = rpn.box2box_transform.apply_deltas(deltas.flatten(0, 1), anchors.flatten(0, 1))
    boxes = boxes.view(images, -1, 4)
    valid = (places >= 0) & boxes.isfinite().all(2) & scores.isfinite()
    boxes = clipped(boxes, extents)
    valid = valid & (sides(boxes) > rpn.min_box_size).all(2)

    # Each level of each image is a list of its own.
    lists = boxes.view(-1, before, 4), valid.view(-1, before).int() - 1
    kept = nms(*lists, rpn.nms_thresh, min(before, after), use_kernels).view(images, levels, -1)
    starts = torch.arange(levels, device=kept.device)[:, None] * before
    kept = torch.where(kept >= 0, kept + starts, -1).flatten(1)
    order = best(take(scores, kept).masked_fill(kept < 0, -math.inf), after)
    return Regions(or_unit_box(take(boxes, take(kept, order)), order >= 0), order >= 0)


def rpn_losses(
    rpn: Any, scored: Scored, objects: Tensor, extents: Tensor, use_kernels: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The losses for (N, G, 4) ``objects``, and the figures that the stock class logs."""
    anchors, images = scored.anchors, objects.shape[0]
    owner, label = match(rpn.anchor_matcher, objects, anchors[None], use_kernels)
    if (margin := rpn.anchor_boundary_thresh) >= 0:
        inside = (anchors[:, :2] >= -margin) & (anchors[:, 2:] < extents[:, None] + margin)
        label = label.masked_fill(~inside.all(2), -1)
    drawn = sample(label, rpn.batch_size_per_image, rpn.positive_fraction)
    logits = take(torch.cat(scored.logits, dim=1), drawn.places).float()
    boxes = (
        take(scored.deltas, drawn.places).float(),
        anchors[drawn.places.clamp(min=0)],
        take(objects, take(owner, drawn.places)),
        drawn.positive,
    )
    each = F.binary_cross_entropy_with_logits(logits, drawn.positive.float(), reduction="none")
    count = rpn.batch_size_per_image * images
    losses = {
        "loss_rpn_cls": (each * drawn.valid).sum() / count,
        "loss_rpn_loc": box_loss(rpn, *(x.flatten(0, 1) for x in boxes)) / count,
    }
    return weighted(rpn, losses), {
        "rpn/num_pos_anchors": drawn.positive.sum() / images,
        "rpn/num_neg_anchors": (drawn.valid & ~drawn.positive).sum() / images,
    }
