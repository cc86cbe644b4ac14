"""ROI heads that learn in few steps and rank by quality. None of this is specific to PANet."""

import math
from typing import Any

import torch
import torchvision
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, cat
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from ...layers.boxes import iou_and_giou, own_deltas, sides

__all__ = [
    "SAME_BOX",
    "QualityOutputLayers",
    "RefiningROIHeads",
    "by_mask_quality",
    "jittered",
    "mask_quality",
    "second_pass_boxes",
    "worth_a_second_look",
]

_JITTER = 0.18  # The most that a jittered box's sides spread, as a share of its size.
_HOPELESS = 0.05  # A second look seldom makes an object of a region that scores less.
SAME_BOX = 0.8  # The IoU from which two regions get one second look between them.


def jittered(boxes: Tensor) -> Tensor:
    """(..., 4) boxes with each side moved at random, some a little and some a lot."""
    spread = _JITTER * torch.rand_like(boxes[..., :1]).sqrt()
    return boxes + sides(boxes).tile(2) * spread * torch.randn_like(boxes)


def mask_quality(masks: Tensor) -> Tensor:
    """The IoU that each of (R, H, W) masks would have if its probabilities were true."""
    cells = masks.flatten(1)
    inside = (cells >= 0.5).to(cells.dtype)
    shared = (cells * inside).sum(1)
    return shared / (inside.sum(1) + cells.sum(1) - shared).clamp(min=1e-6)


def by_mask_quality(
    scores: Tensor, masks: Tensor, threshold: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Multiply each score by its :func:`mask_quality`.

    Args:
        masks: (R, H, W) probabilities.

    Returns:
        The detections that stay above ``threshold``, best first, and their new scores.
    """
    scores, order = (scores * mask_quality(masks)).sort(descending=True)
    kept = (scores > threshold).nonzero()[:, 0]
    return order[kept], scores[kept]


def worth_a_second_look(scores: Tensor, threshold: Tensor | float) -> Tensor:
    # A higher threshold must only remove detections, and not change the others.
    return scores > torch.as_tensor(threshold).clamp(max=_HOPELESS)


def second_pass_boxes(boxes: Tensor, scores: Tensor, threshold: Tensor | float) -> Tensor:
    """From (R, 1 or K, 4) boxes and (R, K + 1) scores, the distinct boxes that may yet be kept."""
    best, classes = scores[:, :-1].max(1)
    hopeful = worth_a_second_look(best, threshold).nonzero()[:, 0]
    count = int(boxes.shape[1])
    best_boxes = boxes.flatten(0, 1)[hopeful * count + (classes[hopeful] if count > 1 else 0)]
    return best_boxes[torchvision.ops.nms(best_boxes.float(), best[hopeful].float(), SAME_BOX)]


class QualityOutputLayers(FastRCNNOutputLayers):
    """Learns boxes by GIoU, and as a class's score the IoU of the box that it predicts."""

    def losses(self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]) -> dict:
        logits, deltas = (output.float() for output in predictions)
        classes = cat([p.gt_classes for p in proposals])
        regions = cat([p.proposal_boxes.tensor for p in proposals])
        # An image without objects has no ``gt_boxes``, and no region that would need them.
        wanted = cat([p.get_fields().get("gt_boxes", p.proposal_boxes).tensor for p in proposals])
        boxes = self.box2box_transform.apply_deltas(own_deltas(deltas, classes), regions)
        losses = self.unweighted_losses(logits, boxes, wanted, classes)
        return {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}

    def unweighted_losses(
        self, logits: Tensor, boxes: Tensor, wanted: Tensor, classes: Tensor
    ) -> dict[str, Tensor]:
        """For R regions, given the boxes that they predict. A class of -1 marks padding."""
        valid, on_object = classes >= 0, (classes >= 0) & (classes < self.num_classes)
        iou, giou = iou_and_giou(boxes, wanted)
        quality = torch.where(on_object, iou.detach(), 0)[:, None]
        is_class = classes[:, None] == torch.arange(self.num_classes, device=classes.device)
        targets = torch.cat([is_class * quality, 1 - quality], dim=1) * valid[:, None]
        box_loss = torch.where(on_object, 1 - giou, 0).sum()
        # ``cross_entropy`` with soft targets would compile anew for each count of regions.
        class_loss = -(logits.log_softmax(1) * targets).sum()
        return {
            "loss_cls": class_loss / valid.sum().clamp(min=1),
            "loss_box_reg": box_loss / on_object.sum().clamp(min=1),
        }


