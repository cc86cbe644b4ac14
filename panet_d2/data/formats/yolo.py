"""YOLO: one text file an image, with a polygon, a box, or a box with keypoints on each line."""

import functools
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from ...files import read_text
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..images import is_image, list_files
from ..inventory import Inventory
from ..locate import entry_named, list_folder
from ..names import fold
from ..pairing import folded_stem
from ..shapes import whole_number
from .yolo_settings import class_names, find_settings, keypoint_metadata, listed_images

__all__ = ["LabelFiles", "has_yolo_lines", "read_yolo"]

_LINE = re.compile(rb"^\W{0,16}\d[\d.]*([ \t,;]+[-+.\deE]+){4}", re.MULTILINE)


def has_yolo_lines(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return bool(_LINE.search(file.read(1024).replace(b"\0", b"")))
    except OSError:
        return False


class LabelFiles:
    """The last ``images`` folder of an image's path becomes ``labels``; or its file lies beside."""

    def __init__(self) -> None:
        self._listing = functools.cache(list_folder)
        self.folders = functools.cache(self._folders)

    def _folders(self, folder: Path) -> tuple[Path, ...]:
        parts = folder.parts
        for last in (n for n in reversed(range(len(parts))) if fold(parts[n]) == "images"):
            twin = Path(*parts[:last])
            for name in ("labels", *parts[last + 1 :]):
                twin = entry_named(twin, name) or twin / name
            return twin, folder
        return (folder,)

    def of(self, image: Path) -> Path | None:
        name = f"{image.stem}.txt"
        for folder in self.folders(image.parent):
            entries = self._listing(str(folder))
            # On a system that tells A.jpg from a.jpg, a.txt belongs to only one of them.
            unique = self._listing(str(image.parent)).get(fold(image.name)) in (image.name, None)
            if entries.get(name) == name:
                return folder / name
            if unique and (entry := entries.get(fold(name))):
                return folder / entry
        return None


def read_yolo(source: Path, files: list[Path], inventory: Inventory) -> Dataset:
    """``source`` is the dataset's YAML file, its folder, or the folder of one split."""
    builder, (path, settings) = DatasetBuilder(source, inventory), find_settings(source)
    inventory.use(*filter(None, [path]))
    builder.described_as(settings.get("description"))
    class_of: dict[int, int] = {}
    per_point = 0
    try:
        for number, name in class_names(settings).items():
            class_of[number] = builder.add_class(name, number)
        builder.metadata, per_point = keypoint_metadata(settings)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path} cannot be used: {error}") from error
    images: dict[Path, Any] = {}
    label_files = LabelFiles()
    if path and source in (path, path.parent):
        images = listed_images(path, settings, inventory)
    if "train" not in images.values():
        files = files if source.is_dir() else inventory.list_files(source.parent, splits=True)
        images = dict.fromkeys(_images_among(files, label_files)) | images
    used, lines = set(), _Lines(builder, class_of, per_point)
    for image, split in progress_bar(sorted(images.items(), key=lambda p: p[0].parts), "images"):
        its_labels = list(filter(None, [label_files.of(image)]))
        used.update(its_labels)
        if builder.sets_aside(image, *its_labels, split=split):
            continue
        record = builder.add_image(image, *its_labels, split=split)
        if its_labels:
            lines.read(record, its_labels[0])
        elif record["height"]:
            builder.report("note", "Images with no label file were read as empty", image)
    for image, labels in _orphans(images, label_files, used, inventory):
        if not builder.sets_aside(image, labels):
            lines.read(builder.add_image(image, labels), labels)
    if lines.like_poses and all(lines.like_poses):
        message = "The lines look like boxes with keypoints; give kpt_shape in the dataset's YAML"
        builder.report("fault", message, source)
    if not settings.get("names"):
        builder.report("note", "No class names were found, so the numbers are used", source)
    return builder.finish()


def _images_among(files: list[Path], label_files: LabelFiles) -> list[Path]:
    """Where there is an ``images`` folder, unlabelled pictures outside it are not negatives."""
    images = list(filter(is_image, files))
    inside = [i for i in images if len(label_files.folders(i.parent)) > 1 or label_files.of(i)]
    return inside if any(len(label_files.folders(i.parent)) > 1 for i in inside) else images


