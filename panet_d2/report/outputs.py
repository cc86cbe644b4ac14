"""The files that ``panet predict`` writes. Each writer takes one frame at a time and keeps none."""

import csv
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np

from ..data.dataset import annotation_area
from ..data.inputs import Frame
from ..data.semantic import predicted_map
from ..engine.detections import Detection
from ..engine.predictor import Predictor
from ..files import atomic_write, write_text
from ..layers.rle import crop, paint
from ..weights.checkpoint import ModelCard
from .overlay import draw
from .texture import texture_picture

__all__ = ["FOLDERS", "WRITERS", "Write"]

Write = Callable[[Frame, Sequence[Detection]], None]
FOLDERS = ("overlays", "label_maps", "dataset", "texture")


def _save_image(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    encoded, content = cv2.imencode(path.suffix, pixels)
    if not encoded:
        raise OSError(f"Cannot encode {path}")
    content.tofile(path)


@contextmanager
def _json_list(file: IO[bytes]) -> Iterator[Callable[[Any], None]]:
    separator = b"\n"

    def add(entry: Any) -> None:
        nonlocal separator
        file.write(separator + json.dumps(entry).encode())
        separator = b",\n"

    file.write(b"[")
    yield add
    file.write(b"\n]")


def _coco_fields(frame: Frame, detection: Detection, card: ModelCard) -> dict[str, Any]:
    shape = {key: value for key, value in detection.items() if key != "class_index"}
    return {
        "image_id": frame.image_id,
        "category_id": card.category_ids[detection["class_index"]],
        **shape,
    }


@contextmanager
def _results(folder: Path, predictor: Predictor) -> Iterator[Write]:
    card = predictor.card
    with atomic_write(folder / "predictions.json") as file, _json_list(file) as add:

        def write(frame: Frame, detections: Sequence[Detection]) -> None:
            place = {"file_name": frame.source.name} | (
                {} if frame.number is None else {"frame": frame.number}
            )
            for detection in detections:
                name = card.classes[detection["class_index"]]
                add({**place, "category": name, **_coco_fields(frame, detection, card)})

        yield write


@contextmanager
def _overlays(folder: Path, predictor: Predictor) -> Iterator[Write]:
    card = predictor.card
    video = cv2.VideoWriter()

    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        areas = predictor.family.semantic
        picture = draw(frame.bgr, detections, card.classes, areas=areas, in_place=True)
        path = (
            folder / "overlays" / f"{frame.source.stem}.{'jpg' if frame.number is None else 'mp4'}"
        )
        if frame.number is None:
            _save_image(path, picture)
            return
        if frame.number == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            if not video.open(str(path), codec, round(frame.rate, 2) or 25, picture.shape[1::-1]):
                raise OSError(f"Cannot write the video {path}")
        video.write(picture)

    try:
        yield write
    finally:
        video.release()


@contextmanager
def _label_maps(folder: Path, predictor: Predictor) -> Iterator[Write]:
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
                np.zeros(frame.bgr.shape[:2], np.int32 if many else np.uint16), masks[::-1]
            )
        _save_image(folder / "label_maps" / f"{frame.stem}.{'tif' if many else 'png'}", labels)

    yield write


def _class_map(frame: Frame, areas: Sequence[Detection], classes: list[str]) -> np.ndarray:
    labels = predicted_map(areas, frame.bgr.shape[:2], max(len(classes), 255))
    return labels if labels.dtype == np.uint8 else labels.astype(np.uint16)


@contextmanager
def _texture(folder: Path, predictor: Predictor) -> Iterator[Write]:
    picture = texture_picture(predictor)
    yield lambda frame, _: _save_image(folder / "texture" / f"{frame.stem}.jpg", picture(frame.bgr))


def _as_text(name: str) -> str:
    """A spreadsheet would run ``=1+1``, and turn ``007`` or ``3-4`` into a number or a date."""
    risky = name[:1] in tuple("=+-@\t\r") or not any(
        map(str.isalpha, name.lower().replace("e", ""))
    )
    return f"'{name}" if risky else name


