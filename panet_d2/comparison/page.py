"""A comparison as one HTML file that needs nothing else."""

import base64
from importlib.resources import files
from typing import Any

import cv2
import jinja2

from ..data.dataset import Dataset
from ..data.images import read_record_image
from ..inference.overlay import draw, labels_as_detections
from . import tables
from .charts import draw_charts
from .report import Entry

__all__ = ["render_page"]

_PICTURE_SIDE = 640


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _pictures(index: int, entries: list[Entry], dataset: Dataset) -> list[tuple[str, str]]:
    record = dataset.records[index]
    image = read_record_image(record)
    drawn = [
        (
            "Labels",
            draw(
                image,
                labels_as_detections(record),
                dataset.classes,
                scores=False,
                areas=dataset.semantic,
            ),
        )
    ]
    for entry in entries[:2]:
        confident = entry.runs[0].confident(index)
        drawn.append((entry.name, draw(image, confident, dataset.classes, areas=dataset.semantic)))
    factor = min(_PICTURE_SIDE / max(image.shape[:2]), 1)
    size = [max(round(side * factor), 1) for side in image.shape[1::-1]]
    small = (
        (name, cv2.resize(picture, size, interpolation=cv2.INTER_AREA)) for name, picture in drawn
    )
    return [
        (name, _address(cv2.imencode(".jpg", picture)[1].tobytes(), "jpeg"))
        for name, picture in small
    ]


def render_page(report: dict[str, Any], entries: list[Entry], dataset: Dataset) -> str:
    template = (files(__package__) / "template.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        report=report,
        tables=tables,
        charts={name: _address(png, "png") for name, png in draw_charts(report).items()},
        pictures=lambda index: _pictures(index, entries, dataset),
    )
