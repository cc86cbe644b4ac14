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
from ..data.images import count_pages, pil_to_bgr, read_pages
from ..data.intensity import to_8_bit
from ..data.semantic import predicted_map
from ..masks.paste import paste_as_rle
from ..masks.rle import Rle, crop
from ..modeling.families import family_of
from .build import load_model
from .detections import Detection, detect, detect_tiled, model_channels, model_input, run_model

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
        A model of other channels takes (H, W, C), in the order of its training files.
        """
        if not isinstance(image, Picture):
            return [self(one) for one in image]
        pixels = _pixels(image, self.cfg)
        size = pixels.shape[:2]
        if self.cfg.TEST.TILE.SIZE:
            found = self.detect_as_read(pixels, _name(image))
            if not self.family.semantic:
                return {"instances": _as_instances(found, size, self.cfg)}
            votes = torch.zeros(len(self.classes), *size, dtype=torch.uint8)
            labels = torch.from_numpy(predicted_map(found, size, len(self.classes)))
            return {"sem_seg": votes.scatter_(0, labels[None].long(), 1)}
        (output,) = run_model(self.model, self.cfg, [model_input(self.cfg, pixels, _name(image))])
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
        return self.detect_as_read(_pixels(image, self.cfg), _name(image) or file_name)

    def detect_as_read(self, pixels: np.ndarray, file_name: str | None = None) -> list[Detection]:
        """For (H, W, C) uint8 from ``data.images``, where a fourth band is not taken for alpha."""
        cfg = self.cfg
        if cfg.TEST.TILE.SIZE:
            image = model_channels(cfg, pixels, file_name)
            return detect_tiled(self.model, cfg, image, cfg.INPUT.FORMAT)
        return detect(self.model, cfg, [model_input(cfg, pixels, file_name)])[0]


def _name(image: Picture) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike) else None


def _pixels(image: Picture, cfg: CfgNode) -> np.ndarray:
    """Any kind of image, as its file would be read."""
    if isinstance(image, Image.Image):
        return pil_to_bgr(ImageOps.exif_transpose(image))
    if not isinstance(image, np.ndarray):
        path, as_channels = Path(image), cfg.INPUT.PAGES_ARE_CHANNELS
        if (count := count_pages(path, pages_are_channels=as_channels)) > 1:
            raise ValueError(
                f"{path} is a stack of {count} frames; pass them as a list, or use `panet predict`"
            )
        (pixels,) = read_pages(path, pages_are_channels=as_channels)
        return pixels
    wanted, picked = len(cfg.MODEL.PIXEL_MEAN), cfg.INPUT.CHANNELS
    bands = np.atleast_3d(image).shape[2]
    if not (image.size and image.ndim in (2, 3) and (picked or bands in (1, 3, 4, wanted))):
        raise ValueError(f"An image must be (H, W) or (H, W, {wanted}), not {image.shape}")
    if bands == 1:
        return to_8_bit(np.atleast_3d(image)).repeat(3, axis=2)
    if bands == 3 or (bands == 4 and wanted == 3 and not picked):
        return to_8_bit(image[..., :3])
    # Bands other than colours have no common unit, so each gets its own scale.
    return np.stack([to_8_bit(image[..., band]) for band in range(bands)], 2)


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
