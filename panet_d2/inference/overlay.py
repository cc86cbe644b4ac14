"""Masks, boxes and labels drawn over an image. The work stays inside each object's box."""

import colorsys
import functools
from collections.abc import Sequence
from importlib.resources import files

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.channels import as_picture
from ..data.dataset import Dataset, Record
from ..data.images import read_record_image
from ..masks.rle import crop, to_rle
from .detections import Detection

__all__ = ["draw", "labels_as_detections", "sample_sheet"]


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
    return ImageFont.truetype(str(files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"), size)


def draw(
    pixels: np.ndarray,
    detections: Sequence[Detection],
    classes: Sequence[str],
    *,
    scores: bool = True,
    areas: bool = False,
    in_place: bool = False,
) -> np.ndarray:
    """The image, or a copy, in BGR with the objects on it, coloured by class if there are several.

    ``areas`` says that each is all of a class's pixels, which is then named at its widest spot.
    """
    canvas = as_picture(pixels)
    if canvas is pixels and not in_place:
        canvas = canvas.copy()
    scale = max(canvas.shape[:2])
    size = max(min(scale // 55, 60), 9)
    ordered = sorted(detections, key=lambda d: -d["bbox"][2] * d["bbox"][3])
    colours = [_colour(d["class_index"] if len(classes) > 1 else i) for i, d in enumerate(ordered)]
    for detection, colour in zip(ordered, colours, strict=True):
        left, top, width, height = (round(value) for value in detection["bbox"])
        line = max(min(scale // 700, min(width, height) // 30), 1)
        if "segmentation" not in detection:
            cv2.rectangle(canvas, (left, top), (left + width, top + height), colour, line)
        else:
            mask, left, top = crop(detection["segmentation"])
            if mask.size:
                region = canvas[top : top + mask.shape[0], left : left + mask.shape[1]]
                tint = np.hstack([np.eye(3) * 0.6, np.array(colour)[:, None] * 0.4])
                cv2.copyTo(cv2.transform(region, tint), mask.view(np.uint8), region)
                rings, _ = cv2.findContours(
                    mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
                )
                cv2.drawContours(canvas, rings, -1, colour, line, offset=(left, top))
        for x, y, confidence in np.reshape(detection.get("keypoints", ()), (-1, 3)):
            if confidence > 0.05:
                cv2.circle(canvas, (round(x), round(y)), 2 * line, (255, 255, 255), -1)
    for detection in ordered:
        text = classes[detection["class_index"]] + (
            f" {detection['score']:.2f}" if scores and not areas else ""
        )
        label = _label(text, size)
        left, top, width, _ = (max(round(value), 0) for value in detection["bbox"])
        if areas:
            mask, left, top = crop(detection["segmentation"])
            depth = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L1, 3)
            _, reach, _, (x, y) = cv2.minMaxLoc(depth)
            left, top = max(left + x - label.shape[1] // 2, 0), max(top + y - size // 2, 0)
            width = round(3 * reach)
        # A label much wider than its object would hide the neighbours.
        if label.shape[1] <= 2 * width or len(ordered) <= 5:
            region = canvas[top : top + label.shape[0], left : left + label.shape[1]]
            region[:] = np.maximum(region // 3, label[: region.shape[0], : region.shape[1], None])
    return canvas


def labels_as_detections(record: Record) -> list[Detection]:
    """A record's objects in the form that :func:`draw` takes."""
    detections = []
    for annotation in (a for a in record["annotations"] if not a["iscrowd"]):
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
