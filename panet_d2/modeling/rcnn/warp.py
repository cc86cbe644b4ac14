"""Cutting a fixed-size window, with context, from around each box."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...choices import one_of

__all__ = ["Warp"]


@dataclass(frozen=True)
class Warp:
    """A window of ``size``² pixels.

    Attributes:
        context: pixels of the window, on each side, that lie outside the box.
        mode: "warp", or the tightest square with context ("square") or without ("bare_square").
    """

    size: int = 227
    context: int = 16
    mode: str = "warp"

    def __post_init__(self) -> None:
        one_of("MODEL.CLASSIC_RCNN.WARP.MODE", self.mode, ("warp", "square", "bare_square"))
        if not 0 <= 2 * self.context < self.size:
            raise ValueError("MODEL.CLASSIC_RCNN.WARP.CONTEXT must be under half of WARP.SIZE")

    def __call__(self, image: Tensor, boxes: Tensor, masks: Tensor | None = None) -> Tensor:
        """(R, C, S, S) from a normalised (C, H, W) image, which is zero outside.

        With (R, H, W) ``masks``, it is also zero outside each one.
        """
        centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        reach = sides if self.mode == "warp" else sides.amax(1, keepdim=True)
        steps = torch.arange(self.size, device=boxes.device) + 0.5 - self.size / 2
        offsets = reach[:, :, None] * steps / (self.size - 2 * self.context)
        extent = boxes.new_tensor([image.shape[2], image.shape[1]])
        x, y = ((centres[:, :, None] + offsets) * 2 / extent[:, None] - 1).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), 3)
        source = image.expand(len(boxes), -1, -1, -1) if masks is None else image * masks[:, None]
        windows = F.grid_sample(source, grid, align_corners=False)
        if self.mode == "bare_square":
            across, down = (offsets.abs() <= sides[:, :, None] / 2).unbind(1)
            windows *= down[:, None, :, None] & across[:, None, None, :]
        return windows
