"""STLNet's low-level features before and after texture enhancement, beside their image."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.structures import ImageList

from ..data.channels import as_picture
from ..inference.detections import model_input
from ..inference.predictor import Predictor

__all__ = ["texture_picture"]


def texture_picture(predictor: Predictor) -> Callable[[np.ndarray], np.ndarray]:
    """A function from an image to three BGR panels. A map shows its first principal component."""
    model: Any = predictor.model
    texture = getattr(getattr(model, "sem_seg_head", None), "texture", None)
    if texture is None or texture.tem is None or predictor.cfg.TEST.TILE.SIZE:
        raise ValueError("--save texture needs an STLNet checkpoint with TEM, and no --tile")

    @torch.no_grad()
    def picture(pixels: np.ndarray) -> np.ndarray:
        image = model_input(predictor.cfg, pixels)["image"].to(model.device)
        normalised = (image - model.pixel_mean) / model.pixel_std
        padded = ImageList.from_tensors([normalised], model.backbone.size_divisibility).tensor
        before = texture.entry(model.sem_seg_head.low_level(model.backbone(padded)))
        rows, columns = (-(-side // model.sem_seg_head.stride) for side in image.shape[1:])
        maps = (x[0, :, :rows, :columns] for x in (before, texture.tem(before)))
        return np.hstack([as_picture(pixels), *(_panel(x, pixels.shape[1::-1]) for x in maps)])

    return picture


def _panel(features: torch.Tensor, size: Any) -> np.ndarray:
    pixels = features.flatten(1).float().cpu()
    pixels = pixels - pixels.mean(1, keepdim=True)
    component = torch.linalg.eigh(pixels @ pixels.T).eigenvectors[:, -1] @ pixels
    grey = cv2.resize(component.view(features.shape[1:]).numpy(), size)
    levels = np.interp(grey, np.percentile(grey, [1, 99]), [0, 255]).astype(np.uint8)
    return cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)
