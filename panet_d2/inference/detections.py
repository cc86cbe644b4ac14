"""The steps for one batch: from pixels to a model's input, through the model, to plain records."""

from typing import Any, NotRequired, TypedDict

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from torch import nn

from ..data.augment import ResizeToFit
from ..data.channels import in_threes, select_channels
from ..data.mapper import to_model_format
from ..fast.precision import autocast
from ..masks.paste import paste_as_rle
from ..masks.rle import Rle, from_bitmap, from_label_map
from .tta import PANetWithTTA

__all__ = [
    "Detection",
    "class_areas",
    "detect",
    "model_channels",
    "model_input",
    "run_model",
    "to_detections",
]


class Detection(TypedDict):
    """One object in COCO's results format, less the ids, which belong to a dataset."""

    class_index: int
    score: float
    bbox: list[float]  # x, y, width, height
    segmentation: NotRequired[Rle]
    keypoints: NotRequired[list[float]]


def model_channels(cfg: CfgNode, pixels: np.ndarray, file_name: str | None = None) -> np.ndarray:
    return select_channels(pixels, cfg.INPUT.CHANNELS, len(cfg.MODEL.PIXEL_MEAN), file_name)


def model_input(cfg: CfgNode, pixels: np.ndarray, file_name: str | None = None) -> dict[str, Any]:
    """An image as it is read, at the test size and as detectron2's models take it."""
    pixels = model_channels(cfg, pixels, file_name)
    # Test-time augmentation makes its own sizes from the original.
    short = 0 if cfg.TEST.AUG.ENABLED else cfg.INPUT.MIN_SIZE_TEST
    resize = ResizeToFit([short, short], cfg.INPUT.MAX_SIZE_TEST).get_transform(pixels)
    image = to_model_format(in_threes(resize.apply_image, pixels), cfg.INPUT.FORMAT)
    item = {"image": image, "height": len(pixels), "width": pixels.shape[1]}
    return item | ({"file_name": file_name} if file_name else {})


@torch.no_grad()
def run_model(model: Any, cfg: CfgNode, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The model's outputs in each image's own coordinates.

    An R-CNN's masks are not pasted into full-size bitmaps. They stay as its mask head made them,
    (R, M, M) probabilities inside each box, in the field ``mask_grids``.
    """
    with autocast(cfg, training=False):
        if cfg.TEST.AUG.ENABLED:
            return PANetWithTTA(cfg, model)(inputs)
        if type(model) is not GeneralizedRCNN:
            return model(inputs)
        found = model.inference(inputs, do_postprocess=False)
    for instances in found:
        if instances.has("pred_masks"):
            instances.mask_grids = instances.get_fields().pop("pred_masks")[:, 0].float()
    return [
        {"instances": detector_postprocess(instances, item["height"], item["width"])}
        for instances, item in zip(found, inputs, strict=True)
    ]


def class_areas(labels: np.ndarray) -> list[Detection]:
    """A label map as one record for each class in it, which is COCO's format for stuff."""
    areas: list[Detection] = []
    for index, rle in from_label_map(labels):
        box = mask_util.toBbox(rle).tolist()  # type: ignore[call-overload]
        areas.append({"class_index": index, "score": 1.0, "bbox": box, "segmentation": rle})
    return areas


def _label_map(output: dict[str, Any]) -> np.ndarray:
    # On the CPU, ``max`` finds the index several times faster than ``argmax``.
    return output["sem_seg"].max(0).indices.to(torch.int16).cpu().numpy()


def to_detections(output: dict[str, Any]) -> list[Detection]:
    if "instances" not in output:
        return class_areas(_label_map(output))
    instances, size = output["instances"].to("cpu"), output["instances"].image_size
    boxes = instances.pred_boxes.tensor.float().numpy()
    detections: list[Detection] = [
        {"class_index": index, "score": score, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for index, score, (x0, y0, x1, y1) in zip(
            instances.pred_classes.tolist(), instances.scores.tolist(), boxes.tolist(), strict=True
        )
    ]
    rles = []
    if instances.has("mask_grids"):
        rles = paste_as_rle(instances.mask_grids.numpy(), boxes, *size)
    elif instances.has("pred_masks"):
        rles = [from_bitmap(mask) for mask in instances.pred_masks.numpy()]
    for number, detection in enumerate(detections):
        if rles:
            detection["segmentation"] = rles[number]
        if instances.has("pred_keypoints"):
            points = instances.pred_keypoints[number].float().numpy() - [0.5, 0.5, 0]
            detection["keypoints"] = points.ravel().tolist()
    return detections


def detect(model: nn.Module, cfg: CfgNode, inputs: list[dict[str, Any]]) -> list[list[Detection]]:
    """The records for a batch of :func:`model_input`, exactly as given: for timing the steps."""
    return [to_detections(output) for output in run_model(model, cfg, inputs)]
