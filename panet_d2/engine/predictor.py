"""A trained model, from one file, as a function of images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data.catalog import Metadata
from detectron2.layers import paste_masks_in_image
from detectron2.structures import Boxes, Instances
from PIL import Image, ImageOps
from torch import Tensor

from ..config import parse_overrides
from ..data.images import pil_to_bgr, read_image, to_8_bit
from ..data.semantic import predicted_map
from ..layers.paste_masks import paste_as_rle
from ..layers.rle import Rle, crop
from ..modeling.families import family_of
from .build import load_model
from .detections import Detection, detect, detect_tiled, model_input, run_model

__all__ = ["Predictor"]

Picture = str | os.PathLike | np.ndarray | Image.Image


class Predictor:
    """Like detectron2's ``DefaultPredictor``, but from a checkpoint, run folder or ONNX file.

    Args:
        overrides: ``KEY VALUE`` pairs, such as ``["MODEL.DEVICE", "cpu"]``.
        cfg: the config of a checkpoint that another tool wrote.
        threshold: the lowest score to keep.

    Attributes:
        model: the detectron2 model.
        classes: the name for each value of ``pred_classes``.
        metadata: for detectron2's ``Visualizer``.
    """

    def __init__(
        self,
        model: str | Path,
        overrides: Sequence[Any] = (),
        *,
        cfg: CfgNode | None = None,
        threshold: float | None = None,
    ) -> None:
        self.model, self.card = load_model(
            model, parse_overrides(overrides), cfg=cfg, threshold=threshold
        )
        self.cfg, self.classes = self.card.cfg, self.card.classes
        self.metadata = Metadata(thing_classes=self.classes, stuff_classes=self.classes)
        self.family = family_of(self.cfg)

    def __call__(self, image: Picture | Sequence[Picture]) -> Any:
        """``{"instances": Instances}`` in the image's own coordinates; a list for a list.

        A semantic model gives ``{"sem_seg": (K, H, W) scores}``.
        An image is a path, a PIL image, or an array: (H, W, 3) BGR, (H, W, 4) BGRA or (H, W) grey.
        """
        if not isinstance(image, Picture):
            return [self(one) for one in image]
        bgr = _as_bgr(image)
        size = bgr.shape[:2]
        if self.cfg.TEST.TILE.SIZE:
            found = self.detect(bgr)
            if not self.family.semantic:
                return {"instances": _as_instances(found, size, self.cfg)}
            votes = torch.zeros(len(self.classes), *size, dtype=torch.uint8)
            labels = torch.from_numpy(predicted_map(found, size, len(self.classes)))
            return {"sem_seg": votes.scatter_(0, labels[None].long(), 1)}
        (output,) = run_model(self.model, self.cfg, [model_input(self.cfg, bgr, _name(image))])
        instances = output.get("instances", Instances(size))
        if instances.has("mask_grids"):
            grids, boxes = instances.get_fields().pop("mask_grids"), instances.pred_boxes.tensor
            if grids.is_cpu:
                instances.pred_masks = _bitmaps(
                    paste_as_rle(grids.numpy(), boxes.numpy(), *size), size
                )
            else:
                instances.pred_masks = paste_masks_in_image(grids, boxes, size).bool()
        return output

    def detect(self, image: Picture, file_name: str | None = None) -> list[Detection]:
        """The same results as plain records with RLE masks, which stay small on any image."""
        cfg, bgr = self.cfg, _as_bgr(image)
        if cfg.TEST.TILE.SIZE:
            return detect_tiled(self.model, cfg, bgr, cfg.INPUT.FORMAT)
        return detect(self.model, cfg, [model_input(cfg, bgr, _name(image) or file_name)])[0]


def _name(image: Picture) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike) else None


def _as_bgr(image: Picture) -> np.ndarray:
    if isinstance(image, Image.Image):
        return pil_to_bgr(ImageOps.exif_transpose(image))
    if not isinstance(image, np.ndarray):
        return read_image(Path(image))
    if not image.size or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"An image must be (H, W) or (H, W, 1, 3 or 4), not {image.shape}")
    pixels = to_8_bit(np.atleast_3d(image)[..., :3])
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def _as_instances(detections: list[Detection], size: tuple[int, ...], cfg: CfgNode) -> Instances:
    boxes = torch.tensor([d["bbox"] for d in detections]).view(-1, 4)
    instances = Instances(size, pred_boxes=Boxes(boxes + F.pad(boxes[:, :2], (2, 0))))
    instances.scores = torch.tensor([d["score"] for d in detections])
    instances.pred_classes = torch.tensor([d["class_index"] for d in detections], dtype=torch.long)
    if cfg.MODEL.MASK_ON:
        instances.pred_masks = _bitmaps([d["segmentation"] for d in detections], size)
    if cfg.MODEL.KEYPOINT_ON:
        points = torch.tensor([d["keypoints"] for d in detections])
        shape = len(detections), cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS, 3
        instances.pred_keypoints = points.view(shape) + torch.tensor([0.5, 0.5, 0])
    return instances


def _bitmaps(rles: list[Rle], size: tuple[int, ...]) -> Tensor:
    # numpy's zeros take memory only where they are written to.
    bitmaps = np.zeros((len(rles), *size), bool)
    for bitmap, rle in zip(bitmaps, rles, strict=True):
        patch, left, top = crop(rle)
        bitmap[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return torch.from_numpy(bitmaps)
