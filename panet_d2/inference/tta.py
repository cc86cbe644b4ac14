"""Test-time augmentation as in the authors' challenge entry."""

from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import GeneralizedRCNN, GeneralizedRCNNWithTTA
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor, nn

from ..layers.stand_ins import stock_type

__all__ = ["PANetWithTTA"]

# The authors test at 600 to 1200 a model whose own test size is 1000.
_SCALES = (0.6, 0.8, 1.0, 1.2)
_VOTING_IOU = 0.8


class PANetWithTTA(GeneralizedRCNNWithTTA):
    """detectron2's scales, flips and mask averaging, plus box voting.

    Unless ``TEST.AUG.MIN_SIZES`` is set, the scales follow the model's own test size.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        unsupported = cfg.MODEL.KEYPOINT_ON or cfg.MODEL.LOAD_PROPOSALS
        if stock_type(model) is not GeneralizedRCNN or unsupported:
            raise ValueError(
                "Test-time augmentation needs a GeneralizedRCNN with boxes or masks only"
            )
        if len(cfg.MODEL.PIXEL_MEAN) != 3:
            raise ValueError("Test-time augmentation needs a model of three channels")
        cfg = cfg.clone()
        cfg.defrost()
        if cfg.TEST.AUG.MIN_SIZES == get_cfg().TEST.AUG.MIN_SIZES:
            cfg.TEST.AUG.MIN_SIZES = [round(scale * cfg.INPUT.MIN_SIZE_TEST) for scale in _SCALES]
            cfg.TEST.AUG.MAX_SIZE = round(max(_SCALES) * cfg.INPUT.MAX_SIZE_TEST)
        # A batch is an image and its mirror: padding to a larger scale would change GN's results.
        super().__init__(cfg, model, batch_size=2 if cfg.TEST.AUG.FLIP else 1)

    def _merge_detections(self, boxes: Tensor, scores: list, classes: list, size: Any) -> Instances:
        """Each box that survives NMS moves to the score-weighted mean of those that match it."""
        merged = super()._merge_detections(boxes, scores, classes, size)
        if len(merged):
            close = pairwise_iou(merged.pred_boxes, Boxes(boxes)) >= _VOTING_IOU
            same_class = merged.pred_classes[:, None] == torch.stack(classes)
            votes = (close & same_class) * torch.stack(scores)
            total = votes.sum(1, keepdim=True)
            voted = (votes[:, :, None] * boxes).sum(1) / total
            merged.pred_boxes = Boxes(torch.where(total > 0, voted, merged.pred_boxes.tensor))
        return merged
