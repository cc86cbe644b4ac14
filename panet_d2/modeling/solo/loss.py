"""The class loss, and the paper's three mask losses."""

from collections.abc import Callable

import torch
from fvcore.nn import sigmoid_focal_loss
from torch import Tensor

__all__ = ["MASK_LOSSES", "class_loss", "dice_loss"]

_ALPHA, _GAMMA = 0.25, 2.0


def class_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """``logits`` is (cells, K); ``classes`` has each cell's class, or -1 for background."""
    wanted = classes[:, None] == torch.arange(logits.shape[1], device=logits.device)
    total = sigmoid_focal_loss(logits, wanted.to(logits.dtype), _ALPHA, _GAMMA, "sum")
    return total / ((classes >= 0).sum() + 1)


def dice_loss(masks: Tensor, targets: Tensor) -> Tensor:
    """(R, H, W) probabilities and booleans to (R,) losses."""
    masks, wanted = masks.flatten(1), targets.flatten(1).to(masks.dtype)
    return 1 - 2 * (masks * wanted).sum(1) / ((masks * masks).sum(1) + wanted.sum(1) + 0.002)


def _pixel_loss(masks: Tensor, targets: Tensor, on: float, off: float, gamma: float) -> Tensor:
    right = torch.where(targets, masks, 1 - masks)
    weights = torch.where(targets, on, off) * (1 - right) ** gamma
    return (weights * -(right + 1e-8).log()).mean((1, 2))


# With the weight that each has in the total.
MASK_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dice": lambda masks, targets: 3 * dice_loss(masks, targets),
    "focal": lambda masks, targets: 20 * _pixel_loss(masks, targets, _ALPHA, 1 - _ALPHA, _GAMMA),
    "bce": lambda masks, targets: 10 * _pixel_loss(masks, targets, 2.0, 1.0, 0.0),
}
