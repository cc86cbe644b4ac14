"""The files that ``panet predict`` writes. Each writer takes one frame at a time and keeps none."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..data.inputs import Frame, Input
from ..inference.detections import Detection
from ..inference.overlay import draw
from ..masks.rle import paint
from . import tables
from .dataset import class_map, dataset
from .sink import Request, Sink, Write
from .texture import texture_picture

__all__ = ["OUTPUTS"]


@contextmanager
def _results(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    card, thresholds = request.predictor.card, request.predictor.thresholds
    file = sink.growing(entry, b"[", b",", b"\n]")

    def line(frame: Frame, detection: Detection) -> bytes:
        result: dict[str, Any] = {"file_name": frame.source.name, "image_id": frame.image_id}
        result |= {} if frame.number is None else {"frame": frame.number}
        result |= detection
        index = result.pop("class_index")
        result |= {"category": card.classes[index], "category_id": card.category_ids[index]}
        result["counted"] = detection["score"] >= thresholds[index]
        return b"\n" + json.dumps(result).encode()

    yield lambda frame, detections: file.add([line(frame, detection) for detection in detections])


@contextmanager
def _overlays(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    video: Any = None
    filmed: Input | None = None
    classes, areas = request.predictor.classes, request.predictor.family.semantic
    tracked = request.tracks is not None

    def write(frame: Frame, objects: Sequence[Detection]) -> None:
        nonlocal video, filmed
        if video and frame.source is not filmed:
            ended, video = video, None
            ended.close()
        picture = draw(frame.pixels, objects, classes, areas=areas, tracked=tracked, in_place=True)
        if not frame.source.is_video:
            sink.put_image(f"{entry}/{frame.stem}.jpg", picture)
            return
        if not video:
            from .video import Video  # FFmpeg is loaded only for a video.

            name, filmed = f"{entry}/{frame.source.stem}.mp4", frame.source
            video = Video(sink, name, frame.rate, *picture.shape[:2])
        video.write(picture)

    try:
        yield write
    finally:
        if video:
            video.close()


@contextmanager
def _label_maps(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    predictor = request.predictor
    if not (predictor.family.semantic or predictor.cfg.MODEL.MASK_ON):
        raise ValueError("--save label-maps needs a model that predicts masks")

    def write(frame: Frame, objects: Sequence[Detection]) -> None:
        many = len(objects) > np.iinfo(np.uint16).max
        if predictor.family.semantic:
            labels = class_map(frame, objects, predictor.classes)
        else:
            # Where objects overlap, the one with the higher score is drawn last.
            masks = [(number, d["segmentation"]) for number, d in enumerate(objects, start=1)]
            blank = np.zeros(frame.pixels.shape[:2], np.int32 if many else np.uint16)
            labels = paint(blank, masks[::-1])
        sink.put_image(f"{entry}/{frame.stem}.{'tif' if many else 'png'}", labels)

    yield write


@contextmanager
def _texture(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    picture = texture_picture(request.predictor)
    yield lambda frame, _: sink.put_image(f"{entry}/{frame.stem}.jpg", picture(frame.pixels))


class Output(NamedTuple):
    entry: str  # its file or folder in the output folder
    writer: Callable[[Sink, str, Request], AbstractContextManager[Write]]


# Overlays come last, since they draw on the frame itself, and a video's frame cannot be taken back.
OUTPUTS = {
    "results": Output("predictions.json", _results),
    "dataset": Output("dataset", dataset),
    "label-maps": Output("label_maps", _label_maps),
    "csv": Output("instances.csv", tables.instances),
    "counts": Output("counts.csv", tables.counts),
    "tracks": Output("tracks.csv", tables.tracks),
    "texture": Output("texture", _texture),
    "overlays": Output("overlays", _overlays),
}
