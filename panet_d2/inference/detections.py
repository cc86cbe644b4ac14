"""The steps for one batch: from pixels to a model's input, through the model, to plain records."""

from contextlib import suppress
from typing import Any, NotRequired, TypedDict

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import nn

from ..config import on_gpu
from ..data.augment import ResizeToFit
from ..data.channels import select_channels
from ..data.mapper import to_model_format
from ..fast.precision import autocast
from ..fast.rcnn import FastGeneralizedRCNN
from ..layers.stand_ins import stock_type
from ..masks.paste import paste_as_rle, rles_from_edges
from ..masks.rle import Rle, from_bitmap, from_label_map
from . import device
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
    track: NotRequired[int]  # the same for one object in all frames, from 1


def model_channels(cfg: CfgNode, pixels: np.ndarray, file_name: str | None = None) -> np.ndarray:
    return select_channels(pixels, cfg.INPUT.CHANNELS, len(cfg.MODEL.PIXEL_MEAN), file_name)


def model_input(
    cfg: CfgNode, pixels: np.ndarray, file_name: str | None = None, *, for_run_model: bool = False
) -> dict[str, Any]:
    """An image as it is read, at the test size and as detectron2's models take it.

    Args:
        for_run_model: leave the resizing to :func:`run_model`, if that has a GPU for it.
    """
    pixels = model_channels(cfg, pixels, file_name)
    height, width = size = pixels.shape[:2]
    item: dict[str, Any] = {"height": height, "width": width}
    if not cfg.TEST.AUG.ENABLED:  # That makes its own sizes from the original.
        if short := cfg.INPUT.MIN_SIZE_TEST:
            resize = ResizeToFit([short, short], cfg.INPUT.MAX_SIZE_TEST).get_transform(pixels)
            size = resize.new_h, resize.new_w
        if for_run_model and on_gpu(cfg) and device.can_resize((height, width), size):
            item["resize_to"] = size
        else:
            pixels = device.resized_on_host(pixels, size)
    item["image"] = to_model_format(pixels, cfg.INPUT.FORMAT)
    return item | ({"file_name": file_name} if file_name else {})


@torch.no_grad()
def run_model(model: Any, cfg: CfgNode, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The model's outputs in each image's own coordinates, with the instances on the CPU.

    An R-CNN's masks are not pasted into full-size bitmaps. They stay as its mask head made them,
    (R, M, M) probabilities inside each box, in the field ``mask_grids``.
    """
    place = torch.device(cfg.MODEL.DEVICE)
    inputs = [device.uploaded(item, place) for item in inputs]
    with autocast(cfg, training=False):
        if cfg.TEST.AUG.ENABLED:
            return device.on_host(PANetWithTTA(cfg, model)(inputs), place)
        if stock_type(model) is not GeneralizedRCNN:
            return device.on_host(model(inputs), place)
        found = _rcnn_instances(model, inputs)
    sizes = [(item["height"], item["width"]) for item in inputs]
    for instances in found:
        if instances.has("pred_masks"):
            instances.mask_grids = instances.get_fields().pop("pred_masks")[:, 0].float()
    if on_gpu(cfg):
        device.add_mask_edges(found, sizes)
    outputs = device.on_host([{"instances": instances} for instances in found], place)
    return [
        {"instances": detector_postprocess(output["instances"], *size)}
        for output, size in zip(outputs, sizes, strict=True)
    ]


def _rcnn_instances(model: Any, inputs: list[dict[str, Any]]) -> list[Instances]:
    """At the inputs' sizes. Those with empty boxes are padding, which is dropped on the host."""
    if isinstance(model, FastGeneralizedRCNN) and model.pads():
        # ``inference`` would wait to learn the counts. If this fails, it finds out why.
        with suppress(Exception):
            found = model.padded_detections(inputs)
            places = torch.arange(found.boxes.shape[1], device=found.boxes.device)
            boxes = found.boxes.where((places < found.counts[:, None])[..., None], 0)
            fields = {"scores": found.scores, "pred_classes": found.classes}
            fields |= {} if found.masks is None else {"pred_masks": found.masks[:, :, None]}
            return [
                Instances(
                    tuple(item["image"].shape[1:]),
                    pred_boxes=Boxes(boxes[number]),
                    **{name: values[number] for name, values in fields.items()},
                )
                for number, item in enumerate(inputs)
            ]
    return model.inference(inputs, do_postprocess=False)


def class_areas(labels: np.ndarray) -> list[Detection]:
    """A label map as one record for each class in it, which is COCO's format for stuff."""
    areas: list[Detection] = []
    for index, rle in from_label_map(labels):
        box = mask_util.toBbox(rle).tolist()  # type: ignore[call-overload]
        areas.append({"class_index": index, "score": 1.0, "bbox": box, "segmentation": rle})
    return areas


def to_detections(output: dict[str, Any]) -> list[Detection]:
    """One of :func:`run_model`'s outputs as records. What it held only for this is taken out."""
    if "instances" not in output:
        return class_areas(output.pop("labels").numpy()) if "labels" in output else []
    instances, size = output["instances"], output["instances"].image_size
    boxes = instances.pred_boxes.tensor.numpy()
    detections: list[Detection] = [
        {"class_index": index, "score": score, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for index, score, (x0, y0, x1, y1) in zip(
            instances.pred_classes.tolist(), instances.scores.tolist(), boxes.tolist(), strict=True
        )
    ]
    rles = []
    if instances.has("mask_edges"):
        edges = instances.get_fields().pop("mask_edges").numpy()
        rles = rles_from_edges(edges, instances.mask_grids.numpy(), boxes, *size)
    elif instances.has("mask_grids"):
        rles = paste_as_rle(instances.mask_grids.numpy(), boxes, *size)
    elif instances.has("pred_masks"):
        rles = [from_bitmap(mask) for mask in instances.pred_masks.numpy()]
    for number, detection in enumerate(detections):
        if rles:
            detection["segmentation"] = rles[number]
        if instances.has("pred_keypoints"):
            points = instances.pred_keypoints[number].numpy() - [0.5, 0.5, 0]
            detection["keypoints"] = points.ravel().tolist()
    return detections


def detect(model: nn.Module, cfg: CfgNode, inputs: list[dict[str, Any]]) -> list[list[Detection]]:
    """The records for a batch of :func:`model_input`, exactly as given: for timing the steps."""
    return [to_detections(output) for output in run_model(model, cfg, inputs)]
