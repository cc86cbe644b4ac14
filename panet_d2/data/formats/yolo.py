"""YOLO: one text file an image, with a polygon or a box on each line."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ...files import read_text
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..images import is_image, list_files
from ..locate import split_named
from ..shapes import whole_number

__all__ = ["label_file", "read_yolo"]


def label_file(image: Path) -> Path:
    """The last ``images`` folder of the path becomes ``labels``; with none, it lies beside."""
    parts = list(image.with_suffix(".txt").parts)
    if "images" in parts:
        last = len(parts) - 1 - parts[::-1].index("images")
        if Path(*parts[:last], "labels").is_dir():
            parts[last] = "labels"
    return Path(*parts)


def read_yolo(source: Path) -> Dataset:
    """``source`` is the dataset's YAML file, its folder, or the folder of one split."""
    builder = DatasetBuilder(source)
    home, settings = _find_settings(source)
    names = settings.get("names") or {}
    names = dict(enumerate(names)) if isinstance(names, list) else names
    class_of: dict[int, int] = {}
    with builder.reading(f"{home}, names"):
        for number, name in sorted((whole_number(key), name) for key, name in names.items()):
            class_of[number] = builder.add_class(name, number)
    folder = source if source.is_dir() else source.parent
    if home == folder and settings.get("train"):
        # Some datasets name one folder for both; it is then simply not split.
        images = {
            image: split
            for split in ("val", "train")
            for image in _listed_images(home, settings, split)
        }
    else:
        images = {
            image: split_named(image.relative_to(folder)) or "train"
            for image in filter(is_image, list_files(folder))
        }
    for image, split in sorted(images.items()):
        if split == "test":
            continue
        record, labels = builder.add_image(image, split=split), label_file(image)
        if not labels.is_file():
            builder.report("note", "Images with no label file were read as empty", image)
            continue
        for number, line in enumerate(read_text(labels).splitlines(), start=1):
            where = f"{labels.name}, line {number}"
            with builder.reading(where):
                if values := line.split():
                    own = whole_number(values[0])
                    if names and own not in class_of:
                        raise ValueError(f"class {own} is not among the names")
                    index = class_of[own] if names else builder.add_class(own, own)
                    builder.add_object(record, index, where, **_shape(values[1:], record))
    if not names:
        builder.report("note", "No class names were found, so the numbers are used", source)
    return builder.finish()


def _shape(values: list[str], record: Record) -> dict[str, Any]:
    numbers = np.array(values, float)
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError(f"{len(numbers)} numbers are neither a box nor a polygon")
    if np.abs(numbers - 0.5).max() > 1:
        raise ValueError("coordinates must be fractions of the image's size, not pixels")
    points = numbers.reshape(-1, 2) * (record["width"], record["height"])
    if len(points) == 2:
        return {"box": [*(points[0] - points[1] / 2), *(points[0] + points[1] / 2)]}
    return {"mask": [points.ravel().tolist()]}


def _find_settings(source: Path) -> tuple[Path, dict[str, Any]]:
    """The nearest YAML file with class names, or list of them, and the folder that it is in."""
    for folder in [source, *source.parents[:2]]:
        found = []
        for path in [folder] if folder.is_file() else sorted(folder.glob("*.y*ml")):
            try:
                # Every value stays text: a class may be called "no" or "007".
                settings = yaml.load(read_text(path), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise ValueError(f"{path} is not valid YAML: {error}") from error
            if isinstance(settings, dict) and "names" in settings:
                found.append((path, settings))
        if len(found) > 1:
            raise ValueError(f"Name one of these files: {', '.join(str(p) for p, _ in found)}")
        if found:
            return found[0][0].parent, found[0][1]
        if folder.is_file():
            raise ValueError(f"{folder} is not a YOLO dataset file: it has no class names")
        for name in ("classes.txt", "obj.names", "labels/classes.txt"):
            if (folder / name).is_file():
                return folder, {"names": read_text(folder / name).strip().splitlines()}
    return source, {}


def _listed_images(home: Path, settings: dict[str, Any], split: str) -> list[Path]:
    entries = settings.get(split) or []
    images: list[Path] = []
    for entry in [entries] if isinstance(entries, str) else entries:
        path = _existing(home, settings.get("path", ""), entry)
        if path.is_dir():
            images += filter(is_image, list_files(path))
        elif path.is_file():
            lines = filter(None, map(str.strip, read_text(path).splitlines()))
            images += [_existing(path.parent, "", line) for line in lines]
        elif entry not in ("null", "~"):
            raise ValueError(f"The {split} images of {home} are missing: {entry}")
    return images


def _existing(home: Path, root: str, entry: str) -> Path:
    """Exports keep the paths of the machine that made them, or a stray ``../`` in front."""
    parts = Path(entry.replace("\\", "/")).parts
    nearby = [home.joinpath(*parts[start:]) for start in range(len(parts))]
    guesses = [home.joinpath(root, *parts), *nearby]
    return Path(os.path.normpath(next((path for path in guesses if path.exists()), guesses[0])))