def _image_folders(images: dict[Path, Any], label_files: LabelFiles) -> list[Path]:
    """Those of these images, and those among them of which only the labels are left."""
    folders, scopes = set(), defaultdict(list)
    for folder, split in {(image.parent, split) for image, split in images.items()}:
        folders.add(folder)
        top = next((f for f in (folder, *folder.parents) if fold(f.name) == "images"), None)
        scopes[top, split].append(folder)
    for scope in {Path(os.path.commonpath(inner)) for (top, _), inner in scopes.items() if top}:
        if (twin := label_files.folders(scope)[0]).is_dir():
            folders |= {scope / f.relative_to(twin) for f in {p.parent for p in list_files(twin)}}
    return sorted(folders)


def _orphans(
    images: dict[Path, Any], label_files: LabelFiles, used: set[Path], inventory: Inventory
) -> list[tuple[Path, Path]]:
    """Each label file among these images' own whose image does not exist, after that image."""
    orphans = []
    for folder in _image_folders(images, label_files):
        stems = {folded_stem(p) for p in map(Path, list_folder(str(folder))) if is_image(p)}
        for home in label_files.folders(folder):
            names = sorted(set(list_folder(str(home)).values()))
            texts = [home / name for name in names if re.match(r"(?i)[^.].*\.txt$", name)]
            inventory.expect(texts)
            orphans += [
                (folder / f"{text.stem}.jpg", text)
                for text in texts
                if text not in used and folded_stem(text) not in stems and has_yolo_lines(text)
            ]
    return [(image, text) for image, text in orphans if not os.path.exists(image)]


class _Lines:
    """Adds the objects of label files. ``per_point`` is 0, or the numbers for each keypoint."""

    def __init__(self, builder: DatasetBuilder, class_of: dict[int, int], per_point: int) -> None:
        self.builder, self.class_of, self.per_point = builder, class_of, per_point
        self.like_poses: list[bool] = []

    def read(self, record: Record, path: Path) -> None:
        with self.builder.reading(path):
            for number, line in enumerate(read_text(path).splitlines(), start=1):
                if values := line.split():
                    where = f"{path.name}, line {number}"
                    with self.builder.reading(where, objects=1):
                        shape = self._shape(np.array(values[1:], float), record)
                        self.builder.add_object(record, self._class(values[0]), where, **shape)

    def _class(self, text: str) -> int:
        number = whole_number(text)
        if number < 0 or (self.class_of and number not in self.class_of):
            raise ValueError(f"class {number} is not among the names")
        return self.class_of[number] if self.class_of else self.builder.add_class(number, number)

    def _shape(self, numbers: np.ndarray, record: Record) -> dict[str, Any]:
        size, shape = (record["width"], record["height"]), {}
        if self.per_point:
            numbers, shape["keypoints"] = numbers[:4], self._keypoints(numbers[4:], size)
        if len(numbers) < 4 or len(numbers) % 2:
            raise ValueError(
                f"{len(numbers)} numbers are neither a box nor a polygon; keypoints need kpt_shape"
            )
        points = _in_pixels(numbers.reshape(-1, 2), size)
        if not self.per_point and all(self.like_poses[-1:]):
            self.like_poses.append(_is_like_pose(numbers.reshape(-1, 2)))
        if len(points) == 2:
            return {**shape, "box": [*(points[0] - points[1] / 2), *(points[0] + points[1] / 2)]}
        return {"mask": [points.ravel().tolist()]}

    def _keypoints(self, numbers: np.ndarray, size: tuple[int, int]) -> list[float]:
        expected = len(self.builder.metadata["keypoint_names"]) * self.per_point
        if len(numbers) != expected:
            raise ValueError(
                f"kpt_shape asks for {expected} numbers after the box, not {len(numbers)}"
            )
        points = numbers.reshape(-1, self.per_point)
        # Without a flag, a point that is not labelled is written as 0, 0 or below.
        labelled = np.asarray((points[:, :2] >= 0).all(1) & points[:, :2].any(1))
        flags = np.ceil(points[:, 2]).clip(0, 2) if self.per_point == 3 else 2.0 * labelled
        places = _in_pixels(np.where(flags[:, None] > 0, points[:, :2], 0), size)
        return np.column_stack([places, flags]).ravel().tolist()


def _in_pixels(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if not np.abs(points - 0.5).max() <= 1:
        raise ValueError("coordinates must be fractions of the image's size, not pixels")
    return points * size


def _is_like_pose(points: np.ndarray) -> bool:
    """Whether it is a box that holds the other points, which as an outline would cross itself."""
    centre, sides, rest = points[0], points[1], points[2:]
    inside = (np.abs(rest - centre) <= sides / 2 + 0.02).all(1) | ~rest.any(1)
    return 4 <= len(rest) <= 200 and bool(inside.all()) and not shapely.LinearRing(points).is_simple
