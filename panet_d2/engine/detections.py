"""Running a model, and turning what it finds into plain records."""

from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import Instances
from torch import nn

from ..data.mapper import to_model_format
from ..layers.paste_masks import paste_as_rle
from ..layers.rle import Rle, from_bitmap
from .build import autocast
from .tta import PANetWithTTA

__all__ = ["Detection", "detect", "find_instances", "model_input", "to_detections"]


class Detection(TypedDict):
    """One object in COCO's results format, less the ids, which belong to a dataset."""

    class_index: int
    score: float
    bbox: list[float]  # x, y, width, height
    segmentation: NotRequired[Rle]
    keypoints: NotRequired[list[float]]


def model_input(cfg: CfgNode, bgr: np.ndarray) -> dict[str, Any]:
    """An (H, W, 3) image at the test size, as detectron2's models take it."""
    short, long = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    resize = T.ResizeShortestEdge([short, short], long).get_transform(bgr)
    resized = bgr if cfg.TEST.AUG.ENABLED else resize.apply_image(bgr)  # That does its own.
    image = to_model_format(resized, cfg.INPUT.FORMAT)
    return {"image": image, "height": bgr.shape[0], "width": bgr.shape[1]}


@torch.no_grad()
def find_instances(model: Any, cfg: CfgNode, inputs: list[dict[str, Any]]) -> list[Instances]:
    """Instances in the images' own coordinates. R-CNN masks stay unpasted, as ``mask_grids``."""
    with autocast(cfg, training=False):
        if cfg.TEST.AUG.ENABLED:
            return [output["instances"] for output in PANetWithTTA(cfg, model)(inputs)]
        if type(model) is not GeneralizedRCNN:
            return [output["instances"] for output in model(inputs)]
        found = model.inference(inputs, do_postprocess=False)
    for instances in found:
        if instances.has("pred_masks"):
            instances.mask_grids = instances.get_fields().pop("pred_masks")[:, 0].float()
    return [
        detector_postprocess(f, i["height"], i["width"]) for f, i in zip(found, inputs, strict=True)
    ]


def to_detections(instances: Instances) -> list[Detection]:
    instances, size = instances.to("cpu"), instances.image_size
    boxes = instances.pred_boxes.tensor.numpy()
    detections: list[Detection] = [
        {"class_index": index, "score": score, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for index, score, (x0, y0, x1, y1) in zip(
            instances.pred_classes.tolist(), instances.scores.tolist(), boxes.tolist(), strict=True
        )
    ]
    for number, detection in enumerate(detections):
        if instances.has("mask_grids"):
            grid = instances.mask_grids[number].numpy()
            detection["segmentation"] = paste_as_rle(grid, boxes[number], *size)
        elif instances.has("pred_masks"):
            detection["segmentation"] = from_bitmap(instances.pred_masks[number].numpy())
        if instances.has("pred_keypoints"):
            points = instances.pred_keypoints[number].numpy() - [0.5, 0.5, 0]
            detection["keypoints"] = points.ravel().tolist()
    return detections


def detect(model: nn.Module, cfg: CfgNode, inputs: list[dict[str, Any]]) -> list[list[Detection]]:
    return [to_detections(instances) for instances in find_instances(model, cfg, inputs)]
