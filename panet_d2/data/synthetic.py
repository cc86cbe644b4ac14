"""A generated dataset of overlapping shapes, for the demo and for timing without real data."""

import json
from pathlib import Path

import cv2
import numpy as np

from ..masks.rle import from_label_map
from .shapes import rle_box

__all__ = ["generate_shapes"]

_CORNERS = {"disc": 40, "square": 4, "triangle": 3}


def generate_shapes(
    folder: Path, images: int, *, size: tuple[int, int] = (192, 256), most: int = 6, seed: int = 0
) -> Path:
    """Write images and a COCO ``annotations.json``. Colour says nothing about the class."""
    folder.mkdir(parents=True, exist_ok=True)
    random, (height, width) = np.random.default_rng(seed), size
    entries, annotations = [], []  # type: ignore[var-annotated]
    for image_id in range(1, images + 1):
        image = cv2.resize(random.integers(0, 90, (4, 4, 3), np.uint8), (width, height))
        labels = np.zeros(size, np.uint8)
        kinds = random.integers(0, len(_CORNERS), random.integers(2, most + 1))
        for number, kind in enumerate(kinds, start=1):
            radius = random.uniform(0.12, 0.24) * min(size)
            centre = random.uniform(radius, np.array([width, height]) - radius)
            corners = list(_CORNERS.values())[kind]
            angles = random.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
            directions = np.stack([np.cos(angles), np.sin(angles)], 1)
            outline = (centre + radius * directions).astype(np.int32)
            cv2.fillPoly(image, [outline], random.integers(90, 256, 3).tolist())
            cv2.fillPoly(labels, [outline], [number])
        noisy = (image + random.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)
        name = f"{image_id:04d}.jpg"
        cv2.imencode(".jpg", noisy)[1].tofile(folder / name)
        entries.append({"id": image_id, "file_name": name, "height": height, "width": width})
        for number, mask in from_label_map(labels):
            if number:
                ids = {"id": len(annotations) + 1, "image_id": image_id}
                ids["category_id"] = int(kinds[number - 1]) + 1
                x0, y0, x1, y1 = rle_box(mask)
                extent = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": int((labels == number).sum())}
                annotations.append({**ids, **extent, "iscrowd": 0, "segmentation": mask})
    content = {
        "info": {"description": "Generated shapes"},
        "categories": [{"id": i, "name": name} for i, name in enumerate(_CORNERS, start=1)],
        "images": entries,
        "annotations": annotations,
    }
    (folder / "annotations.json").write_text(json.dumps(content))
    return folder
