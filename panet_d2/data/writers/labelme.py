"""LabelMe: a JSON file beside each image."""

from pathlib import Path
from typing import Any

import numpy as np

from ..dataset import Record
from .base import ShapeFileWriter, plain_numbers
from .outlines import joined

__all__ = ["LabelMeWriter"]


class LabelMeWriter(ShapeFileWriter):
    """The parts of an object share a ``group_id``.

    A hole is cut into its outline, since a ``_background_`` shape would erase other objects too.
    """

    title = "LabelMe"
    ignored_label = "__ignore__"

    def write(self, record: Record, image: Path) -> None:
        shapes: list[dict[str, Any]] = []
        for number, (label, annotation) in enumerate(self.labelled(record, image), start=1):
            if "segmentation" in annotation:
                kind, outlines = "polygon", list(map(joined, self.parts(annotation, record, image)))
            else:
                kind, outlines = "rectangle", [np.reshape(annotation["bbox"], (2, 2))]
            group = number if outlines[1:] else None
            shared: dict[str, Any] = {"group_id": group, "shape_type": kind, "flags": {}}
            shapes += [{"label": label, "points": plain_numbers(o), **shared} for o in outlines]
        content: dict[str, Any] = {
            "version": "5.0.1",  # The release of LabelMe whose fields these are.
            "flags": {},
            "shapes": shapes,
            "imagePath": image.name,
            "imageData": None,
            "imageHeight": record["height"],
            "imageWidth": record["width"],
        }
        self.save(image.with_suffix(".json"), content)
