"""A COCO file's own boxes and areas, which scoring uses unless they are plainly wrong."""

import math
from typing import Any

from ..builder import MALFORMED, DatasetBuilder
from ..dataset import Annotation

__all__ = ["corners", "keep_stated"]


def corners(bbox: Any) -> list[float] | None:
    """x1, y1, x2, y2 from COCO's x, y, width, height; None if it is not four numbers."""
    try:
        x, y, width, height = bbox
        x, y = float(x), float(y)
        return [x, y, x + float(width), y + float(height)]
    except MALFORMED:
        return None


def keep_stated(
    builder: DatasetBuilder,
    annotation: Annotation,
    box: list[float] | None,
    area: Any,
    where: str,
    has_areas: bool = True,
) -> None:
    tight = annotation["bbox"]
    if box and (box == tight or "segmentation" not in annotation or _may_be_for(box, tight)):
        annotation["stated_bbox"] = box
    else:
        message = "Boxes that are missing or do not fit their masks were derived from the masks"
        builder.report("repair", message, where)
        box = tight
    try:
        area = float(area)
    except MALFORMED:
        area = 0.0
    room = (box[2] - box[0]) * (box[3] - box[1])
    # An area below one pixel in a large box is a fraction of the image.
    if 0 < area <= 2 * room + 16 and (area >= 1 or room < 256):
        annotation["area"] = area
    elif has_areas:
        builder.report("repair", "Areas that are missing or cannot be right were derived", where)


def _may_be_for(box: list[float], tight: list[float]) -> bool:
    """A box may be loose, or cut a little off. But it must cover a good part of its mask's own."""
    x0, y0, x1, y1 = box
    left, top, right, bottom = tight
    width = (x1 if x1 < right else right) - (x0 if x0 > left else left)
    height = (y1 if y1 < bottom else bottom) - (y0 if y0 > top else top)
    if not (width > 0 and width * height > 0.3 * (right - left) * (bottom - top)):
        return False
    # Some tools write the far corner in place of the width and height.
    far_corner = -1.5 < x1 - x0 - right < 1.5 and -1.5 < y1 - y0 - bottom < 1.5
    if far_corner and max(left, top) > 3 and abs(x0 - left) + abs(y0 - top) < 2:
        return False
    return math.isfinite(x0 + y0 + x1 + y1)
