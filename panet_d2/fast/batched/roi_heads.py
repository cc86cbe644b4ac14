"""``StandardROIHeads`` and ``RefiningROIHeads``, with or without PANet, on a padded batch."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor

from ...layers.boxes import clipped, or_unit_box, own_deltas, sides
from ...layers.full_precision import full_precision
from ...layers.pooler import MultiLevelROIPooler, level_rule
from ...modeling.panet import refining
from ..kernels.boxes import nms
from ..kernels.roi_align import pool_levels
from .inputs import Objects
from .mask_targets import mask_targets
from .rpn import Regions
from .sampling import best, box_loss, match, sample, take, weighted

__all__ = ["Detections", "PaddedHeads"]

Scalars = dict[str, Tensor]


class Detections(NamedTuple):
    """The first ``counts`` of each image's R slots are real, and come by falling score."""

    counts: Tensor
    boxes: Tensor
    scores: Tensor
    classes: Tensor
    masks: Tensor | None  # (N, R, M, M) probabilities


class _Labelled(NamedTuple):
    """Each is (N, R, ...). A class is -1 for padding, and the count of classes for background."""

    boxes: Tensor
    classes: Tensor
    owner: Tensor
    positive: Tensor


class PaddedHeads:
    """One pass of the ``heads`` over one batch's ``features``."""

    def __init__(
        self, heads: Any, features: dict[str, Tensor], extents: Tensor, use_kernels: bool
    ) -> None:
        self.heads, self.predictor, self.features = heads, heads.box_predictor, features
        self.extents, self.images, self.use_kernels = extents, extents.shape[0], use_kernels
        self.refines = isinstance(heads, refining.RefiningROIHeads)

    def _pool(self, pooler: Any, names: list[str], boxes: Tensor) -> Any:
        image = torch.arange(self.images, device=boxes.device, dtype=boxes.dtype)[:, None, None]
        rois = torch.cat([image.expand(-1, boxes.shape[1], 1), boxes], dim=2).flatten(0, 1)
        maps = [self.features[name] for name in names]
        how = (pooler.level_poolers, self.use_kernels)
        if isinstance(pooler, MultiLevelROIPooler):
            return pooler.combine(pool_levels(maps, pooler.regions(rois), None, *how), rois)
        levels = assign_boxes_to_levels([Boxes(rois[:, 1:])], *level_rule(pooler))
        return pool_levels(maps, rois, levels, *how)[0]

    def _classify(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """(N, R, 4) boxes to logits and deltas, each (N·R, ...)."""
        x = self.heads.box_head(
            self._pool(self.heads.box_pooler, self.heads.box_in_features, boxes)
        )
        # These two layers cost little, and in half precision many scores would tie.
        with full_precision(x.device):
            return self.predictor(x.float())

    def _mask_logits(self, boxes: Tensor, classes: Tensor) -> Tensor:
        x = self._pool(self.heads.mask_pooler, self.heads.mask_in_features, boxes)
        return self.heads.mask_head.own_logits(x, classes.flatten())[:, 0].float()

    def losses(self, proposals: Regions, objects: Objects) -> tuple[Scalars, Scalars]:
        """The losses, and the figures that the stock classes log."""
        heads, predictor, regions = self.heads, self.predictor, self._sample(proposals, objects)
        boxes, classes = regions.boxes.flatten(0, 1), regions.classes.flatten()
        wanted = take(objects.boxes, regions.owner).flatten(0, 1)
        positive = regions.positive.flatten()
        logits, deltas = self._classify(regions.boxes)
        deltas, count, found = own_deltas(deltas, classes), (classes >= 0).sum(), positive.sum()
        figures = {
            "roi_head/num_fg_samples": found / self.images,
            "roi_head/num_bg_samples": (count - found) / self.images,
        }
        slots = max(int(heads.batch_size_per_image * heads.positive_fraction), 1)
        if self.refines:
            moved = predictor.box2box_transform.apply_deltas(deltas, boxes)
            losses = predictor.unweighted_losses(logits, moved, wanted, classes)
            moved = clipped(moved.detach().view(self.images, -1, 4), self.extents)
            usable = (sides(moved) > 1).all(2, keepdim=True)
            regions = regions._replace(boxes=torch.where(usable, moved, regions.boxes))
            slots = min(slots, heads.masks_per_image)
        else:
            losses = {
                "loss_cls": F.cross_entropy(logits, classes, ignore_index=-1, reduction="sum"),
                "loss_box_reg": box_loss(predictor, deltas, boxes, wanted, positive),
            }
            losses = {name: loss / count.clamp(min=1) for name, loss in losses.items()}
            guess = logits.argmax(1)
            figures |= {
                "fast_rcnn/cls_accuracy": (guess == classes).sum() / count,
                "fast_rcnn/fg_cls_accuracy": (positive & (guess == classes)).sum() / found,
                "fast_rcnn/false_negative": (positive & (guess == heads.num_classes)).sum() / found,
            }
        losses = weighted(predictor, losses)
        if objects.masks is not None:
            first = _Labelled(*(values[:, :slots] for values in regions))
            losses["loss_mask"], of_masks = self._mask_loss(first, objects.masks)
            figures |= of_masks
        return losses, figures

    def _sample(self, proposals: Regions, objects: Objects) -> _Labelled:
        heads, real = self.heads, objects.classes >= 0
        parts = [proposals, self._jittered(objects)] if self.refines else [proposals]
        parts += [Regions(objects.boxes, real)] if heads.proposal_append_gt else []
        boxes = torch.cat([part.boxes for part in parts], dim=1)
        valid = torch.cat([part.valid for part in parts], dim=1)
        matcher = heads.proposal_matcher
        owner, label = match(matcher, objects.boxes, boxes * valid[..., None], self.use_kernels)
        label, rivals = label.masked_fill(~valid, -1), None
        if self.refines:
            kind = objects.classes.clamp(min=0)
            of_object = torch.zeros_like(kind).scatter_add(1, owner, (label == 1).long())
            of_class = kind.new_zeros(self.images, heads.num_classes)
            of_class = of_class.scatter_add(1, kind, real.long())
            rivals = take(of_object * take(of_class, kind).sqrt(), owner)
        drawn = sample(label, heads.batch_size_per_image, heads.positive_fraction, rivals)
        owner = take(owner, drawn.places)
        classes = torch.where(drawn.positive, take(objects.classes, owner), heads.num_classes)
        boxes = or_unit_box(take(boxes, drawn.places), drawn.valid)
        return _Labelled(boxes, classes.masked_fill(~drawn.valid, -1), owner, drawn.positive)

    def _jittered(self, objects: Objects) -> Regions:
        """Each object equally often, and enough in all to fill the positive share."""
        wanted = self.heads.batch_size_per_image * self.heads.positive_fraction
        count = (objects.classes >= 0).sum(1, keepdim=True)
        slot = torch.arange(math.ceil(wanted) + objects.boxes.shape[1], device=count.device)
        owner = slot % count.clamp(min=1)
        boxes = clipped(refining.jittered(take(objects.boxes, owner)), self.extents)
        return Regions(boxes, (count > 0) & (slot - owner < wanted) & (sides(boxes) > 0).all(2))

    def _mask_loss(self, regions: _Labelled, masks: Any) -> tuple[Tensor, Scalars]:
        logits = self._mask_logits(regions.boxes, regions.classes * regions.positive)
        spans, side = take(masks.spans, regions.owner).flatten(0, 1), int(logits.shape[2])
        wanted = mask_targets(regions.boxes.flatten(0, 1), spans, *masks[1:], side)
        counted = regions.positive.reshape(-1, 1, 1)
        each = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none")
        cells, wrong = counted.sum() * side**2, counted & ((logits > 0) != wanted)
        on, missed, errors = (counted & wanted).sum(), (wrong & wanted).sum(), wrong.sum()
        return (each * counted).sum() / cells.clamp(min=1) * self.heads.mask_head.loss_weight, {
            "mask_rcnn/accuracy": 1 - errors / cells,
            "mask_rcnn/false_positive": (errors - missed) / (cells - on),
            "mask_rcnn/false_negative": missed / on,
        }

    def detect(self, proposals: Regions, threshold: Tensor) -> Detections:
        boxes, scores = self._predict(proposals)
        if self.refines and self.heads.second_pass:
            boxes, scores = self._predict(self._hopeful(boxes, scores, threshold))
        kinds, limit = scores.shape[2], self.predictor.test_topk_per_image
        scores, order = scores.flatten(1).sort(dim=1, descending=True, stable=True)
        boxes = take(boxes.expand(-1, -1, kinds, -1).flatten(1, 2), order)
        classes = torch.where(scores > threshold, order % kinds, -1)
        kept = nms(boxes, classes, self.predictor.test_nms_thresh, limit, self.use_kernels)
        valid, masks = kept >= 0, None
        boxes, scores = or_unit_box(take(boxes, kept), valid), take(scores, kept) * valid
        classes = take(classes, kept) * valid
        if self.heads.mask_on:
            grids = self._mask_logits(boxes, classes).sigmoid()
            masks = grids.unflatten(0, (self.images, limit))
            if self.refines:
                scores = scores * refining.mask_quality(grids).view_as(scores)
                scores, order = scores.sort(dim=1, descending=True, stable=True)
                boxes, classes, masks = (take(values, order) for values in (boxes, classes, masks))
                valid = take(valid, order) & (scores > threshold)
        return Detections(valid.sum(1), boxes, scores, classes, masks)

    def _predict(self, regions: Regions) -> tuple[Tensor, Tensor]:
        """Moved boxes, (N, R, 1 or K, 4), and (N, R, K) scores, which are -∞ for padding."""
        logits, deltas = self._classify(regions.boxes)
        moved = self.predictor.box2box_transform.apply_deltas(deltas, regions.boxes.flatten(0, 1))
        scores, slots = logits.softmax(1)[:, :-1], regions.valid.shape
        valid = regions.valid.flatten() & moved.isfinite().all(1) & scores.isfinite().all(1)
        boxes = clipped(moved.view(self.images, -1, 4), self.extents).view(*slots, -1, 4)
        return boxes, scores.masked_fill(~valid[:, None], -math.inf).view(*slots, -1)

    def _hopeful(self, boxes: Tensor, scores: Tensor, threshold: Tensor) -> Regions:
        """``refining.second_pass_boxes``."""
        top, classes = scores.max(2)
        class_boxes = own_deltas(boxes.flatten(0, 1).flatten(1), classes.flatten())
        class_boxes = class_boxes.view(self.images, -1, 4)
        slots = int(top.shape[1])
        order = best(
            top.masked_fill(~refining.worth_a_second_look(top, threshold), -math.inf), slots
        )
        class_boxes = take(class_boxes, order)
        kept = nms(class_boxes, order.clamp(max=0), refining.SAME_BOX, slots, self.use_kernels)
        return Regions(or_unit_box(take(class_boxes, kept), kept >= 0), kept >= 0)
