"""The CSV files that ``predict`` writes."""

import codecs
import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np

from ..data.inputs import Frame
from ..inference.detections import Detection
from ..masks.rle import crop
from .sink import GrowingFile, Request, Sink, Write

__all__ = ["counts", "instances", "tracks"]

_INSTANCE_COLUMNS = "file frame instance class score x1 y1 x2 y2 area centroid_x centroid_y"
_TRACK_COLUMNS = "track class frames first_file first_frame last_file last_frame"


def _as_text(name: str) -> str:
    """A spreadsheet would run ``=1+1``, and turn ``007`` or ``3-4`` into a number or a date."""
    if re.fullmatch(r"0|[1-9][0-9]{0,10}", name):  # It shows such a number just as it is written.
        return name
    formula = re.match(r"[\t\r]|\s*[=+\-@]", name)
    return f"'{name}" if formula or not re.search(r"[^\W\d_eE]", name) else name


def _lines(rows: Iterable[Sequence[Any]]) -> list[bytes]:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return [text.getvalue().encode(errors="backslashreplace")]


def _table(sink: Sink, entry: str, columns: list[str]) -> GrowingFile:
    return sink.growing(entry, codecs.BOM_UTF8 + _lines([columns])[0])  # So Excel knows UTF-8.


def _place(frame: Frame) -> list[Any]:
    name = os.fsencode(frame.source.name).decode(errors="backslashreplace")
    return [_as_text(name), frame.number]


def _measurements(detection: Detection) -> list[float]:
    """The box's corners, the area and the centroid."""
    x, y, width, height = detection["bbox"]
    area, centre = width * height, [x + width / 2, y + height / 2]
    if "segmentation" in detection:
        mask, left, top = crop(detection["segmentation"])
        if area := int(np.count_nonzero(mask)):
            moments = cv2.moments(mask.view(np.uint8))
            centre = [left + 0.5 + moments["m10"] / area, top + 0.5 + moments["m01"] / area]
    return [round(value, 2) for value in (x, y, x + width, y + height, area, *centre)]


@contextmanager
def instances(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    tracked = request.tracks is not None
    file = _table(sink, entry, _INSTANCE_COLUMNS.split() + ["track"] * tracked)
    classes = [_as_text(name) for name in request.predictor.classes]

    def write(frame: Frame, objects: Sequence[Detection]) -> None:
        place, rows = _place(frame), []
        for number, d in enumerate(objects, start=1):
            row = [*place, number, classes[d["class_index"]], round(d["score"], 4)]
            rows.append(row + _measurements(d) + [d.get("track")] * tracked)
        file.add(_lines(rows))

    yield write


@contextmanager
def counts(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    """A row for each image, even one without objects, and a column for each class."""
    if request.predictor.family.semantic:
        raise ValueError("--save counts needs a model that tells objects apart; csv has the areas")
    names = [_as_text(request.predictor.classes[index]) for index in request.classes]
    file = _table(sink, entry, ["file", "frame", "total", *names])

    def write(frame: Frame, objects: Sequence[Detection]) -> None:
        found = Counter(detection["class_index"] for detection in objects)
        file.add(_lines([[*_place(frame), len(objects), *(found[i] for i in request.classes)]]))

    yield write


@contextmanager
def tracks(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    """A row for each distinct object. They are known only at the end."""
    if (table := request.tracks) is None:
        raise ValueError("--save tracks needs --track")
    file, classes = _table(sink, entry, _TRACK_COLUMNS.split()), request.predictor.classes

    def write(frame: Frame, objects: Sequence[Detection]) -> None:
        new = sum("track" in d and d["track"] not in table.tracks for d in objects)
        sink.reserve(new * (4 * len(frame.source.name) + 200))

    yield write
    rows = []
    for track, seen in sorted(table.tracks.items()):
        name, frames = _as_text(classes[seen.class_index]), seen.votes.total()
        rows.append([track, name, frames, *_place(seen.first), *_place(seen.last)])
    file.add(_lines(rows))
