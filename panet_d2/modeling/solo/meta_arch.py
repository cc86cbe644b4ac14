"""The three meta-architectures, which differ in their head alone."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import Boxes, ImageList, Instances, PolygonMasks
from torch import Tensor

from ...choices import one_of
from ...layers.full_precision import full_precision
from ...layers.matrix_nms import NMS_KINDS, mask_nms, point_nms
from ...masks.rectangles import RectangleMasks
from ..normalization import NormalizesImages
from .decode import candidates, full_size_masks, maskness
from .heads import DecoupledHead, DynamicHead, GridHead, VanillaHead
from .loss import MASK_LOSSES, class_loss
from .targets import claim_cells, mask_targets

__all__ = ["SOLO", "DecoupledSOLO", "PANetSOLOv2"]

_TEST_STRIDE = 4
_PADDING = 32


@META_ARCH_REGISTRY.register()
class SOLO(NormalizesImages):
    """Takes and returns what ``GeneralizedRCNN`` does. Boxes are derived from the masks.

    Args:
        ranges: for each level, the lowest and highest √(box area) that it learns.
        candidate_thresh: the class score from which a cell's mask is computed. It never exceeds
            twice ``test_score_thresh``.
    """

    every_claim_pays = False  # Or only the object that wins a contested cell.

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        head: GridHead,
        in_features: Sequence[str],
        ranges: Sequence[Sequence[float]],
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        centre_region: float = 0.2,
        mask_loss: str = "dice",
        use_point_nms: bool = True,
        nms: str = "gaussian",
        candidate_thresh: float = 0.1,
        pre_nms_topk: int = 500,
        test_score_thresh: float = 0.05,
        test_topk_per_image: int = 100,
    ) -> None:
        super().__init__(pixel_mean, pixel_std)
        if len({len(in_features), len(ranges), len(head.grids), len(head.strides)}) > 1:
            raise ValueError(
                "MODEL.SOLO.IN_FEATURES, STRIDES, GRIDS and RANGES must have one entry a level"
            )
        self.backbone, self.head = backbone, head
        self.size_divisibility = max(backbone.size_divisibility, _PADDING)
        self.in_features, self.ranges, self.centre_region = in_features, ranges, centre_region
        self.mask_loss = one_of("MODEL.SOLO.MASK_LOSS", mask_loss, MASK_LOSSES)
        self.use_point_nms, self.nms = use_point_nms, one_of("MODEL.SOLO.NMS", nms, NMS_KINDS)
        self.candidate_thresh, self.pre_nms_topk = candidate_thresh, pre_nms_topk
        self.test_score_thresh, self.test_topk_per_image = test_score_thresh, test_topk_per_image

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        solo, backbone = cfg.MODEL.SOLO, build_backbone(cfg)
        shapes = backbone.output_shape()
        levels = [shapes[one_of("MODEL.SOLO.IN_FEATURES", n, shapes)] for n in solo.IN_FEATURES]
        head = cls._build_head(
            solo,
            [level.stride for level in levels],
            in_channels=levels[0].channels,
            num_classes=solo.NUM_CLASSES,
            strides=solo.STRIDES,
            grids=solo.GRIDS,
            width=solo.CONV_DIM,
            depth=solo.NUM_CONVS,
            norm=solo.NORM,
            coordinates=solo.COORDINATES,
            alignment=solo.ALIGNMENT,
        )
        return {
            "backbone": backbone,
            "head": head,
            "in_features": solo.IN_FEATURES,
            "ranges": solo.RANGES,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "centre_region": solo.CENTRE_REGION,
            "mask_loss": solo.MASK_LOSS,
            "use_point_nms": solo.POINT_NMS,
            "nms": solo.NMS,
            "candidate_thresh": solo.CANDIDATE_THRESH,
            "pre_nms_topk": solo.PRE_NMS_TOPK_TEST,
            "test_score_thresh": solo.SCORE_THRESH_TEST,
            "test_topk_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    @classmethod
    def _build_head(cls, solo: CfgNode, level_strides: list[int], **common: Any) -> GridHead:
        return VanillaHead(**common)

    def preprocess_image(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        images = [self.normalized(item["image"]) for item in batched_inputs]
        return ImageList.from_tensors(images, self.size_divisibility)

    def pyramid(self, images: Tensor) -> list[Tensor]:
        features = self.backbone(images)
        return [features[name] for name in self.in_features]

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        images = self.preprocess_image(batched_inputs)
        pyramid, canvas = self.pyramid(images.tensor), images.tensor.shape[2:]
        if self.training:
            return self.losses(pyramid, canvas, [item["instances"] for item in batched_inputs])
        outputs = []
        for number, (item, size) in enumerate(zip(batched_inputs, images.image_sizes, strict=True)):
            original = item.get("height", size[0]), item.get("width", size[1])
            levels = [x[number : number + 1] for x in pyramid]
            boxes, scores, classes, masks = self.segment(levels, canvas, size, original)
            fields = {"scores": scores, "pred_classes": classes, "pred_masks": masks}
            outputs.append({"instances": Instances(original, pred_boxes=Boxes(boxes), **fields)})
        return outputs

    def losses(
        self, pyramid: list[Tensor], canvas: Sequence[int], targets: list[Instances]
    ) -> dict[str, Tensor]:
        # The targets are worked out on the CPU, so a GPU is never waited for.
        head, objects = self.head, [_with_masks(instances.to("cpu")) for instances in targets]
        cells: dict[int, list[Tensor]] = {}
        classes, wanted = [], []
        for level, grid in enumerate(head.grids):
            cells[level], masks = [], []
            for truth in objects:
                claims = claim_cells(
                    truth.gt_boxes.tensor,
                    truth.centroids,
                    canvas=canvas,
                    grid=grid,
                    size_range=self.ranges[level],
                    centre_region=self.centre_region,
                )
                classes.append(torch.full((grid * grid,), -1))
                classes[-1][claims.cells[claims.won]] = truth.gt_classes[claims.objects[claims.won]]
                paying = claims.won | self.every_claim_pays
                cells[level].append(claims.cells[paying].to(self.device, non_blocking=True))
                stride = head.mask_strides[level]
                masks.append(mask_targets(truth.gt_masks, claims.objects[paying], canvas, stride))
            wanted.append(torch.cat(masks).to(self.device, non_blocking=True))

        maps = head.resized(pyramid, canvas)
        logits = torch.cat([x.permute(0, 2, 3, 1).flatten(0, 2) for x in head(maps)])
        pairs = zip(head.masks(pyramid, maps, cells), wanted, strict=True)
        each = torch.cat([MASK_LOSSES[self.mask_loss](*pair) for pair in pairs])
        return {
            "loss_cls": class_loss(logits, torch.cat(classes).to(self.device, non_blocking=True)),
            "loss_mask": each.sum() / max(len(each), 1),
        }

    @torch.no_grad()
    def segment(
        self,
        pyramid: list[Tensor],
        canvas: Sequence[Any],
        image: Sequence[Any],
        original: Sequence[Any],
        threshold: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One image's boxes, scores, classes and (R, *original) masks, by falling score."""
        threshold = torch.tensor(self.test_score_thresh) if threshold is None else threshold
        soft, scores, classes = self._best_candidates(pyramid, canvas, threshold)
        scores = mask_nms(soft > 0.5, classes, scores, self.nms)
        order = scores.argsort(descending=True)[: self.test_topk_per_image]
        kept = (scores[order] >= threshold) & (scores[order] > 0)
        order = order[kept]
        with full_precision(self.device):
            if torch.jit.is_tracing():  # With one to spare, as in ``candidates``.
                spare = torch.cat([order, order.new_zeros(1)])
                masks, boxes = (
                    x[:-1] for x in full_size_masks(soft[spare], canvas, image, original)
                )
            else:
                masks, boxes = full_size_masks(soft[order], canvas, image, original)
        filled = (boxes[:, 2] > boxes[:, 0]).nonzero()[:, 0]
        if torch.jit.is_tracing() or len(filled) < len(order):
            masks, boxes, order = masks[filled], boxes[filled], order[filled]
        return boxes, scores[order], classes[order], masks

    def _best_candidates(
        self, pyramid: list[Tensor], canvas: Sequence[Any], threshold: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Soft masks at stride 4, scores and classes, by falling score."""
        head, tracing = self.head, torch.jit.is_tracing()
        size = canvas[0] // _TEST_STRIDE, canvas[1] // _TEST_STRIDE
        maps, found = head.resized(pyramid, canvas), {}
        for level, logits in enumerate(head(maps)):
            grid = point_nms(logits.sigmoid()) if self.use_point_nms else logits.sigmoid()
            found[level] = candidates(grid[0], (2 * threshold).clamp(max=self.candidate_thresh))
        # GroupNorm is per image and per level, so a level without candidates can be skipped.
        cells = {
            level: [passing[0]] for level, passing in found.items() if tracing or len(passing[0])
        }
        if not cells:
            _, _, classes, scores = found[0]
            return scores.new_zeros(0, *size), scores, classes

        parts = []
        for level, soft in zip(cells, head.masks(pyramid, maps, cells, size), strict=True):
            _, place, classes, scores = found[level]
            scores = scores * maskness(soft, head.strides[level])[place]
            best = self._top(scores)
            parts.append((soft[place[best]], scores[best], classes[best]))
        soft, scores, classes = (torch.cat(column) for column in zip(*parts, strict=True))
        best = self._top(scores)
        return soft[best], scores[best], classes[best]

    def _top(self, scores: Tensor) -> Tensor:
        order = scores.argsort(descending=True)[: self.pre_nms_topk]
        return order if torch.jit.is_tracing() else order[scores[order] > 0]


def _with_masks(instances: Instances) -> Instances:
    """The objects whose masks are not empty, with their centroids."""
    objects = Instances(instances.image_size, gt_boxes=instances.gt_boxes)
    objects.gt_classes = instances.gt_classes
    # The stock mapper gives an image without objects no masks at all.
    masks = instances.gt_masks if len(instances) else PolygonMasks([])
    objects.gt_masks = RectangleMasks.of(masks, instances.image_size)
    objects.centroids = objects.gt_masks.centroids()
    return objects[objects.gt_masks.nonempty()]


@META_ARCH_REGISTRY.register()
class DecoupledSOLO(SOLO):
    """2S masks a level instead of S². ``MODEL.SOLO.SHARED_TOWER`` makes it the Light variant."""

    @classmethod
    def _build_head(cls, solo: CfgNode, level_strides: list[int], **common: Any) -> GridHead:
        return DecoupledHead(shared_tower=solo.SHARED_TOWER, **common)


@META_ARCH_REGISTRY.register()
class PANetSOLOv2(SOLO):
    """SOLOv2, under a name that AdelaiDet has not registered."""

    every_claim_pays = True

    @classmethod
    def _build_head(cls, solo: CfgNode, level_strides: list[int], **common: Any) -> GridHead:
        finest = level_strides[:4]
        if finest != [4, 8, 16, 32][: len(finest)]:
            raise ValueError("SOLOv2 needs MODEL.SOLO.IN_FEATURES to run up from stride 4")
        dims = {"kernel_dim": solo.KERNEL_DIM, "feature_dim": solo.MASK_FEATURE_DIM}
        return DynamicHead(feature_levels=len(finest), **dims, **common)
