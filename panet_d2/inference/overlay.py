"""Masks, boxes and labels drawn over an image. The work stays inside each object's box."""

import colorsys
import functools
import itertools
import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.channels import as_picture
from ..data.dataset import Dataset, Record, objects_in
from ..data.images import read_record_image
from ..masks.rle import crop, to_rle
from .detections import Detection

__all__ = ["Shape", "draw", "draw_shapes", "labels_as_detections", "sample_sheet"]

_GREY = 170, 170, 170
_FONT = "mpl-data/fonts/ttf/DejaVuSans.ttf"  # in matplotlib's package


def _colour(number: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep successive hues far apart.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.75, 1))


@functools.lru_cache(maxsize=4096)
def _label(text: str, size: int) -> np.ndarray:
    """(H, W) coverage. OpenCV's own fonts have nothing but ASCII."""
    font = _font(size)
    picture = Image.new("L", (int(font.getlength(text)) + 3, size + 3))
    ImageDraw.Draw(picture).text((1, 0), text, 255, font)
    return np.asarray(picture)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    package: Any = find_spec("matplotlib")  # Importing it would cost time and memory.
    return ImageFont.truetype(Path(package.origin).parent / _FONT, size)


class Shape(NamedTuple):
    detection: Detection
    colour: tuple[int, ...]  # BGR
    texts: Sequence[str]  # Its label is the first of these for which there is room.
    must_be_named: bool = False  # The label may hide the object, however many others there are.


def draw(
    pixels: np.ndarray,
    detections: Sequence[Detection],
    classes: Sequence[str],
    *,
    scores: bool = True,
    areas: bool = False,
    tracked: bool = False,
    in_place: bool = False,
) -> np.ndarray:
    """The image, or a copy, in BGR with the objects on it, coloured by class if there are several.

    Args:
        areas: each is all of a class's pixels, and has no score.
        tracked: colours and labels are the tracks', and an object without one is grey.
    """
    shapes = []
    for number, d in enumerate(detections):
        name, score = classes[d["class_index"]], f"{d['score']:.2f}"
        colour = _colour(d["class_index"] if len(classes) > 1 else number)
        texts = [f"{name} {score}", name if len(classes) > 1 else score]
        if tracked and "track" in d:
            colour, texts = _colour(d["track"]), [f"{name} #{d['track']}", f"#{d['track']}"]
        elif tracked:
            colour = _GREY
        shapes.append(Shape(d, colour, texts if scores and not areas else [name], "track" in d))
    canvas = as_picture(pixels)
    return draw_shapes(canvas.copy() if canvas is pixels and not in_place else canvas, shapes)


