"""Polygon ground truth whose mask targets are drawn in one call, not one for each region."""

import copy
import itertools
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.structures import PolygonMasks
from torch import Tensor

__all__ = ["BatchedPolygonMasks"]


class BatchedPolygonMasks(PolygonMasks):
    """The stock targets, to the bit. On a GPU the stock loop takes longer than the mask head."""

    polygons: list[list[np.ndarray]]

    def __getitem__(self, item: Any) -> "BatchedPolygonMasks":
        places = torch.arange(len(self))[item.cpu() if isinstance(item, Tensor) else item]
        chosen = copy.copy(self)  # The constructor would check every polygon again.
        chosen.polygons = [self.polygons[place] for place in places.reshape(-1).tolist()]
        return chosen

    def crop_and_resize(self, boxes: Tensor, mask_size: int) -> Tensor:
        if not len(self):
            return super().crop_and_resize(boxes, mask_size)
        parts = list(itertools.chain.from_iterable(self.polygons))
        corners = boxes.cpu().numpy()
        scales = mask_size / np.maximum(corners[:, 2:] - corners[:, :2], 0.1)
        region = np.repeat(np.arange(len(self)), [sum(map(len, p)) // 2 for p in self.polygons])
        points = (np.concatenate(parts).reshape(-1, 2) - corners[region, :2]) * scales[region]
        flat, ends = points.ravel().tolist(), itertools.accumulate(map(len, parts), initial=0)
        moved = [flat[start:stop] for start, stop in itertools.pairwise(ends)]
        drawn = iter(mask_util.frPyObjects(moved, mask_size, mask_size))
        rles = [
            mask_util.merge([next(drawn) for _ in own]) if len(own) > 1 else next(drawn)
            for own in self.polygons
        ]
        return torch.from_numpy(mask_util.decode(rles)).to(boxes.device).permute(2, 0, 1).bool()
