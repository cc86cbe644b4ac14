"""Losses over pixels. Each is 0, not NaN, for a batch that is all void."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["cross_entropy", "hard_pixel_loss", "top_share_loss"]


def _pixel_losses(logits: Tensor, labels: Tensor, void: int) -> Tensor:
    return F.cross_entropy(logits, labels, ignore_index=void, reduction="none").flatten()


def cross_entropy(logits: Tensor, labels: Tensor, void: int) -> Tensor:
    return _pixel_losses(logits, labels, void).sum() / (labels != void).sum().clamp(min=1)


def hard_pixel_loss(
    logits: Tensor, labels: Tensor, void: int, threshold: float = 0.7, min_pixels: int = 10000
) -> Tensor:
    """The mean over pixels whose true class is less likely than ``threshold``, topped up with the
    next hardest to at least ``min_pixels``."""
    losses, labelled = _pixel_losses(logits, labels, void), labels.flatten() != void
    hardness = torch.where(labelled, losses.detach(), -1)
    chosen = hardness > -math.log(threshold)
    chosen.index_fill_(0, hardness.topk(min(min_pixels, len(losses)), sorted=False).indices, True)
    return (losses * chosen).sum() / (chosen & labelled).sum().clamp(min=1)


def top_share_loss(logits: Tensor, labels: Tensor, void: int, share: float = 0.2) -> Tensor:
    """DeepLab's alternative: a fixed share of all pixels, the void ones counted."""
    from detectron2.projects.deeplab.loss import DeepLabCE  # Importing it registers its models.

    return DeepLabCE(void, share)(logits, labels)
