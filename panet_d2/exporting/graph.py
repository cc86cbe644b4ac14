"""A model from raw image to results as one function of tensors, with no branch on the data."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling.postprocessing import sem_seg_postprocess
from detectron2.structures import ImageList
from torch import Tensor, nn

from ..data.mapper import to_model_format
from ..inference.detections import model_channels
from ..layers.resize import length
from ..modeling.families import family_of

__all__ = ["Exported", "ExportedSOLO", "ExportedSegmentor", "graph_input"]


def graph_input(cfg: CfgNode, pixels: np.ndarray) -> np.ndarray:
    """From an image as it is read to (H, W, C) uint8: RGB, or the channels that the model takes."""
    return to_model_format(model_channels(cfg, pixels), "RGB").permute(1, 2, 0).numpy()


def _rounded(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.div(2 * numerator + denominator, 2 * denominator, rounding_mode="floor")


def _resample(image: Tensor, dim: int, size: Tensor) -> Tensor:
    """Pillow's bilinear resize of (H, W, C) along one axis, as in training: it also antialiases."""
    # In integers, since ONNX would lose double precision. A pixel is 2 × size units wide.
    old = length(image, dim)
    reach = 2 * torch.maximum(old, size)
    centres = (2 * torch.arange(size)[:, None] + 1) * old  # type: ignore[call-overload]
    first = _rounded(centres - reach, 2 * size)
    pixels = first + torch.arange((reach + size - 1) // size)  # type: ignore[call-overload]
    weights = (reach - ((2 * pixels + 1) * size - centres).abs()).clamp(min=0)
    weights = weights * ((pixels >= 0) & (pixels < old))
    # Pillow rounds in 22-bit fixed point. As two halves of 11 bits, float32 follows it exactly.
    fixed = _rounded(weights * 2**22, weights.sum(1, keepdim=True)).float()
    high = (fixed / 2048).floor()
    rows = image.transpose(0, dim)
    taps = rows.flatten(1)[torch.minimum(pixels.clamp(min=0), old - 1)].float()
    sums = torch.matmul(torch.stack([high, fixed - high * 2048], 1), taps)
    blended = ((sums[:, 0] + (sums[:, 1] / 2048).floor() + 1024) / 2048).floor()
    return blended.view(-1, rows.shape[1], int(rows.shape[2])).transpose(0, dim)


class Exported(nn.Module):
    """Takes an image as :func:`graph_input` gives it and, if the model has one, a threshold."""

    output_names: list[str]
    score_threshold: Tensor

    def __init__(self, model: Any, cfg: CfgNode, *, mask_grids: bool = False) -> None:
        super().__init__()
        self.model, self.mask_grids = model, mask_grids
        self.bgr = cfg.INPUT.FORMAT == "BGR" and len(cfg.MODEL.PIXEL_MEAN) == 3
        self.short, self.long = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        key = family_of(cfg).threshold_key
        self.register_buffer("score_threshold", torch.tensor(attrgetter(key)(cfg) if key else 0.0))
        self.check(cfg)
        if mask_grids and "mask_grids" not in self.output_names:
            raise ValueError("--mask-grids needs an R-CNN with a mask head")

    def check(self, cfg: CfgNode) -> None:
        """Refuse what cannot be exported, and set ``output_names``."""
        raise NotImplementedError

    def results(
        self, images: ImageList, size: Tensor, resized: Tensor, threshold: Tensor
    ) -> tuple[Tensor, ...]:
        """``size`` is the image's own width and height, and ``resized`` those in ``images``."""
        raise NotImplementedError

    def forward(self, image: Tensor, score_threshold: Tensor | None = None) -> tuple[Tensor, ...]:
        size = resized = torch.stack([length(image, 1), length(image, 0)])
        if self.short:
            by_short = _rounded(size * self.short, size.min())
            by_long = _rounded(size * self.long, size.max())
            resized = torch.minimum(by_short, by_long).clamp(min=1)
            image = _resample(_resample(image, 1, resized[0]), 0, resized[1])
        planes, model = image.float().permute(2, 0, 1), self.model
        planes = ((planes[[2, 1, 0]] if self.bgr else planes) - model.pixel_mean) / model.pixel_std
        padding = getattr(model, "size_divisibility", model.backbone.size_divisibility)
        threshold = self.score_threshold if score_threshold is None else score_threshold
        return self.results(ImageList.from_tensors([planes], padding), size, resized, threshold)


class ExportedSOLO(Exported):
    def check(self, cfg: CfgNode) -> None:
        if cfg.MODEL.SOLO.NMS in ("hard", "soft") or cfg.MODEL.SOLO.ALIGNMENT != "bilinear":
            raise ValueError(
                "Export needs MODEL.SOLO.ALIGNMENT bilinear, and an NMS without a loop: gaussian, "
                "linear or fast"
            )
        self.output_names = ["boxes", "scores", "classes", "masks"]

    def results(
        self, images: ImageList, size: Tensor, resized: Tensor, threshold: Tensor
    ) -> tuple[Tensor, ...]:
        sizes = images.tensor.shape[2:], (resized[1], resized[0]), (size[1], size[0])
        return self.model.segment(self.model.pyramid(images.tensor), *sizes, threshold)


class ExportedSegmentor(Exported):
    """Gives (H, W) class indices, and the (K, H, W) logits behind them."""

    def check(self, cfg: CfgNode) -> None:
        self.output_names = ["labels", "logits"]

    def results(
        self, images: ImageList, size: Tensor, resized: Tensor, threshold: Tensor
    ) -> tuple[Tensor, ...]:
        logits = self.model.sem_seg_head(self.model.backbone(images.tensor))[0][0]
        logits = sem_seg_postprocess(logits, (resized[1], resized[0]), size[1], size[0])
        return logits.argmax(0), logits
