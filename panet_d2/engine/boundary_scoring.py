"""Matching by boundary IoU (Cheng et al., CVPR 2021), at a cost that follows the objects' sizes."""

import functools
import math
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_util
from faster_coco_eval import COCOeval_faster

from ..layers.rle import crop, from_patch, to_rle

__all__ = ["BoundaryMatching"]

_BAND = 0.02  # of the image's diagonal


def _boundary(annotation: dict[str, Any]) -> Any:
    size = annotation["rle"]["size"]
    mask = to_rle(annotation["segmentation"], *size)
    patch, left, top = crop(mask)
    side = 2 * max(round(_BAND * math.hypot(*size)), 1) + 1
    if min(patch.shape) < side:
        return mask
    inner = cv2.erode(patch.view(np.uint8), np.ones((side, side), np.uint8), borderValue=[0])
    return from_patch(patch & (inner == 0), left, top, *size)


class BoundaryMatching(COCOeval_faster):
    """For the task "segm". The library's own "boundary" erodes a full-size bitmap of every mask."""

    def computeIoU(self, imgId: int, catId: int) -> Any:
        ious: Any = super().computeIoU(imgId, catId)
        if not len(ious):
            return ious
        truths, found = (
            own.get_instances([imgId], [catId], True)[0][0]
            for own in (self.gt_dataset, self.dt_dataset)
        )
        found = sorted(found, key=lambda detection: -detection["score"])
        of_truth = functools.cache(lambda index: _boundary(truths[index]))
        # The lower of the two IoUs counts, so a pair that cannot match needs no boundaries.
        for row, column in np.argwhere(ious >= min(self.params.iouThrs)):
            if not truths[column]["iscrowd"]:
                pair = [_boundary(found[row])], [of_truth(column)]
                ious[row, column] = min(ious[row, column], mask_util.iou(*pair, [False])[0, 0])
        return ious
