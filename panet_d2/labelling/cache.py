"""The masks of each finished image are kept, so that a stopped job goes on where it was."""

import hashlib
import json
from contextlib import suppress

from ..data.channels import as_picture
from ..data.dataset import Record
from ..data.identity import image_digest
from ..data.images import read_record_image
from ..files import cache_folder, read_json, write_text
from ..masks.rle import Rle
from .sam import BoxSegmenter

__all__ = ["cached_masks"]


def cached_masks(segmenter: BoxSegmenter, record: Record, boxes: list[list[float]]) -> list[Rle]:
    """The segmenter's masks. They are made again if the image, a box or the model has changed."""
    question = [image_digest(record["file_name"]), record["height"], record["width"], boxes]
    name = hashlib.sha256(json.dumps(question).encode()).hexdigest()[:32]
    path = cache_folder("masks") / segmenter.identity / f"{name}.json"
    with suppress(OSError, ValueError):
        return read_json(path)
    masks = segmenter(as_picture(read_record_image(record)), boxes)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(masks))
    return masks
