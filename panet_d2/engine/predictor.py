"""A trained model, from one file, as a function of images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.catalog import Metadata
from detectron2.layers import paste_masks_in_image
from detectron2.structures import Instances
from PIL import Image, ImageOps
from torch import Tensor

from ..config import parse_overrides
from ..data.images import pil_to_bgr, read_image, to_8_bit
from ..layers.paste_masks import paste_as_rle
from ..layers.rle import crop
from .build import load_model
from .detections import Detection, detect, find_instances, model_input

__all__ = ["Predictor"]

Picture = str | os.PathLike | np.ndarray | Image.Image


class Predictor:
    """Like detectron2's ``DefaultPredictor``, but built from a checkpoint or a run folder.

    Args:
        overrides: ``KEY VALUE`` pairs, such as ``["MODEL.DEVICE", "cpu"]``.
        cfg: the config of a checkpoint that another tool wrote.

    Attributes:
        model: the detectron2 model.
        classes: the name for each value of ``pred_classes``.
        metadata: for detectron2's ``Visualizer``.
    """

    def __init__(
        self, model: str | Path, overrides: Sequence[Any] = (), *, cfg: CfgNode | None = None
    ) -> None:
        self.model, self.card = load_model(model, parse_overrides(overrides), cfg=cfg)
        self.cfg, self.classes = self.card.cfg, self.card.classes
        self.metadata = Metadata(thing_classes=self.classes)

    def __call__(self, image: Picture | Sequence[Picture]) -> Any:
        """``{"instances": Instances}`` in the image's own coordinates; a list for a list.

        An image is a path, a PIL image, or an array: (H, W, 3) BGR, (H, W, 4) BGRA or (H, W) grey.
        """
        if not isinstance(image, Picture):
            return [self(one) for one in image]
        (instances,) = find_instances(self.model, self.cfg, [model_input(self.cfg, _as_bgr(image))])
        if instances.has("mask_grids"):
            instances.pred_masks = _bitmaps(instances.get_fields().pop("mask_grids"), instances)
        return {"instances": instances}

    def detect(self, image: Picture) -> list[Detection]:
        """The same objects as plain records with RLE masks, which stay small on any image."""
        return detect(self.model, self.cfg, [model_input(self.cfg, _as_bgr(image))])[0]


def _as_bgr(image: Picture) -> np.ndarray:
    if isinstance(image, Image.Image):
        return pil_to_bgr(ImageOps.exif_transpose(image))
    if not isinstance(image, np.ndarray):
        return read_image(Path(image))
    if not image.size or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"An image must be (H, W) or (H, W, 1, 3 or 4), not {image.shape}")
    pixels = to_8_bit(np.atleast_3d(image)[..., :3])
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def _bitmaps(grids: Tensor, instances: Instances) -> Tensor:
    if not grids.is_cpu:
        return paste_masks_in_image(grids, instances.pred_boxes, instances.image_size).bool()
    # numpy's zeros take memory only where they are written to.
    bitmaps = np.zeros((len(grids), *instances.image_size), bool)
    boxes = instances.pred_boxes.tensor.numpy()
    for bitmap, grid, box in zip(bitmaps, grids.numpy(), boxes, strict=True):
        patch, left, top = crop(paste_as_rle(grid, box, *instances.image_size))
        bitmap[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return torch.from_numpy(bitmaps)
