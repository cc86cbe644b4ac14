"""detectron2 models of each family, given the same work whatever their weights find."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data.detection_utils import read_image as stock_read_image
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ...data.images import read_image
from ...data.mapper import RecordMapper
from ...fast.precision import autocast
from ...inference.build import build_model
from ...inference.detections import detect, model_input
from ...modeling.families import family_of
from ...training.step import TrainingStep, build_optimizer
from ...weights.checkpoint import read_checkpoint
from ...weights.load import load_exactly
from ..references import use_direct_form
from ..workload import Case, fixed_boxes
from .base import IDLE_RATE, Contender, disc_like, keep_in_range

__all__ = ["BY_FAMILY"]

_CANDIDATES_A_DETECTION = 5


class Detectron2(Contender):
    def __init__(self, cfg: CfgNode, weights: str, case: Case) -> None:
        super().__init__(cfg.MODEL.DEVICE, case)
        cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST = case.size
        cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN = case.size[:1] * 2, case.size[1]
        cfg.INPUT.RANDOM_FLIP, cfg.INPUT.CROP.ENABLED = "none", False
        cfg.INPUT.LARGE_SCALE_JITTER.ENABLED = False
        cfg.SOLVER.BASE_LR, cfg.SOLVER.ACCUMULATION_STEPS = IDLE_RATE, 1
        self.cfg, self.fast = cfg, cfg.SPEED.ACCELERATE
        model: Any = build_model(cfg).train(case.training)
        self.model = model if self.fast else use_direct_form(model)
        if weights:
            load_exactly(model, read_checkpoint(weights))
        else:
            keep_in_range(model, cfg.MODEL.PIXEL_STD[0] / 58)
        self.stock = not self.fast and cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
        self.mapper = (DatasetMapper if self.stock else RecordMapper)(cfg, is_train=True)
        self.instrument(model)
        if case.training:
            self.step = TrainingStep(cfg, model, build_optimizer(cfg, model))
            self.step.optimizer.register_step_pre_hook(lambda *_: self.clock.lap("backward"))

    def instrument(self, model: Any) -> None:
        """Mark the ends of the stages, and fix the work."""
        self.lap_after(model.backbone, "backbone")
        self.lap_after(model, "head")

    def train(self) -> None:
        count, batch = attrgetter(family_of(self.cfg).classes_key)(self.cfg), []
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
        if not self.stock:
            detect(self.model, self.cfg, inputs)
            return
        with autocast(self.cfg, training=False):
            for output in self.model(inputs):
                instances_to_coco_json(output["instances"].to("cpu"), 0)


class _RCNN(Detectron2):
    def instrument(self, model: Any) -> None:
        if self.cfg.MODEL.META_ARCHITECTURE != "GeneralizedRCNN":
            raise ValueError(f"A {self.cfg.MODEL.META_ARCHITECTURE} cannot be given fixed work")
        self.lap_after(model.backbone, "backbone")
        self.lap_after(model.proposal_generator, "rpn")
        self.lap_after(model.roi_heads, "heads" if self.case.training else "mask")
        model.proposal_generator.register_forward_hook(self._fix_proposals)
        if not self.case.training:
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
                instances.pred_masks = disc_like(instances.pred_masks)
        return results


class _SOLO(Detectron2):
    """Five candidates a detection, spread over all levels, each with a disc for its mask."""

    def instrument(self, model: Any) -> None:
        super().instrument(model)
        if not self.case.training:
            model.use_point_nms, model.test_topk_per_image = False, self.case.detections
            model.head.register_forward_hook(self._fix_scores)
            self._masks, model.head.masks = model.head.masks, self._fix_masks

    def _fix_scores(self, _: nn.Module, __: tuple, levels: list[Tensor]) -> None:
        cells = sum(logits[0, 0].numel() for logits in levels)
        step = max(cells // (_CANDIDATES_A_DETECTION * self.case.detections), 1)
        for logits in levels:
            chosen = torch.arange(0, logits[0, 0].numel(), step, device=self.device)
            rows, columns = chosen // logits.shape[3], chosen % logits.shape[3]
            logits.fill_(-10)[0, chosen % logits.shape[1], rows, columns] = (chosen % 97) / 50
        self.clock.lap("classes")

    def _fix_masks(self, *arguments: Any) -> Iterator[Tensor]:
        for soft in self._masks(*arguments):
            self.clock.lap("masks")
            boxes = fixed_boxes(self.records[0], soft.shape[1:], len(soft)).long().tolist()
            for mask, (x0, y0, x1, y1) in zip(soft.zero_(), boxes, strict=True):
                side = max(min(x1 - x0, y1 - y0), 1)
                patch = mask[y0 : y0 + side, x0 : x0 + side]
                patch.copy_(disc_like(mask.new_empty(side, side))[: len(patch), : patch.shape[1]])
            self.clock.lap("ignored")
            yield soft


class _Segmentor(Detectron2):
    def instrument(self, model: Any) -> None:
        super().instrument(model)
        for name in ("context", "texture"):
            if module := getattr(model.sem_seg_head, name, None):
                self.lap_after(module, name)


class _ClassicRCNN(Detectron2):
    """Selective search is left out: its results are cached, and no model's own work."""

    def instrument(self, model: Any) -> None:
        count = self.cfg.MODEL.CLASSIC_RCNN.PROPOSALS.TOPK
        model.svm.fitted.fill_(True)
        model.propose = lambda item: fixed_boxes(self.records[0], item["image"].shape[1:], count)
        model.backbone.register_forward_pre_hook(lambda *_: self.clock.lap("warp and scores"))
        self.lap_after(model.backbone, "cnn")
        self.lap_after(model, "warp and scores")


BY_FAMILY = {"R-CNN": _RCNN, "SOLO": _SOLO, "semantic": _Segmentor, "classic R-CNN": _ClassicRCNN}