@contextmanager
def _table(folder: Path, predictor: Predictor) -> Iterator[Write]:
    card = predictor.card
    # The BOM is how Excel knows UTF-8.
    with atomic_write(folder / "instances.csv") as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # type: ignore[type-var]
        rows = csv.writer(text)
        heading = "file frame instance class score x1 y1 x2 y2 area centroid_x centroid_y"
        rows.writerow(heading.split())

        def write(frame: Frame, detections: Sequence[Detection]) -> None:
            for number, detection in enumerate(detections, start=1):
                x, y, width, height = detection["bbox"]
                area, centre = width * height, [x + width / 2, y + height / 2]
                if "segmentation" in detection:
                    mask, left, top = crop(detection["segmentation"])
                    if area := int(np.count_nonzero(mask)):
                        moments = cv2.moments(mask.view(np.uint8))
                        centre = [
                            left + 0.5 + moments["m10"] / area,
                            top + 0.5 + moments["m01"] / area,
                        ]
                names = (
                    _as_text(frame.source.name),
                    _as_text(card.classes[detection["class_index"]]),
                )
                figures = (round(v, 2) for v in (x, y, x + width, y + height, area, *centre))
                rows.writerow(
                    [
                        names[0],
                        frame.number,
                        number,
                        names[1],
                        round(detection["score"], 4),
                        *figures,
                    ]
                )

        yield write
        text.detach()


def _dataset(folder: Path, predictor: Predictor) -> AbstractContextManager[Write]:
    """A copy of the images with the model's labels, to correct in a labelling tool."""
    folder = folder / "dataset"
    if any((folder / name).exists() for name in ("annotations.json", "classes.txt")):
        raise ValueError(
            f"{folder} exists, and may hold corrections; move it, or choose another --output"
        )
    folder.mkdir(exist_ok=True)
    return (_semantic_dataset if predictor.family.semantic else _coco_dataset)(
        folder, predictor.card
    )


@contextmanager
def _semantic_dataset(folder: Path, card: ModelCard) -> Iterator[Write]:
    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        _save_image(folder / "images" / f"{frame.stem}.png", frame.bgr)
        labels = _class_map(frame, detections, card.classes)
        _save_image(folder / "labels" / f"{frame.stem}.png", labels)

    yield write
    write_text(folder / "classes.txt", "".join(f"{i} {n}\n" for i, n in enumerate(card.classes)))


@contextmanager
def _coco_dataset(folder: Path, card: ModelCard) -> Iterator[Write]:
    count = 0
    categories = [
        {"id": i, "name": name} for i, name in zip(card.category_ids, card.classes, strict=True)
    ]
    if card.keypoint_names:
        categories = [{**category, "keypoints": card.keypoint_names} for category in categories]
    head = {
        "info": {"description": "Model-labelled by panet predict"},
        "licenses": [],
        "categories": categories,
    }

    def write(frame: Frame, detections: Sequence[Detection]) -> None:
        nonlocal count
        name = frame.source.name if frame.number is None else f"{frame.stem}.png"
        if frame.number is None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(frame.source.path, folder / name)
        else:
            _save_image(folder / name, frame.bgr)
        height, width = frame.bgr.shape[:2]
        add_image({"id": frame.image_id, "file_name": name, "height": height, "width": width})
        for detection in detections:
            count += 1
            entry = {"id": count, **_coco_fields(frame, detection, card), "iscrowd": 0}
            box_area = detection["bbox"][2] * detection["bbox"][3]
            entry["area"] = annotation_area(entry) if "segmentation" in entry else box_area  # type: ignore[arg-type]
            if "keypoints" in entry:  # From a confidence to COCO's flag for a visible point.
                entry["keypoints"] = [
                    2 if i % 3 == 2 else v for i, v in enumerate(entry["keypoints"])
                ]
            add_annotation(entry)

    with (
        atomic_write(folder / "annotations.json") as file,
        tempfile.TemporaryFile(dir=folder) as spool,
    ):
        file.write(json.dumps(head)[:-1].encode() + b', "images": ')
        with _json_list(file) as add_image, _json_list(spool) as add_annotation:
            yield write
        file.write(b', "annotations": ')
        spool.seek(0)
        shutil.copyfileobj(spool, file)
        file.write(b"}\n")


WRITERS: dict[str, Callable[[Path, Predictor], AbstractContextManager[Write]]] = {
    "overlays": _overlays,
    "results": _results,
    "dataset": _dataset,
    "label-maps": _label_maps,
    "csv": _table,
    "texture": _texture,
}
