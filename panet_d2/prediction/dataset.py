"""A copy of the images with the model's labels, to correct in a labelling tool."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from detectron2.structures import BoxMode

from ..data.inputs import Frame
from ..data.semantic import predicted_map
from ..data.writers import open_writer
from ..inference.detections import Detection
from .sink import Request, Sink, Write

__all__ = ["class_map", "dataset"]

logger = logging.getLogger(__name__)


def dataset(sink: Sink, entry: str, request: Request) -> AbstractContextManager[Write]:
    as_maps = request.predictor.family.semantic and not request.format
    return (_label_maps if as_maps else _shapes)(sink, entry, request)


def class_map(frame: Frame, areas: Sequence[Detection], classes: list[str]) -> np.ndarray:
    labels = predicted_map(areas, frame.pixels.shape[:2], max(len(classes), 255))
    return labels if labels.dtype == np.uint8 else labels.astype(np.uint16)


def _copy_name(frame: Frame) -> str:
    """Only a TIFF holds any number of channels."""
    return f"{frame.stem}.{'png' if frame.pixels.shape[2] == 3 else 'tif'}"


@contextmanager
def _label_maps(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    classes = request.predictor.classes
    names = "".join(f"{index} {name}\n" for index, name in enumerate(classes))
    sink.new_file(f"{entry}/classes.txt").write_bytes(names.encode(errors="backslashreplace"))

    def write(frame: Frame, areas: Sequence[Detection]) -> None:
        sink.put_image(f"{entry}/images/{_copy_name(frame)}", frame.pixels)
        sink.put_image(f"{entry}/labels/{frame.stem}.png", class_map(frame, areas, classes))

    yield write


def _annotation(detection: Detection) -> dict[str, Any]:
    x, y, width, height = detection["bbox"]
    annotation = {
        key: value for key, value in detection.items() if key in ("segmentation", "score")
    }
    annotation |= {"category_id": detection["class_index"], "iscrowd": 0}
    annotation |= {"bbox": [x, y, x + width, y + height], "bbox_mode": BoxMode.XYXY_ABS}
    if "keypoints" in detection:  # To pixels' centres, with the flag for a visible point.
        points = np.reshape(detection["keypoints"], (-1, 3)) * [1, 1, 0] + [0.5, 0.5, 2]
        annotation["keypoints"] = points.ravel().tolist()
    return annotation


@contextmanager
def _shapes(sink: Sink, entry: str, request: Request) -> Iterator[Write]:
    card, most = request.predictor.card, 0
    writer = open_writer(
        sink.folder / entry,
        request.format or "coco",
        card.classes,
        category_ids=card.category_ids,
        keypoint_names=card.keypoint_names,
        description="Model-labelled by panet predict",
    )

    def write(frame: Frame, objects: Sequence[Detection]) -> None:
        nonlocal most
        name = frame.source.name if frame.number is None else _copy_name(frame)
        # The writer puts a frame's labels on the disk only with the next frame, or at the end, and
        # cannot take back a failed write. So there must be room now, and room in reserve.
        size = sum(500 + 30 * len(d.get("segmentation", {}).get("counts", "")) for d in objects)
        sink.reserve(max(size - most, 0) + 10 * len(name) + 300)
        most = max(most, size)
        sink.require_room(most + (1 << 16))
        height, width = frame.pixels.shape[:2]
        record: Any = {"file_name": name, "image_id": frame.image_id, "height": height}
        record |= {"width": width, "annotations": [_annotation(d) for d in objects]}
        copy = writer.add(record).relative_to(sink.folder).as_posix()
        sink.on_failure(writer.discard_last)
        if frame.number is None:
            shutil.copyfile(frame.source.path, sink.new_file(copy))
        else:
            sink.put_image(copy, frame.pixels)

    with writer:
        yield write
    for finding in writer.findings:
        logger.warning("%s", finding)
