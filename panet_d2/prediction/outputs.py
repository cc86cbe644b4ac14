"""The files that ``panet predict`` writes. Each writer takes one frame at a time and keeps none."""

import codecs
import csv
import io
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..data.dataset import annotation_area
from ..data.inputs import Frame, Input
from ..data.semantic import predicted_map
from ..inference.detections import Detection
from ..inference.overlay import draw
from ..inference.predictor import Predictor
from ..masks.rle import crop, paint
from ..weights.checkpoint import ModelCard
from .sink import Sink, Video
from .texture import texture_picture

__all__ = ["OUTPUTS", "Write"]

Write = Callable[[Frame, Sequence[Detection]], None]
_COLUMNS = "file frame instance class score x1 y1 x2 y2 area centroid_x centroid_y"


def _json_lines(entries: Iterable[Any]) -> list[bytes]:
    return [b"\n" + json.dumps(entry).encode() for entry in entries]


def _coco_fields(frame: Frame, detection: Detection, card: ModelCard) -> dict[str, Any]:
    shape = {key: value for key, value in detection.items() if key != "class_index"}
    return {
        "image_id": frame.image_id,
        "category_id": card.category_ids[detection["class_index"]],
        **shape,
    }


@contextmanager
def _results(sink: Sink, entry: str, predictor: Predictor) -> Iterator[Write]:
    card, file = predictor.card, sink.growing(entry, b"[", b",", b"\n]")

    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        place = {"file_name": frame.source.name} | (
            {} if frame.number is None else {"frame": frame.number}
        )
        results = (
            {**place, "category": card.classes[d["class_index"]], **_coco_fields(frame, d, card)}
            for d in detections
        )
        file.add(_json_lines(results))

    yield write


@contextmanager
def _overlays(sink: Sink, entry: str, predictor: Predictor) -> Iterator[Write]:
    video: Video | None = None
    filmed: Input | None = None

    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        nonlocal video, filmed
        if video and frame.source is not filmed:
            ended, video = video, None
            ended.close()
        areas = predictor.family.semantic
        picture = draw(frame.pixels, detections, predictor.classes, areas=areas, in_place=True)
        if not frame.source.is_video:
            sink.put_image(f"{entry}/{frame.stem}.jpg", picture)
            return
        if not video:
            name, filmed = f"{entry}/{frame.source.stem}.mp4", frame.source
            video = Video(sink, name, frame.rate, picture.shape[1::-1])
        video.write(picture)

    try:
        yield write
    finally:
        if video:
            video.close()


@contextmanager
def _label_maps(sink: Sink, entry: str, predictor: Predictor) -> Iterator[Write]:
    if not (predictor.family.semantic or predictor.cfg.MODEL.MASK_ON):
        raise ValueError("--save label-maps needs a model that predicts masks")

    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        many = len(detections) > np.iinfo(np.uint16).max
        if predictor.family.semantic:
            labels = _class_map(frame, detections, predictor.classes)
        else:
            # Where objects overlap, the one with the higher score is drawn last.
            masks = [(number, d["segmentation"]) for number, d in enumerate(detections, start=1)]
            labels = paint(
                np.zeros(frame.pixels.shape[:2], np.int32 if many else np.uint16), masks[::-1]
            )
        sink.put_image(f"{entry}/{frame.stem}.{'tif' if many else 'png'}", labels)

    yield write


def _class_map(frame: Frame, areas: Sequence[Detection], classes: list[str]) -> np.ndarray:
    labels = predicted_map(areas, frame.pixels.shape[:2], max(len(classes), 255))
    return labels if labels.dtype == np.uint8 else labels.astype(np.uint16)


@contextmanager
def _texture(sink: Sink, entry: str, predictor: Predictor) -> Iterator[Write]:
    picture = texture_picture(predictor)
    yield lambda frame, _: sink.put_image(f"{entry}/{frame.stem}.jpg", picture(frame.pixels))


def _as_text(name: str) -> str:
    """A spreadsheet would run ``=1+1``, and turn ``007`` or ``3-4`` into a number or a date."""
    if re.fullmatch(r"0|[1-9][0-9]{0,10}", name):  # It shows such a number just as it is written.
        return name
    formula = re.match(r"[\t\r]|\s*[=+\-@]", name)
    return f"'{name}" if formula or not re.search(r"[^\W\d_eE]", name) else name


