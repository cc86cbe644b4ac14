"""HTML files that need nothing else: users' text is escaped, and pictures are inside."""

import base64
from typing import Any

import cv2
import jinja2
import numpy as np

__all__ = ["PICTURE_SIDE", "as_address", "fill_template"]

PICTURE_SIDE = 640


def as_address(picture: np.ndarray | bytes) -> str:
    """For an ``img`` element's ``src``: a PNG file's bytes, or BGR pixels, which are made small."""
    if isinstance(picture, bytes):
        return f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    factor = min(PICTURE_SIDE / max(picture.shape[:2]), 1)
    size = [max(round(side * factor), 1) for side in picture.shape[1::-1]]
    jpeg = cv2.imencode(".jpg", cv2.resize(picture, size, interpolation=cv2.INTER_AREA))[1]
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"


def fill_template(name: str, **values: Any) -> str:
    """The page from a template of this package, such as ``evaluation/template.html``."""
    loader = jinja2.PackageLoader("panet_d2", "")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = templates.get_template(name).render(values)
    return page.encode(errors="backslashreplace").decode()  # A file's name may not be UTF-8.
