"""A comparison as one HTML file that needs nothing else."""

from typing import Any

from ..data.dataset import Dataset
from ..data.images import read_record_image
from ..evaluation.html import as_address, fill_template
from ..inference.overlay import draw, labels_as_detections
from . import tables
from .report import Entry

__all__ = ["render_page"]


def _pictures(index: int, entries: list[Entry], dataset: Dataset) -> list[tuple[str, str]]:
    record = dataset.records[index]
    image, classes, areas = read_record_image(record), dataset.classes, dataset.semantic
    labels = draw(image, labels_as_detections(record), classes, scores=False, areas=areas)
    return [("Labels", as_address(labels))] + [
        (entry.name, as_address(draw(image, entry.runs[0].confident(index), classes, areas=areas)))
        for entry in entries[:2]
    ]


def render_page(report: dict[str, Any], entries: list[Entry], dataset: Dataset) -> str:
    from .charts import draw_charts  # Predicting must not pay for matplotlib.

    return fill_template(
        "comparison/template.html",
        report=report,
        tables=tables,
        charts={name: as_address(png) for name, png in draw_charts(report).items()},
        pictures=lambda index: _pictures(index, entries, dataset),
    )
