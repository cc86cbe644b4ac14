"""A ``GeneralizedRCNN``'s two passes as functions of tensors, and the models that they suit."""

from typing import Any

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from torch import Tensor, nn

from ...layers.pooler import MultiLevelROIPooler
from ...layers.stand_ins import stock_type
from ...modeling import (
    PANetBoxHead,
    PANetRefiningROIHeads,
    PANetROIHeads,
    PANetRoundedAnchorGenerator,
    RefiningROIHeads,
)
from ...modeling.panet.refining import QualityOutputLayers
from ..heads import FastMaskHead
from ..private import is_watched
from .inputs import Images, Objects
from .roi_heads import Detections, PaddedHeads
from .rpn import propose, rpn_losses, score_anchors
from .sampling import BOX_LOSSES

__all__ = ["can_pad", "detect", "training_losses"]

# The classes whose logic this package repeats on padded tensors. A subclass may do anything.
_UNDERSTOOD = {
    *(RPN, DefaultAnchorGenerator, PANetRoundedAnchorGenerator, Matcher, Box2BoxTransform),
    *(StandardROIHeads, PANetROIHeads, RefiningROIHeads, PANetRefiningROIHeads),
    *(ROIPooler, MultiLevelROIPooler, ROIAlign, FastRCNNConvFCHead, PANetBoxHead),
}
_BATCH_NORMS = nn.BatchNorm2d | nn.SyncBatchNorm


def training_losses(
    model: Any, images: Images, objects: Objects
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The losses, and the figures for the log, of which one that is undefined is NaN."""
    rpn, kernels = model.proposal_generator, model.use_kernels
    features = model.backbone(images.normalized(model.pixel_mean, model.pixel_std))
    scored = score_anchors(rpn, features)
    of_rpn, rpn_figures = rpn_losses(rpn, scored, objects.boxes, images.extents, kernels)
    heads = PaddedHeads(model.roi_heads, features, images.extents, kernels)
    losses, figures = heads.losses(propose(rpn, scored, images.extents, kernels), objects)
    return losses | of_rpn, figures | rpn_figures


def detect(model: Any, images: Images, threshold: Tensor) -> Detections:
    rpn, kernels = model.proposal_generator, model.use_kernels
    features = model.backbone(images.normalized(model.pixel_mean, model.pixel_std))
    proposals = propose(rpn, score_anchors(rpn, features), images.extents, kernels)
    heads = PaddedHeads(model.roi_heads, features, images.extents, kernels)
    return heads.detect(proposals, threshold)


def can_pad(model: Any) -> bool:
    """Whether the padded passes compute what the model's own modules would, as it stands now."""
    rpn, heads = model.proposal_generator, model.roi_heads
    if not {stock_type(rpn), stock_type(heads)} <= _UNDERSTOOD:
        return False
    predictor, refines = heads.box_predictor, isinstance(heads, RefiningROIHeads)
    poolers = [heads.box_pooler, *([heads.mask_pooler] if heads.mask_on else [])]
    parts = [rpn, rpn.anchor_generator, rpn.anchor_matcher, rpn.box2box_transform, heads, *poolers]
    parts += [heads.proposal_matcher, heads.box_head, getattr(predictor, "box2box_transform", None)]
    parts += [level for pooler in poolers for level in getattr(pooler, "level_poolers", ())]
    if not {stock_type(part) for part in parts} <= _UNDERSTOOD:
        return False
    if type(predictor) is not (QualityOutputLayers if refines else FastRCNNOutputLayers):
        return False
    if heads.mask_on and not isinstance(heads.mask_head, FastMaskHead):
        return False
    parts += [predictor, *([heads.mask_head] if heads.mask_on else [])]
    unusual = (
        heads.keypoint_on,
        heads.train_on_pred_boxes,
        model.training and model.vis_period > 0,
        model.pixel_mean.dtype != torch.float32,
        {rpn.training, heads.training} != {model.training},
        not {rpn.box_reg_loss_type, predictor.box_reg_loss_type} <= set(BOX_LOSSES),
        getattr(predictor, "use_sigmoid_ce", False),
        predictor.test_topk_per_image < 1,
        any(_is_customised(part) for part in parts if isinstance(part, nn.Module)),
        # Padding would enter the statistics.
        any(isinstance(m, _BATCH_NORMS) and m.training for m in heads.modules()),
    )
    return not any(unusual)


def _is_customised(module: nn.Module) -> bool:
    """It has a hook, or a method replaced on the instance."""
    replaced = (name for name, value in vars(module).items() if callable(value))
    return is_watched(module) or any(hasattr(type(module), name) for name in replaced)