def draw_shapes(canvas: np.ndarray, shapes: Sequence[Shape], scale: int = 0) -> np.ndarray:
    """Draw on a BGR image, with lines and letters to suit a view of ``scale`` pixels across."""
    scale = scale or max(canvas.shape[:2])
    ordered = sorted(shapes, key=lambda shape: -math.prod(shape.detection["bbox"][2:]))
    patches = [_draw_shape(canvas, shape, scale) for shape in ordered]
    labels = _Labels(canvas, size=max(min(scale // 55, 60), 9), crowded=len(shapes) > 5)
    # Small objects lie on top, and have the least choice of a place.
    for shape, patch in zip(ordered[::-1], patches[::-1], strict=True):
        labels.add(shape, *patch)
    return canvas


def _draw_shape(canvas: np.ndarray, shape: Shape, scale: int) -> tuple[np.ndarray, int, int]:
    """Returns where its label may go: a mask, with its left and top."""
    detection, colour = shape.detection, shape.colour
    left, top, width, height = (max(round(value), 0) for value in detection["bbox"])
    line = max(min(scale // 700, min(width, height) // 30), 1)
    mask: np.ndarray
    if "segmentation" not in detection:
        cv2.rectangle(canvas, (left, top), (left + width, top + height), colour, line)
        # The label of a box goes near its top, where it hides little.
        mask = np.ones(canvas[top : top + height // 4 + 1, left : left + width].shape[:2], bool)
    else:
        mask, left, top = crop(detection["segmentation"])
        if mask.size:
            region = canvas[top : top + mask.shape[0], left : left + mask.shape[1]]
            tint = np.hstack([np.eye(3) * 0.6, np.array(colour)[:, None] * 0.4])
            cv2.copyTo(cv2.transform(region, tint), mask.view(np.uint8), region)
            rings, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
            cv2.drawContours(canvas, rings, -1, colour, line, offset=(left, top))
    for x, y, confidence in np.reshape(detection.get("keypoints", ()), (-1, 3)):
        if confidence > 0.05:
            cv2.circle(canvas, (round(x), round(y)), 2 * line, (255, 255, 255), -1)
    return mask, left, top


class _Labels:
    """Puts each label deep inside what shows of its mask, and never over another label."""

    def __init__(self, canvas: np.ndarray, size: int, crowded: bool) -> None:
        self._canvas, self._size, self._crowded = canvas, size, crowded
        self._cell = max(canvas.shape[:2]) // 2000 + 1  # The two maps are coarse on large images.
        shape = [side // self._cell + 1 for side in canvas.shape[:2]]
        self._covered, self._written = np.zeros((2, *shape), bool)

    def add(self, shape: Shape, mask: np.ndarray, left: int, top: int) -> None:
        labels = [_label(text, self._size) for text in shape.texts]
        if self._crowded:  # Labels must not hide the objects, or their neighbours.
            most, shortest = np.count_nonzero(mask) / 2, labels[-1:] * shape.must_be_named
            labels = [x for x in labels if x.size <= most and x.shape[1] <= 1.5 * mask.shape[1]]
            labels = labels or shortest
        cell, coarse = self._cell, mask[:: self._cell, :: self._cell]
        covered = self._covered[top // cell :, left // cell :][: len(coarse), : coarse.shape[1]]
        if labels and coarse.size:
            showing = coarse & ~covered
            places = _deepest(showing if showing.any() else coarse) * cell + [top, left]
            for label, (y, x) in itertools.product(labels, places.tolist()):
                if self._write(label, x, y):
                    break
        covered |= coarse

    def _write(self, label: np.ndarray, x: int, y: int) -> bool:
        """Centred there, as far as the image's edges allow, unless another label is in the way."""
        (height, width), (rows, columns), cell = label.shape, self._canvas.shape[:2], self._cell
        top = max(min(y - height // 2, rows - height), 0)
        left = max(min(x - width // 2, columns - width), 0)
        bottom, right = top + height, left + width
        written = self._written[top // cell : -(-bottom // cell), left // cell : -(-right // cell)]
        if written.any():
            return False
        written[:], region = True, self._canvas[top:bottom, left:right]
        region[:] = np.maximum(region // 3, label[: len(region), : region.shape[1], None])
        return True


def _deepest(mask: np.ndarray) -> np.ndarray:
    """The row and column of up to 30 places in a mask, from its middle to its edge."""
    step = max(min(mask.shape) // 24, 1)
    if not mask[::step, ::step].any():  # It is as thin as a line.
        step = 1
    inside = np.pad(mask[::step, ::step], 1).view(np.uint8)
    depth = cv2.distanceTransform(inside, cv2.DIST_L2, 3)[1:-1, 1:-1]
    order = np.argsort(-depth, axis=None, kind="stable")[: np.count_nonzero(depth)]
    return np.stack(np.divmod(order[:: len(order) // 30 + 1], depth.shape[1]), 1) * step


def labels_as_detections(record: Record) -> list[Detection]:
    """A record's objects in the form that :func:`draw` takes."""
    detections = []
    for annotation in objects_in(record):
        x0, y0, x1, y1 = annotation["bbox"]
        box = [x0, y0, x1 - x0, y1 - y0]
        detection: Detection = {"class_index": annotation["category_id"], "score": 1.0, "bbox": box}
        if "segmentation" in annotation:
            detection["segmentation"] = to_rle(
                annotation["segmentation"], record["height"], record["width"]
            )
        detections.append(detection)
    return detections


def sample_sheet(dataset: Dataset, columns: int = 4, rows: int = 3, cell: int = 400) -> np.ndarray:
    """Evenly spaced images of a dataset with their labels, on one BGR sheet."""
    count = min(columns * rows, len(dataset.records))
    columns = min(columns, count)
    sheet = np.full((-(-count // columns) * cell, columns * cell, 3), 255, np.uint8)
    for number in range(count):
        record = dataset.records[number * len(dataset.records) // count]
        picture = draw(
            read_record_image(record),
            labels_as_detections(record),
            dataset.classes,
            scores=False,
            areas=dataset.semantic,
        )
        factor = (cell - 8) / max(picture.shape)
        size = [max(round(side * factor), 1) for side in picture.shape[1::-1]]
        top, left = (place * cell + 4 for place in divmod(number, columns))
        picture = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
        sheet[top : top + size[1], left : left + size[0]] = picture
    return sheet
