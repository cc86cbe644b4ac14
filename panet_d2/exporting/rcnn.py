"""Faster, Mask and Cascade R-CNN as a graph.

detectron2's own post-processing counts boxes in Python, which a trace would freeze.
"""

from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn

from ..modeling.panet.refining import RefiningROIHeads, by_mask_quality, second_pass_boxes
from .graph import Exported
from .pooling import for_export

__all__ = ["ExportedRCNN"]

_SPARE_BOX = torch.tensor([[0.0, 0, 1, 1]])  # Some runtimes cannot take an empty batch.


def _within(boxes: Tensor, extent: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), extent.repeat(2))


def _paste_weights(low: Tensor, high: Tensor, size: Tensor, side: int) -> Tensor:
    """(R, size, side): each pixel's bilinear weights on a grid that is stretched over its box."""
    pixels = torch.arange(size) + 0.5  # type: ignore[call-overload]
    places = (pixels - low[:, None]) * (side / (high - low))[:, None] - 0.5
    near = (pixels >= low[:, None].floor() - 1) & (pixels < high[:, None].ceil() + 1)
    return (1 - (places[:, :, None] - torch.arange(side)).abs()).clamp(min=0) * near[:, :, None]


class ExportedRCNN(Exported):
    """Gives boxes (R, 4), scores (R,), classes (R,) and, if it has them, masks.

    Masks are (R, H, W) booleans or, with ``mask_grids``, (R, M, M) probabilities inside each box.
    """

    def check(self, cfg: CfgNode) -> None:
        model = self.model
        heads: Any = getattr(model, "roi_heads", None)
        usual = type(model) is GeneralizedRCNN and isinstance(heads, StandardROIHeads)
        if not usual or cfg.MODEL.KEYPOINT_ON or model.proposal_generator is None:
            raise ValueError(
                "Of the R-CNNs, export takes Faster, Mask and Cascade, with or without PANet"
            )
        self.masks, self.refining = heads.mask_on, isinstance(heads, RefiningROIHeads)
        if self.masks and not isinstance(model.roi_heads.mask_head, MaskRCNNConvUpsampleHead):
            raise ValueError(f"Export does not take a {type(model.roi_heads.mask_head).__name__}")
        self.box_pooler = for_export(heads.box_pooler, cfg)
        self.mask_pooler: Any = for_export(heads.mask_pooler, cfg) if self.masks else None
        masks = ["mask_grids" if self.mask_grids else "masks"] * self.masks
        self.output_names = ["boxes", "scores", "classes", *masks]

    def results(
        self, images: ImageList, size: Tensor, resized: Tensor, threshold: Tensor
    ) -> tuple[Tensor, ...]:
        features = self.model.backbone(images.tensor)
        proposals = self.model.proposal_generator(images, features)[0][0].proposal_boxes.tensor
        boxes, scores, classes = self._detect(features, proposals, resized.float(), threshold)
        original = _within(boxes * (size.float() / resized).repeat(2), size.float())
        has_area = (original[:, 2] > original[:, 0]) & (original[:, 3] > original[:, 1])
        kept = has_area.nonzero()[:, 0]
        results = original[kept], scores[kept], classes[kept]
        if not self.masks:
            return results
        spare = F.pad(kept, (0, 1), value=-1)
        boxes, original = (torch.cat([b, _SPARE_BOX])[spare] for b in (boxes, original))
        masks = self._mask_grids(features, boxes, F.pad(classes, (0, 1))[spare])
        if self.refining:
            order, scores = by_mask_quality(results[1], masks[:-1], threshold)
            results = results[0][order], scores, results[2][order]
            masks, original = (x[F.pad(order, (0, 1), value=-1)] for x in (masks, original))
        if not self.mask_grids:
            side = int(masks.shape[-1])
            down = _paste_weights(original[:, 1], original[:, 3], size[1], side)
            across = _paste_weights(original[:, 0], original[:, 2], size[0], side)
            masks = down @ masks @ across.transpose(1, 2) >= 0.5
        return *results, masks[:-1]

    def _classify(
        self, features: dict[str, Tensor], boxes: Tensor, extent: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(R, 4) regions to moved boxes, (R, 1 or K, 4), and (R, K + 1) scores."""
        heads, stage_scores = self.model.roi_heads, []
        maps = [features[name] for name in heads.box_in_features]
        for head, predictor in self._stages():
            logits, deltas = predictor(head(self.box_pooler(maps, [Boxes(boxes.reshape(-1, 4))])))
            moved = predictor.box2box_transform.apply_deltas(deltas, boxes.reshape(-1, 4))
            boxes = _within(moved.reshape(-1, int(deltas.shape[1]) // 4, 4), extent)
            sigmoid = getattr(predictor, "use_sigmoid_ce", False)
            stage_scores.append(logits.sigmoid() if sigmoid else logits.softmax(1))
        return boxes, torch.stack(stage_scores).mean(0)

    def _stages(self) -> list[tuple[Any, Any]]:
        heads = self.model.roi_heads
        if isinstance(heads.box_head, nn.ModuleList):
            return list(zip(heads.box_head, heads.box_predictor, strict=True))
        return [(heads.box_head, heads.box_predictor)]

    def _detect(
        self, features: dict[str, Tensor], boxes: Tensor, extent: Tensor, threshold: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        boxes, scores = self._classify(features, boxes, extent)
        if self.refining and self.model.roi_heads.second_pass:
            again = torch.cat([second_pass_boxes(boxes, scores, threshold), _SPARE_BOX])
            boxes, scores = (output[:-1] for output in self._classify(features, again, extent))
        scores, predictor = scores[:, :-1], self._stages()[-1][1]
        count = int(scores.shape[1])
        chosen = (scores.flatten() > threshold).nonzero()[:, 0]
        classes = chosen % count
        boxes, scores = boxes.expand(-1, count, -1).reshape(-1, 4)[chosen], scores.flatten()[chosen]
        apart = boxes + (classes * (extent.max() + 1))[:, None]
        kept = torchvision.ops.nms(apart, scores, predictor.test_nms_thresh)
        kept = kept[: predictor.test_topk_per_image] if predictor.test_topk_per_image >= 0 else kept
        return boxes[kept], scores[kept], classes[kept]

    def _mask_grids(self, features: dict[str, Tensor], boxes: Tensor, classes: Tensor) -> Tensor:
        heads = self.model.roi_heads
        maps = [features[name] for name in heads.mask_in_features]
        logits = heads.mask_head.layers(self.mask_pooler(maps, [Boxes(boxes)]))
        count = int(logits.shape[1])
        rows = torch.arange(classes.shape[0]) * count + (classes if count > 1 else 0)
        return logits.flatten(0, 1)[rows].sigmoid()
