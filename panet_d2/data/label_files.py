"""Reading a label map's pixels, which are numbers and must never be scaled."""

from pathlib import Path

import numpy as np

from .images import opened_image

__all__ = ["read_label_map"]


def read_label_map(path: Path) -> np.ndarray:
    """(H, W) integers: grey values, palette indices, or one number for each colour."""
    with opened_image(path) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ValueError("it has several pages, and a label map must have one")
        labels = np.asarray(image)
        if labels.ndim == 3:
            colours = np.asarray(image.convert("RGBA")).astype(np.int32)
            red, green, blue = np.moveaxis(colours[..., :3] * (colours[..., 3:] > 0), 2, 0)
            grey = (red == green).all() and (red == blue).all()
            return red if grey else red << 16 | green << 8 | blue
        if labels.dtype.kind == "f" and (labels != np.rint(labels)).any():
            raise ValueError("it holds fractions, and a label map must hold whole numbers")
        return labels.astype(np.int32) if labels.dtype.kind in "fb" else labels