@ROI_HEADS_REGISTRY.register()
class RefiningROIHeads(StandardROIHeads):
    """``StandardROIHeads`` for short runs on small sets.

    Training adds jittered true boxes to the proposals, so that the heads learn before the RPN has,
    and shares the positive regions fairly among objects and classes. Masks learn on the boxes that
    the box head predicts, as they are used later. Detections are ranked
    :func:`by_mask_quality` too.

    Args:
        masks_per_image: the most regions of an image that the mask head trains on.
        second_pass: in inference, the box head looks again at the boxes that it has moved.
    """

    @configurable
    def __init__(
        self, *, masks_per_image: int = 16, second_pass: bool = True, **stock: Any
    ) -> None:
        super().__init__(**stock)
        self.masks_per_image = masks_per_image
        self.second_pass = second_pass

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        arguments, refining = super().from_config(cfg, input_shape), cfg.MODEL.REFINING
        arguments["box_predictor"] = QualityOutputLayers(cfg, arguments["box_head"].output_shape)
        return arguments | {key.lower(): value for key, value in refining.items()}

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if not self.training:
            found = self.forward_with_given_boxes(features, self._detect(features, proposals))
            return [self._rescored(of_image) for of_image in found], {}
        assert targets is not None, "training needs targets"
        proposals = list(map(self._with_jittered_objects, proposals, targets))
        proposals = self.label_and_sample_proposals(proposals, targets)
        predictions = self._predict(features, [p.proposal_boxes for p in proposals])
        losses = self.box_predictor.losses(predictions, proposals)
        with torch.no_grad():
            moved = self.box_predictor.predict_boxes_for_gt_classes(predictions, proposals)
        regions = list(map(self._mask_regions, proposals, moved))
        losses |= self._forward_mask(features, regions) | self._forward_keypoint(features, regions)
        return proposals, losses

    def _predict(self, features: dict[str, Tensor], boxes: list[Boxes]) -> tuple[Tensor, Tensor]:
        maps = [features[name] for name in self.box_in_features]
        return self.box_predictor(self.box_head(self.box_pooler(maps, boxes)))

    @torch.no_grad()
    def _with_jittered_objects(self, proposals: Instances, objects: Instances) -> Instances:
        if not len(objects):
            return proposals
        positives = self.batch_size_per_image * self.positive_fraction
        true = objects.gt_boxes.tensor.repeat(math.ceil(positives / len(objects)), 1)
        boxes = Boxes(jittered(true))
        boxes.clip(proposals.image_size)
        extra = Instances(proposals.image_size, proposal_boxes=boxes)
        extra.objectness_logits = proposals.objectness_logits.new_zeros(len(boxes))
        return Instances.cat([proposals, extra[boxes.nonempty()]])

    def _sample_proposals(
        self, matched_idxs: Tensor, matched_labels: Tensor, gt_classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Positives come first, in a random order that favours no object and no common class."""
        chosen, classes = super()._sample_proposals(matched_idxs, matched_labels, gt_classes)
        count = int((classes < self.num_classes).sum())
        if count:
            positives = (matched_labels == 1).nonzero()[:, 0]
            owner = matched_idxs[positives]
            rivals = owner.bincount()[owner] * gt_classes.bincount()[gt_classes[owner]].sqrt()
            chosen[:count] = positives[torch.multinomial(1 / rivals, count)]
            classes[:count] = gt_classes[matched_idxs[chosen[:count]]]
        return chosen, classes

    def _mask_regions(self, sampled: Instances, moved: Tensor) -> Instances:
        regions = sampled[: self.masks_per_image]
        boxes = Boxes(moved[: self.masks_per_image])
        boxes.clip(regions.image_size)
        usable = boxes.nonempty(1.0)[:, None]
        regions.proposal_boxes = Boxes(boxes.tensor.where(usable, regions.proposal_boxes.tensor))
        return regions

    def _detect(self, features: dict[str, Tensor], proposals: list[Instances]) -> list[Instances]:
        predictor = self.box_predictor
        predictions = self._predict(features, [p.proposal_boxes for p in proposals])
        if self.second_pass:
            boxes = predictor.predict_boxes(predictions, proposals)
            scores = predictor.predict_probs(predictions, proposals)
            proposals = [
                Instances(p.image_size, proposal_boxes=self._candidates(b, s, p.image_size))
                for p, b, s in zip(proposals, boxes, scores, strict=True)
            ]
            predictions = self._predict(features, [p.proposal_boxes for p in proposals])
        return predictor.inference(predictions, proposals)[0]

    def _candidates(self, boxes: Tensor, scores: Tensor, size: tuple[int, int]) -> Boxes:
        moved = Boxes(boxes.reshape(-1, 4))
        moved.clip(size)
        each, threshold = boxes.shape[1] // 4, self.box_predictor.test_score_thresh
        return Boxes(second_pass_boxes(moved.tensor.view(-1, each, 4), scores, threshold))

    def _rescored(self, found: Instances) -> Instances:
        if not self.mask_on:
            return found
        threshold = self.box_predictor.test_score_thresh
        order, scores = by_mask_quality(found.scores, found.pred_masks[:, 0], threshold)
        found = found[order]
        found.scores = scores
        return found
