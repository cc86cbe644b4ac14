"""Regions with CNN features: detection, or with region masks, semantic segmentation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import batched_nms
from detectron2.modeling import META_ARCH_REGISTRY, detector_postprocess
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.postprocessing import sem_seg_postprocess
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor, nn

from ...choices import one_of
from ...layers.full_precision import full_precision
from ...masks.rle import Rle, paint
from ..normalization import NormalizesImages
from .labels import fine_tuning_labels, sample_windows
from .networks import Network, build_network
from .pasting import best_regions, chosen_count
from .proposals import graph_regions, listed_regions, selective_search
from .warp import Warp

__all__ = ["BOX_CODER", "ClassicRCNN", "FittedLinear"]

BOX_CODER = Box2BoxTransform((1.0, 1.0, 1.0, 1.0))
_BEST_OF_A_CLASS = 100
# A chunk of windows on a GPU and on a CPU. With too few, fc layers wait for their weights.
_PIXELS_AT_ONCE, _FEWEST_WINDOWS = (1 << 24, 1 << 18), 32


class FittedLinear(nn.Module):
    """A linear model for each class, on scaled features. It is fitted, not trained by gradient."""

    weight: Tensor
    bias: Tensor
    scale: Tensor
    fitted: Tensor

    def __init__(self, classes: int, outputs: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(classes, outputs, width))
        self.register_buffer("bias", torch.zeros(classes, outputs))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("fitted", torch.zeros(classes, dtype=torch.bool))

    def put(self, index: int, weight: Any, bias: Any) -> None:
        self.weight[index], self.bias[index] = torch.as_tensor(weight), torch.as_tensor(bias)
        self.fitted[index] = True

    def forward(self, features: Tensor) -> Tensor:
        """(R, D) to (R, classes × outputs)."""
        with full_precision(features.device):
            scaled = features.float() * self.scale
            return F.linear(scaled, self.weight.flatten(0, 1), self.bias.flatten())


@META_ARCH_REGISTRY.register()
class ClassicRCNN(NormalizesImages):
    """Its training step is the fine-tuning; the trainer then fits ``svm`` and ``regressor``.

    Args:
        widths: of the network's layers.
        search: arguments for :func:`selective_search`. An input's own "proposals" outrank it.
        use_svm: False scores with the fine-tuned softmax instead.
        region_features: "full", "fg" or "full+fg" makes this a semantic segmentor, whose
            ``svm`` holds the region regressors and whose class 0 is the background.
        regions: a folder of region masks to use instead of graph segmentation.
    """

    background_threshold: Tensor
    windows_at_once = 0  # 0 chooses by the device and the sizes.

    @configurable
    def __init__(
        self,
        *,
        backbone: Network,
        widths: dict[str, int],
        num_classes: int,
        warp: Warp,
        search: dict[str, int],
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        input_format: str = "BGR",
        layer: str = "fc7",
        windows_per_batch: int = 128,
        use_svm: bool = True,
        regress_boxes: bool = True,
        nms_thresh: float = 0.3,
        test_score_thresh: float = -1000.0,
        test_topk_per_image: int = 100,
        region_features: str = "",
        regions: str = "",
    ) -> None:
        super().__init__(pixel_mean, pixel_std)
        self.backbone, self.warp, self.search = backbone, warp, search
        self.layer = one_of("MODEL.CLASSIC_RCNN.LAYER", layer, backbone.layers)
        self.num_classes, self.input_format = num_classes, input_format
        self.windows_per_batch, self.nms_thresh = windows_per_batch, nms_thresh
        self.use_svm, self.regress_boxes = use_svm, regress_boxes
        self.test_score_thresh, self.test_topk_per_image = test_score_thresh, test_topk_per_image
        self.region_features, self.regions = region_features, regions
        self.cls_score = nn.Linear(widths["top"], num_classes + 1)
        nn.init.normal_(self.cls_score.weight, std=0.01)
        nn.init.zeros_(self.cls_score.bias)
        self.svm = FittedLinear(num_classes, 1, widths[layer] * len(region_features.split("+")))
        self.regressor = FittedLinear(num_classes, 4, widths["pool5"])
        self.register_buffer("background_threshold", torch.zeros(()))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        rcnn, segmentation = cfg.MODEL.CLASSIC_RCNN, cfg.MODEL.CLASSIC_RCNN.SEGMENTATION
        kinds = ("full", "fg", "full+fg")
        one_of("MODEL.CLASSIC_RCNN.SEGMENTATION.FEATURES", segmentation.FEATURES, kinds)
        warp = Warp(rcnn.WARP.SIZE, rcnn.WARP.CONTEXT, rcnn.WARP.MODE)
        backbone, widths = build_network(rcnn.NETWORK, warp.size, **dict(cfg.MODEL.TIMM.ARGUMENTS))
        return {
            "backbone": backbone,
            "widths": widths,
            "num_classes": rcnn.NUM_CLASSES,
            "warp": warp,
            "search": {key.lower(): value for key, value in rcnn.PROPOSALS.items()},
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "input_format": cfg.INPUT.FORMAT,
            "layer": rcnn.LAYER,
            "windows_per_batch": rcnn.WINDOWS_PER_BATCH,
            "use_svm": rcnn.SVM.ENABLED,
            "regress_boxes": rcnn.REGRESSION.ENABLED,
            "nms_thresh": rcnn.NMS_THRESH_TEST,
            "test_score_thresh": rcnn.SCORE_THRESH_TEST,
            "test_topk_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
            "region_features": segmentation.FEATURES if segmentation.ENABLED else "",
            "regions": segmentation.REGIONS,
        }

    def _bgr(self, item: dict[str, Any]) -> np.ndarray:
        pixels = item["image"].permute(1, 2, 0).to("cpu", torch.uint8).numpy()
        return np.ascontiguousarray(pixels if self.input_format == "BGR" else pixels[..., ::-1])

    def propose(self, item: dict[str, Any]) -> Tensor:
        if "proposals" in item:
            return item["proposals"].proposal_boxes.tensor.cpu()
        return torch.from_numpy(selective_search(self._bgr(item), **self.search))

    def region_masks(self, item: dict[str, Any]) -> list[Rle]:
        if self.regions:
            return listed_regions(self.regions, item.get("file_name"), item["image"].shape[1:])
        return graph_regions(self._bgr(item), max_side=self.search["max_side"])

    def features(
        self, item: dict[str, Any], boxes: Tensor, masks: Sequence[Rle] | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """Each layer's features, a few windows at a time. Even no boxes give one, empty, chunk."""
        image, last = self.normalized(item["image"]), self.layer if self.use_svm else "fc7"
        pixels = max(self.warp.size**2, image[0].numel() // 8 if masks else 0)
        fitting = _PIXELS_AT_ONCE[self.device.type == "cpu"] // pixels
        step = self.windows_at_once or max(fitting, 4 if masks else _FEWEST_WINDOWS)
        for first in range(0, max(len(boxes), 1), step):
            chunk, bitmaps = boxes[first : first + step].to(self.device), None
            if masks:
                decoded = mask_util.decode(list(masks[first : first + step]))  # type: ignore[arg-type]
                bitmaps = torch.from_numpy(decoded).permute(2, 0, 1).to(self.device)
            windows = self.warp(image, chunk if len(chunk) else chunk.new_ones(1, 4), bitmaps)
            yield {name: x[: len(chunk)] for name, x in self.backbone(windows, last).items()}

    def describe_regions(self, item: dict[str, Any], masks: Sequence[Rle]) -> Tensor:
        """(R, D): the window around each region, that window's foreground, or both."""
        boxes = torch.tensor(np.reshape([mask_util.toBbox(m) for m in masks], (-1, 4))).float()  # type: ignore[call-overload]
        boxes[:, 2:] += boxes[:, :2]
        views = (masks if kind == "fg" else None for kind in self.region_features.split("+"))
        return torch.cat(
            [torch.cat([x[self.layer] for x in self.features(item, boxes, v)]) for v in views], 1
        )

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if self.training:
            return self._fine_tuning_loss(batched_inputs)
        return [
            (self._segment if self.region_features else self._detect)(i) for i in batched_inputs
        ]

    def _fine_tuning_loss(self, batch: list[dict[str, Any]]) -> dict[str, Tensor]:
        boxes, labels = [], []
        for item in batch:
            truth = item["instances"].to("cpu")
            boxes.append(torch.cat([self.propose(item), truth.gt_boxes.tensor]))
            overlaps = pairwise_iou(Boxes(boxes[-1]), truth.gt_boxes)
            labels.append(fine_tuning_labels(overlaps, truth.gt_classes, self.num_classes))
        image_of = torch.repeat_interleave(torch.tensor([len(of_image) for of_image in boxes]))
        chosen = sample_windows(torch.cat(labels), self.num_classes, self.windows_per_batch)
        if not len(chosen):  # One window at no weight, so that every parameter has a gradient.
            windows = self.pixel_mean.new_zeros(1, 3, self.warp.size, self.warp.size)
            return {"loss_cls": self.cls_score(self.backbone(windows)["top"]).sum() * 0}
        chosen = chosen.sort().values
        picked = torch.cat(boxes)[chosen].to(self.device)
        parts = picked.split(image_of[chosen].bincount(minlength=len(batch)).tolist())
        windows = torch.cat(
            [
                self.warp(self.normalized(item["image"]), of_image)
                for item, of_image in zip(batch, parts, strict=True)
                if len(of_image)
            ]
        )
        mirrored = torch.rand(len(windows), 1, 1, 1, device=self.device) < 0.5
        top = self.backbone(torch.where(mirrored, windows.flip(3), windows))["top"]
        wanted = torch.cat(labels)[chosen].to(self.device)
        return {"loss_cls": F.cross_entropy(self.cls_score(top), wanted)}

    def _scores(self, features: dict[str, Tensor]) -> Tensor:
        """(R, K) margins, or probabilities."""
        if self.use_svm:
            return self.margins(features[self.layer])
        return self.cls_score(features["top"]).float().softmax(1)[:, :-1]

    def _detect(self, item: dict[str, Any]) -> dict[str, Instances]:
        proposals, size = self.propose(item).to(self.device), tuple(item["image"].shape[1:])
        chunks = [
            (self._scores(x), self.regressor(x["pool5"])) for x in self.features(item, proposals)
        ]
        scores, deltas = (torch.cat(column) for column in zip(*chunks, strict=True))
        scores, rows = scores.topk(min(_BEST_OF_A_CLASS, len(scores)), dim=0)
        classes = torch.arange(self.num_classes, device=self.device).expand_as(rows)
        passing = scores > self.test_score_thresh
        scores, rows, classes = scores[passing], rows[passing], classes[passing]
        boxes = Boxes(proposals[rows])
        if self.regress_boxes:
            for_class = deltas.unflatten(1, (-1, 4))[rows, classes]
            boxes = Boxes(BOX_CODER.apply_deltas(for_class, boxes.tensor))
        boxes.clip(size)
        kept = batched_nms(boxes.tensor, scores, classes, self.nms_thresh)
        found = Instances(size, pred_boxes=boxes, scores=scores, pred_classes=classes)
        original = item.get("height", size[0]), item.get("width", size[1])
        return {
            "instances": detector_postprocess(found[kept[: self.test_topk_per_image]], *original)
        }

    def margins(self, features: Tensor) -> Tensor:
        """(R, K). A class without an SVM scores minus infinity."""
        if not self.svm.fitted.any():
            raise ValueError("This classic R-CNN has no SVM yet; finish its run with --resume")
        return self.svm(features).masked_fill(~self.svm.fitted, -torch.inf)

    def _segment(self, item: dict[str, Any]) -> dict[str, Tensor]:
        masks, size = self.region_masks(item), tuple(item["image"].shape[1:])
        regions, classes, scores = best_regions(
            self.margins(self.describe_regions(item, masks)).cpu().numpy()
        )
        count = chosen_count(scores, float(self.background_threshold))
        painted = [(int(classes[i]), masks[regions[i]]) for i in reversed(range(count))]
        labels = torch.from_numpy(paint(np.zeros(size, np.int64), painted))
        votes = (labels == torch.arange(self.num_classes)[:, None, None]).float()
        original = item.get("height", size[0]), item.get("width", size[1])
        return {"sem_seg": sem_seg_postprocess(votes, size, *original)}
