"""The models that ``panet bench`` times, each run the way that its own users run it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
import torch
import torchvision
from detectron2 import model_zoo
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data.detection_utils import read_image as stock_read_image
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.layers import FrozenBatchNorm2d
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

from ..config import apply_overrides, load_config
from ..data.dataset import Record
from ..data.images import read_image
from ..data.mapper import RecordMapper
from ..engine.build import autocast, build_model
from ..engine.detections import detect, find_instances, model_input, to_detections
from ..engine.onnx_model import OnnxModel, is_onnx
from ..engine.step import TrainingStep, build_optimizer
from ..layers.rle import to_rle
from ..modeling.upgrade import without_panet
from ..weights.checkpoint import read_checkpoint
from ..weights.load import load_exactly
from .workload import Case, Stopwatch, fixed_boxes

__all__ = ["CONTENDERS", "make_contender"]

CONTENDERS = {
    "ours": "this model on the fast path",
    "plain": "the same weights on stock modules and torchvision's ROIAlign",
    "matched": "its matched Mask R-CNN on stock modules",
    "detectron2": "stock detectron2 Mask R-CNN R50-FPN",
    "torchvision": "torchvision's maskrcnn_resnet50_fpn",
    "tuned": "detectron2's Mask R-CNN R50-FPN on the fast path",
}
_STOCK_CONFIG = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
_IDLE_RATE = 1e-9  # Steps are really taken, but the weights stay put.


def make_contender(
    name: str, cfg: CfgNode, weights: str, case: Case
) -> Callable[[list[Record]], dict[str, float]]:
    """A function that runs one batch and returns the seconds of each stage."""
    torch.manual_seed(0)
    if is_onnx(weights):
        if name == "ours":
            return _Exported(weights, case)
        weights = ""
    if name == "torchvision":
        return _Torchvision(cfg.MODEL.DEVICE, case)
    if name in ("detectron2", "tuned"):
        own, cfg = cfg, load_config(model_zoo.get_config_file(_STOCK_CONFIG))
        cfg.MODEL.DEVICE, cfg.SPEED, cfg.INPUT.MASK_FORMAT = (
            own.MODEL.DEVICE,
            own.SPEED,
            own.INPUT.MASK_FORMAT,
        )
    cfg = without_panet(cfg) if name == "matched" else cfg.clone()
    if name not in ("ours", "tuned"):
        plain = {
            "SPEED.ACCELERATE": False,
            "SPEED.PRECISION": "float32",
            "INPUT.MASK_FORMAT": "polygon",
        }
        apply_overrides(cfg, plain)
    return _Detectron2(cfg, weights if name in ("ours", "plain") else "", case)


def _keep_in_range(model: nn.Module, gain: float) -> None:
    """Random weights under frozen BN overflow, and denormal gradients would then skew the times."""
    frozen = FrozenBatchNorm2d | torchvision.ops.FrozenBatchNorm2d
    norms = [module for module in model.modules() if isinstance(module, frozen)]
    for norm in norms:
        norm.weight.fill_(0.8 * (gain if norm is norms[0] else 1))


class _Contender:
    def __init__(self, device: str, case: Case) -> None:
        self.device, self.case, self.clock = device, case, Stopwatch(device.startswith("cuda"))
        self.records: list[Record] = []

    def __call__(self, records: list[Record]) -> dict[str, float]:
        self.records = records
        self.clock.reset()
        if self.case.training:
            with EventStorage():
                self.train()
            self.clock.lap("optimizer")
        else:
            with torch.no_grad():
                self.infer()
            self.clock.lap("paste")
        return dict(self.clock.seconds)

    def boxes(self, sizes: list[tuple[int, int]], count: int) -> list[Tensor]:
        boxes = [
            fixed_boxes(r, size, count).to(self.device)
            for r, size in zip(self.records, sizes, strict=True)
        ]
        self.clock.lap("ignored")
        return boxes

    def lap_after(self, module: nn.Module, stage: str) -> None:
        module.register_forward_hook(lambda *_: self.clock.lap(stage))

    def train(self) -> None:
        raise NotImplementedError

    def infer(self) -> None:
        raise NotImplementedError


class _Detectron2(_Contender):
    def __init__(self, cfg: CfgNode, weights: str, case: Case) -> None:
        super().__init__(cfg.MODEL.DEVICE, case)
        if cfg.MODEL.META_ARCHITECTURE != "GeneralizedRCNN":
            raise ValueError(
                f"Only GeneralizedRCNN can be given fixed work, not {cfg.MODEL.META_ARCHITECTURE}"
            )
        cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST = case.size
        cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN = case.size[:1] * 2, case.size[1]
        cfg.INPUT.RANDOM_FLIP, cfg.INPUT.CROP.ENABLED = "none", False
        cfg.INPUT.LARGE_SCALE_JITTER.ENABLED = False
        cfg.SOLVER.BASE_LR, cfg.SOLVER.ACCUMULATION_STEPS = _IDLE_RATE, 1
        self.cfg, self.fast = cfg, cfg.SPEED.ACCELERATE
        model: Any = build_model(cfg).train(case.training)
        self.model = model
        if weights:
            load_exactly(model, read_checkpoint(weights))
        else:
            _keep_in_range(model, cfg.MODEL.PIXEL_STD[0] / 58)
        self.mapper = (RecordMapper if self.fast else DatasetMapper)(cfg, is_train=True)
        self.lap_after(model.backbone, "backbone")
        self.lap_after(model.proposal_generator, "rpn")
        self.lap_after(model.roi_heads, "heads" if case.training else "mask")
        model.proposal_generator.register_forward_hook(self._fix_proposals)
        if case.training:
            self.step = TrainingStep(cfg, model, build_optimizer(cfg, model))
            self.step.optimizer.register_step_pre_hook(lambda *_: self.clock.lap("backward"))
        else:
            self._mask_stage = model.roi_heads.forward_with_given_boxes
            model.roi_heads.forward_with_given_boxes = self._fix_detections

    def _fix_proposals(self, _: nn.Module, inputs: tuple, output: tuple) -> tuple:
        sizes = inputs[0].image_sizes
        proposals = [
            Instances(size, proposal_boxes=Boxes(boxes), objectness_logits=boxes[:, 0] * 0)
            for size, boxes in zip(sizes, self.boxes(sizes, self.case.proposals), strict=True)
        ]
        return proposals, output[1]

    def _fix_detections(self, features: dict, found: list[Instances]) -> list[Instances]:
        self.clock.lap("box")
        sizes = [instances.image_size for instances in found]
        classes = (
            torch.arange(self.case.detections, device=self.device)
            % self.cfg.MODEL.ROI_HEADS.NUM_CLASSES
        )
        fixed = [
            Instances(
                size, pred_boxes=Boxes(boxes), scores=boxes[:, 0] * 0 + 1, pred_classes=classes
            )
            for size, boxes in zip(sizes, self.boxes(sizes, self.case.detections), strict=True)
        ]
        results = self._mask_stage(features, fixed)
        for instances in results:  # Random weights give noise, which no real mask looks like.
            if instances.has("pred_masks"):
                instances.pred_masks = _disc_like(instances.pred_masks)
        return results

    def train(self) -> None:
        count, batch = self.cfg.MODEL.ROI_HEADS.NUM_CLASSES, []
        for record in self.records:
            objects = [
                {**a, "category_id": a["category_id"] % count} for a in record["annotations"]
            ]
            if any(isinstance(a.get("segmentation"), dict) and not a["iscrowd"] for a in objects):
                self.mapper.instance_mask_format = "bitmask"
            batch.append(self.mapper({**record, "annotations": objects}))
        self.clock.lap("read")
        self.step(batch, 0)

    def infer(self) -> None:
        paths = [record["file_name"] for record in self.records]
        images = [
            read_image(path) if self.fast else stock_read_image(path, "BGR") for path in paths
        ]
        inputs = [model_input(self.cfg, image) for image in images]
        self.clock.lap("read")
        if self.fast:
            detect(self.model, self.cfg, inputs)
            return
        with autocast(self.cfg, training=False):
            for output in self.model(inputs):
                instances_to_coco_json(output["instances"].to("cpu"), 0)


class _Exported(_Contender):
    def __init__(self, path: str, case: Case) -> None:
        super().__init__("cpu", case)
        self.model = OnnxModel(path)

    def infer(self) -> None:
        cfg = self.model.card.cfg
        inputs = [model_input(cfg, read_image(record["file_name"])) for record in self.records]
        self.clock.lap("read")
        found = find_instances(self.model, cfg, inputs)
        self.clock.lap("whole graph")
        for instances in found:
            to_detections(instances)


def _disc_like(grids: Tensor) -> Tensor:
    steps = torch.linspace(-1, 1, grids.shape[-1], device=grids.device)
    return (10 * (1 - steps**2 - steps[:, None] ** 2)).sigmoid().expand(grids.shape).contiguous()


class _Torchvision(_Contender):
    def __init__(self, device: str, case: Case) -> None:
        super().__init__(device, case)
        # What maskrcnn_resnet50_fpn builds around its weights: frozen BN and a frozen first stage.
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
        model = self.model = MaskRCNN(backbone, 91, min_size=case.size[0], max_size=case.size[1])
        model.to(device).train(case.training)
        _keep_in_range(model, 1)
        self.optimizer = torch.optim.SGD(model.parameters(), _IDLE_RATE, 0.9, weight_decay=1e-4)
        self.lap_after(model.transform, "read")
        self.lap_after(model.backbone, "backbone")
        self.lap_after(model.rpn, "rpn")
        self.lap_after(model.roi_heads, "heads" if case.training else "mask")
        model.rpn.register_forward_hook(
            lambda _, inputs, output: (
                self.boxes(inputs[0].image_sizes, self.case.proposals),
                output[1],
            )
        )
        model.roi_heads.mask_predictor.register_forward_hook(
            lambda _, __, logits: (
                None if case.training else logits.copy_(_disc_like(logits[:1, :1]).logit())
            )
        )
        self._select = model.roi_heads.postprocess_detections
        model.roi_heads.postprocess_detections = self._fix_detections

    def _fix_detections(self, *arguments: Any) -> tuple[list[Tensor], ...]:
        self._select(*arguments)
        self.clock.lap("box")
        boxes = self.boxes(arguments[-1], self.case.detections)
        ones = [torch.ones(self.case.detections, device=self.device)] * len(boxes)
        return boxes, ones, [scores.long() for scores in ones]

    def _images(self) -> list[Tensor]:
        images = (stock_read_image(record["file_name"], "RGB") for record in self.records)
        return [to_tensor(image.copy()).to(self.device) for image in images]

    def train(self) -> None:
        targets = []
        for record in self.records:
            objects = [a for a in record["annotations"] if not a["iscrowd"]]
            rles = [to_rle(a["segmentation"], record["height"], record["width"]) for a in objects]
            target = {
                "boxes": torch.tensor([a["bbox"] for a in objects], dtype=torch.float32),
                "labels": torch.tensor([a["category_id"] % 90 + 1 for a in objects]),
                "masks": torch.from_numpy(mask_util.decode(rles)).permute(2, 0, 1).contiguous(),  # type: ignore[arg-type]
            }
            targets.append({key: value.to(self.device) for key, value in target.items()})
        self.optimizer.zero_grad()
        sum(self.model(self._images(), targets).values()).backward()
        self.clock.lap("backward")
        self.optimizer.step()

    def infer(self) -> None:
        for output in self.model(self._images()):
            for mask in (output["masks"][:, 0] > 0.5).cpu().numpy():
                mask_util.encode(np.asfortranarray(mask, np.uint8))
