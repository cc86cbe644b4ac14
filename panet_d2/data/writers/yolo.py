"""YOLO, as Ultralytics lays it out: ``images/``, ``labels/`` and ``data.yaml``."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ...masks.rle import to_rle
from ..dataset import Annotation, Record, objects_in
from .base import DatasetWriter
from .outlines import Part, is_faithful, joined, trace

__all__ = ["YoloWriter"]

_DIGITS = 7


class YoloWriter(DatasetWriter):
    """A line holds a mask or keypoints, never both. The first object decides for the whole set."""

    title = "YOLO"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._splits: set[str] = set()
        self._kind = ""  # "masks", "boxes" or "keypoints"

    def image_folder(self, split: str) -> Path:
        return self.folder / "images" / split

    def write(self, record: Record, image: Path) -> None:
        self._splits.add(record.get("split", ""))
        objects = objects_in(record)
        if regions := len(record["annotations"]) - len(objects) + len(record.get("ignored", ())):
            self.cannot_hold("crowds and regions to ignore", image, objects=regions)
        lines = [
            f"{annotation['category_id']} {' '.join(f'{n:.{_DIGITS}g}' for n in numbers)}\n"
            for annotation in objects
            if (numbers := self._numbers(annotation, record, image))
        ]
        path = self.folder / "labels" / image.relative_to(self.folder / "images")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".txt").write_text("".join(lines), "ascii")

    def _numbers(self, annotation: Annotation, record: Record, image: Path) -> list[float]:
        size, masked = np.array([record["width"], record["height"]]), "segmentation" in annotation
        kind = "masks" if masked else "keypoints" if self.keypoint_names else "boxes"
        self._kind = self._kind or kind
        if self._kind != "keypoints" and any(annotation.get("keypoints", ())[2::3]):
            self.cannot_hold("keypoints beside masks, so only the masks are written", image)
        if self._kind == "keypoints" and masked:
            self.cannot_hold("masks beside keypoints, so only their boxes are written", image)
        elif masked != (self._kind == "masks"):
            self.report("Boxes and masks are mixed, which Ultralytics cannot train on", image.name)
        if masked and self._kind != "keypoints":
            return self._outline(annotation, record, image).ravel().tolist()
        near, far = np.reshape(annotation["bbox"], (2, 2)) / size
        numbers = [*(near + far) / 2, *(far - near)]
        if self._kind == "keypoints":
            listed = annotation.get("keypoints") or [0, 0, 0] * len(self.keypoint_names)
            points = np.reshape(listed, (-1, 3))
            numbers += [*np.where(points[:, 2:] > 0, points / [*size, 1], 0).ravel()]
        return numbers

    def _outline(self, annotation: Annotation, record: Record, image: Path) -> np.ndarray:
        if not (parts := self.parts(annotation, record, image)):
            return np.empty(0)
        size = np.array([record["width"], record["height"]])
        outline = _in_fractions(parts, size)
        if isinstance(drawn := annotation["segmentation"], list):
            # Joining parts that overlap, clipping and rounding can each change what was drawn.
            mask = to_rle(drawn, record["height"], record["width"])
            if not is_faithful([outline * size], mask):
                parts = trace(mask) or parts
                outline = _in_fractions(parts, size)
        if sum(map(len, parts)) > 1:
            self.cannot_hold("holes and parts, so a line of no width joins them", image)
        return outline

    def finish(self) -> None:
        # Ultralytics requires both keys, so a set with no split names its images twice.
        folders = {split: f"images/{split}" for split in self._splits if split}
        train = folders.get("train", "images")
        settings: dict[str, Any] = {"description": self.description} if self.description else {}
        settings |= {"train": train, "val": folders.get("val", train)}
        settings["names"] = dict(enumerate(self.classes))
        if self._kind == "keypoints":
            names = self.keypoint_names
            settings |= {"kpt_shape": [len(names), 3], "kpt_names": {0: names}}
            if self.keypoint_flip_map:
                mirror = {a: b for pair in self.keypoint_flip_map for a, b in (pair, pair[::-1])}
                settings["flip_idx"] = [names.index(mirror.get(name, name)) for name in names]
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        (self.folder / "data.yaml").write_text(text, "utf-8")


def _in_fractions(parts: list[Part], size: np.ndarray) -> np.ndarray:
    """One outline, inside the image, since Ultralytics refuses points outside it."""
    fractions = (joined([ring for part in parts for ring in part]) / size).clip(0, 1)
    # Rounded up, as pycocotools rounds a point that lies just between two of its steps.
    return np.ceil(fractions * 10**_DIGITS) / 10**_DIGITS
