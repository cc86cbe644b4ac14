"""Running a model, and turning what it finds into plain records."""

from typing import Any, NotRequired, TypedDict

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from torch import nn

from ..data.augment import ResizeToFit
from ..data.channels import in_threes, select_channels
from ..data.mapper import resizes_later, to_model_format
from ..fast.precision import autocast
from ..masks.paste import paste_as_rle
from ..masks.rle import Rle, from_bitmap, from_label_map
from ..modeling.families import family_of
from .tiling import detect_in_tiles, label_in_tiles
from .tta import PANetWithTTA

__all__ = [
    "Detection",
    "detect",
    "detect_tiled",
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


def model_input(cfg: CfgNode, bgr: np.ndarray, file_name: str | None = None) -> dict[str, Any]:
    """An image as it is read, at the test size and as detectron2's models take it."""
    item = _as_input(
        cfg, model_channels(cfg, bgr, file_name), cfg.INPUT.FORMAT, resize=not resizes_later(cfg)
    )
    return item | ({"file_name": file_name} if file_name else {})


def _as_input(cfg: CfgNode, pixels: np.ndarray, order: str, *, resize: bool) -> dict[str, Any]:
    short, long = cfg.INPUT.MIN_SIZE_TEST * resize, cfg.INPUT.MAX_SIZE_TEST
    resized = in_threes(ResizeToFit([short, short], long).get_transform(pixels).apply_image, pixels)
    return {
        "image": to_model_format(resized, order),
        "height": len(pixels),
        "width": pixels.shape[1],
    }


@torch.no_grad()
def run_model(model: Any, cfg: CfgNode, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The model's own outputs, but that R-CNN masks stay unpasted, as ``mask_grids``."""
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
        {"instances": detector_postprocess(f, i["height"], i["width"])}
        for f, i in zip(found, inputs, strict=True)
    ]


def class_areas(labels: np.ndarray) -> list[Detection]:
    """A label map as one record for each class in it, which is COCO's format for stuff."""
    return [
        {
            "class_index": index,
            "score": 1.0,
            "bbox": mask_util.toBbox(rle).tolist(),
            "segmentation": rle,
        }  # type: ignore[call-overload]
        for index, rle in from_label_map(labels)
    ]


def _label_map(output: dict[str, Any]) -> np.ndarray:
    # On the CPU, ``max`` finds the index several times faster than ``argmax``.
    return output["sem_seg"].max(0).indices.to(torch.int16).cpu().numpy()


def to_detections(output: dict[str, Any]) -> list[Detection]:
    if "instances" not in output:
        return class_areas(_label_map(output))
    instances, size = output["instances"].to("cpu"), output["instances"].image_size
    boxes = instances.pred_boxes.tensor.numpy()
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
            points = instances.pred_keypoints[number].numpy() - [0.5, 0.5, 0]
            detection["keypoints"] = points.ravel().tolist()
    return detections


def detect_tiled(model: nn.Module, cfg: CfgNode, image: np.ndarray, order: str) -> list[Detection]:
    """The image is never copied whole. An ``order`` of "RGB" swaps each tile's channels."""

    def in_tile(pixels: np.ndarray) -> dict[str, Any]:
        item = _as_input(cfg, pixels, order, resize=not cfg.TEST.AUG.ENABLED)
        return run_model(model, cfg, [item])[0]

    tiling = image, cfg.TEST.TILE.SIZE, cfg.TEST.TILE.OVERLAP
    if family_of(cfg).semantic:
        return class_areas(label_in_tiles(lambda tile: _label_map(in_tile(tile)), *tiling))
    return detect_in_tiles(lambda tile: to_detections(in_tile(tile)), *tiling)


def detect(model: nn.Module, cfg: CfgNode, inputs: list[dict[str, Any]]) -> list[list[Detection]]:
    if cfg.TEST.TILE.SIZE:  # The channels are in the model's order already.
        images = (item["image"].permute(1, 2, 0).numpy() for item in inputs)
        return [detect_tiled(model, cfg, image, "BGR") for image in images]
    return [to_detections(output) for output in run_model(model, cfg, inputs)]