def _csv_lines(rows: Iterable[Sequence[Any]]) -> list[bytes]:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return [text.getvalue().encode(errors="backslashreplace")]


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
def _table(sink: Sink, entry: str, predictor: Predictor) -> Iterator[Write]:
    # The BOM is how Excel knows UTF-8.
    file = sink.growing(entry, codecs.BOM_UTF8 + _csv_lines([_COLUMNS.split()])[0])
    classes = [_as_text(name) for name in predictor.classes]

    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        name = _as_text(os.fsencode(frame.source.name).decode(errors="backslashreplace"))
        rows = (
            [name, frame.number, number, classes[d["class_index"]], round(d["score"], 4), *figures]
            for number, d in enumerate(detections, start=1)
            for figures in [_measurements(d)]
        )
        file.add(_csv_lines(rows))

    yield write


def _dataset(sink: Sink, entry: str, predictor: Predictor) -> AbstractContextManager[Write]:
    """A copy of the images with the model's labels, to correct in a labelling tool."""
    kind = _semantic_dataset if predictor.family.semantic else _coco_dataset
    return kind(sink, entry, predictor.card)


def _copy_name(frame: Frame) -> str:
    """Only a TIFF holds any number of channels."""
    return f"{frame.stem}.{'png' if frame.pixels.shape[2] == 3 else 'tif'}"


@contextmanager
def _semantic_dataset(sink: Sink, entry: str, card: ModelCard) -> Iterator[Write]:
    names = "".join(f"{index} {name}\n" for index, name in enumerate(card.classes))
    sink.new_file(f"{entry}/classes.txt").write_bytes(names.encode(errors="backslashreplace"))

    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        sink.put_image(f"{entry}/images/{_copy_name(frame)}", frame.pixels)
        labels = _class_map(frame, detections, card.classes)
        sink.put_image(f"{entry}/labels/{frame.stem}.png", labels)

    yield write


@contextmanager
def _coco_dataset(sink: Sink, entry: str, card: ModelCard) -> Iterator[Write]:
    count = 0
    categories = [
        {"id": i, "name": name} for i, name in zip(card.category_ids, card.classes, strict=True)
    ]
    if card.keypoint_names:
        categories = [{**category, "keypoints": card.keypoint_names} for category in categories]
    about = {
        "info": {"description": "Model-labelled by panet predict"},
        "licenses": [],
        "categories": categories,
    }
    head = json.dumps(about)[:-1].encode() + b', "annotations": ['
    annotations = sink.growing(f"{entry}/annotations.json", head, b",", b"\n]}\n")
    images = sink.growing(".images", b"", b",")  # Only one list of a file can grow.

    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        nonlocal count
        name = frame.source.name if frame.number is None else _copy_name(frame)
        if frame.number is None:
            shutil.copyfile(frame.source.path, sink.new_file(f"{entry}/{name}"))
        else:
            sink.put_image(f"{entry}/{name}", frame.pixels)
        height, width = frame.pixels.shape[:2]
        image = {"id": frame.image_id, "file_name": name, "height": height, "width": width}
        images.add(line := _json_lines([image]))
        sink.reserve(len(line[0]) + 1)
        objects = []
        for detection in detections:
            count += 1
            found = {"id": count, **_coco_fields(frame, detection, card), "iscrowd": 0}
            box_area = detection["bbox"][2] * detection["bbox"][3]
            found["area"] = annotation_area(found) if "segmentation" in found else box_area  # type: ignore[arg-type]
            if "keypoints" in found:  # From a confidence to COCO's flag for a visible point.
                found["keypoints"] = [
                    2 if i % 3 == 2 else v for i, v in enumerate(found["keypoints"])
                ]
            objects.append(found)
        annotations.add(_json_lines(objects))

    yield write
    listed = images.path.read_bytes()
    images.path.unlink()
    annotations.write_at(annotations.end, b'\n], "images": [' + listed)


class Output(NamedTuple):
    entry: str  # its file or folder in the output folder
    writer: Callable[[Sink, str, Predictor], AbstractContextManager[Write]]


# Overlays come last, since they draw on the frame itself, and a video's frame cannot be taken back.
OUTPUTS = {
    "results": Output("predictions.json", _results),
    "dataset": Output("dataset", _dataset),
    "label-maps": Output("label_maps", _label_maps),
    "csv": Output("instances.csv", _table),
    "texture": Output("texture", _texture),
    "overlays": Output("overlays", _overlays),
}
