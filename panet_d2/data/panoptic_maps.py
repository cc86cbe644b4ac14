"""The PNG files of COCO's panoptic format, in which a pixel's colour is its segment's id."""

from pathlib import Path

import numpy as np

from ..masks.rle import Rle, from_label_map
from .images import opened_image

__all__ = ["segment_masks"]


def segment_masks(path: Path) -> dict[int, Rle]:
    """Each segment's mask by its id. Id 0 is void, and has none."""
    with opened_image(path) as image:
        red, green, blue = np.moveaxis(np.asarray(image.convert("RGB"), np.int32), 2, 0)
    return {id_: mask for id_, mask in from_label_map(red | green << 8 | blue << 16) if id_}
