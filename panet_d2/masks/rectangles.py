"""Ground-truth masks that stay small however large or crowded the image is."""

import copy
import math
from typing import Any

import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes
from torch import Tensor

from ..layers.roi_align import bilinear_taps
from .rle import from_bitmap, rectangles, to_rle

__all__ = ["RectangleMasks"]

_RECTANGLES_AT_ONCE = 1024


class RectangleMasks(BitMasks):
    """``BitMasks`` stored as disjoint rectangles of pixels, usually one or two a column.

    The stock class copies a full-size bitmap for each sampled proposal. Here indexing copies two
    numbers, and the mask targets are the same.

    Args:
        rectangles: (K, 4) integer x0, y0, x1, y1, each with an area.
        owner: (K,) the mask that each belongs to, in increasing order.
    """

    def __init__(
        self, rectangles: np.ndarray, owner: np.ndarray, count: int, image_size: tuple[int, int]
    ) -> None:
        lengths = np.bincount(owner, minlength=count)
        self.image_size = image_size
        self.longest = int(lengths.max(initial=0))
        # The last row is an empty rectangle, for padding.
        self.rectangles = torch.from_numpy(np.vstack([rectangles, [0, 0, 0, 0]]).astype(np.int64))
        self.spans = torch.from_numpy(np.stack([np.cumsum(lengths) - lengths, lengths], axis=1))

    @classmethod
    def of(cls, masks: Any, size: tuple[int, int]) -> "RectangleMasks":
        """From detectron2's ``BitMasks`` or ``PolygonMasks``."""
        if isinstance(masks, cls):
            return masks
        if isinstance(masks, BitMasks):
            rles = [from_bitmap(mask) for mask in masks.tensor.cpu().numpy()]
        else:
            rles = [to_rle(polygons, *size) for polygons in masks.polygons]
        return cls(*rectangles(rles, size[0]), len(rles), size)

    @classmethod
    def from_table(
        cls, rectangles: Tensor, spans: Tensor, longest: int, size: tuple[int, int]
    ) -> "RectangleMasks":
        """From the tensors that this class holds, on any device, without reading them."""
        masks = cls.__new__(cls)
        masks.rectangles, masks.spans = rectangles, spans
        masks.longest, masks.image_size = longest, size
        return masks

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, item: Any) -> "RectangleMasks":
        chosen = copy.copy(self)
        chosen.spans = self.spans[item].reshape(-1, 2)
        return chosen

    def to(self, *args: Any, **kwargs: Any) -> "RectangleMasks":
        moved = copy.copy(self)
        moved.rectangles = self.rectangles.to(*args, **kwargs)
        moved.spans = self.spans.to(*args, **kwargs)
        return moved

    @property
    def device(self) -> torch.device:
        return self.spans.device

    def _padded(self, first: int, last: int) -> Tensor:
        """Rectangles ``first`` to ``last`` of each mask, (G, last - first, 4)."""
        place = torch.arange(first, last, device=self.device)
        starts, counts = self.spans[:, :1], self.spans[:, 1:]
        return self.rectangles[torch.where(place < counts, starts + place, -1)]

    @property
    def tensor(self) -> Tensor:
        """The (G, H, W) bitmaps, for code that needs them."""
        return self.sample(*(torch.arange(side, device=self.device) for side in self.image_size))

    def sample(self, rows: Tensor, columns: Tensor) -> Tensor:
        """(G, rows, columns): the bitmaps at these increasing positions, which may lie outside."""
        corners = self._padded(0, self.longest).permute(2, 0, 1).contiguous()
        x0, y0, x1, y1 = map(torch.searchsorted, (columns, rows) * 2, corners)
        shape = len(self), len(rows) + 1, len(columns) + 1
        steps = torch.zeros(shape, dtype=torch.int8, device=self.device)
        mask = torch.arange(len(self), device=self.device)[:, None]
        for y, x, sign in ((y0, x0, 1), (y0, x1, -1), (y1, x0, -1), (y1, x1, 1)):
            steps.index_put_((mask, y, x), steps.new_tensor(sign), accumulate=True)
        return steps.cumsum_(1).cumsum_(2)[:, :-1, :-1].bool()

    def centroids(self) -> Tensor:
        """(G, 2): the mean x and y index of each mask's pixels, in float64."""
        low, high = self._padded(0, self.longest).double().split(2, dim=2)
        areas = (high - low).prod(2, keepdim=True)
        return ((low + high - 1) * areas).sum(1) / (2 * areas.sum(1)).clamp(min=1)

    def nonempty(self) -> Tensor:
        return self.spans[:, 1] > 0

    def get_bounding_boxes(self) -> Boxes:
        padded = self._padded(0, max(self.longest, 1))
        low = padded[..., :2].masked_fill(padded[..., 2:] == 0, max(self.image_size)).amin(1)
        return Boxes(torch.cat([low, padded[..., 2:].amax(1)], 1) * self.nonempty()[:, None])

    def crop_and_resize(self, boxes: Tensor, mask_size: int) -> Tensor:
        """(G, 4) boxes within the image to (G, mask_size, mask_size) boolean targets.

        ROIAlign weighs a pixel by a row weight times a column weight, so a rectangle's share of
        each cell is a product of two differences of running sums.
        """
        boxes = boxes.to(self.device, torch.float32)
        down = _running_weights(boxes[:, 1], boxes[:, 3], mask_size, self.image_size[0])
        across = _running_weights(boxes[:, 0], boxes[:, 2], mask_size, self.image_size[1])
        region = torch.arange(len(self), device=self.device)[:, None]
        covered = boxes.new_zeros(len(self), mask_size, mask_size)
        for first in range(0, self.longest, _RECTANGLES_AT_ONCE):
            last = min(first + _RECTANGLES_AT_ONCE, self.longest)
            x0, y0, x1, y1 = self._padded(first, last).unbind(2)
            rows = down[region, y1] - down[region, y0]
            columns = across[region, x1] - across[region, x0]
            covered.baddbmm_(rows.transpose(1, 2), columns)  # In place, so exempt from autocast.
        return covered >= 0.5


def _running_weights(low: Tensor, high: Tensor, bins: int, size: int) -> Tensor:
    """(G, size + 1, bins): each bin's total weight on the pixels before each position."""
    slots = math.ceil(size / bins)
    samples = ((high - low) / bins).ceil().clamp(1, slots)[:, None, None]
    pixels, weights = bilinear_taps(low - 0.5, high - low, bins, samples, slots, size)
    table = weights.new_zeros(len(low), bins, size + 1).scatter_add_(2, pixels + 1, weights)
    return table.cumsum_(2).transpose(1, 2)
