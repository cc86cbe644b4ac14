"""A YOLO dataset's ``data.yaml``: its classes, its keypoints and the images of each split."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...files import parse_yaml, read_text
from ..builder import class_name
from ..images import is_image
from ..inventory import Inventory
from ..locate import follow, list_folder
from ..names import fold
from ..partition import listed_splits, named_splits
from ..shapes import whole_number

__all__ = ["class_names", "find_settings", "keypoint_metadata", "listed_images", "yaml_settings"]

Settings = dict[str, Any]

_MOST_CLASSES = 100_000
_MOST_KEYPOINTS = 10_000
_NULL = ("", "null", "~", "None")
_CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "labels/classes.txt")


def yaml_settings(path: Path) -> Settings | None:
    """None for a YAML file of another kind, such as a run's config."""
    text = read_text(path)
    if not re.search(r"\b(names|nc)\b", text, re.IGNORECASE):
        return None
    # Every value stays text: a class may be called "no" or "007".
    content = parse_yaml(text, path, as_text=True)
    settings = {fold(k).strip(): v for k, v in content.items()} if type(content) is dict else {}
    # A model's own YAML has nc too, but no images.
    return settings if "names" in settings or {"nc", "train"} <= set(settings) else None


def find_settings(source: Path) -> tuple[Path | None, Settings]:
    """The nearest YAML file of a dataset, or list of class names, and what it says."""
    if source.is_file():
        if (settings := yaml_settings(source)) is None:
            parse_yaml(read_text(source), source, as_text=True)
            raise ValueError(f"{source} is not a YOLO dataset file: it has no class names")
        return source, settings
    for folder in [source, *source.parents[:2]]:
        listing = functools.cache(list_folder)
        names = {n for n in listing(str(folder)).values() if re.match(r"(?i)[^.].*\.ya?ml$", n)}
        paths = sorted(filter(Path.is_file, map(folder.joinpath, names)))
        found = [(path, settings) for path in paths if (settings := yaml_settings(path))]
        if len(found) > 1:
            raise ValueError(f"Name one of these files: {', '.join(str(p) for p, _ in found)}")
        if found:
            return found[0]
        for name in _CLASS_LISTS:
            if (path := follow(str(folder), name, listing)) and os.path.isfile(path):
                return Path(path), {"names": read_text(Path(path)).strip().splitlines()}
    return None, {}


def class_names(settings: Settings) -> dict[int, Any]:
    """By number. With only ``nc``, the numbers are the names."""
    names = settings.get("names") or {}
    if isinstance(names, str) and names not in _NULL:
        raise ValueError("names must be a list, or a mapping from numbers to names")
    if isinstance(names, list):
        return dict(enumerate(names))
    if names and isinstance(names, dict):
        return dict(sorted(((whole_number(k), v) for k, v in names.items()), key=lambda p: p[0]))
    count = whole_number(settings.get("nc") or 0)
    if not 0 <= count <= _MOST_CLASSES:
        raise ValueError(f"nc must be from 1 to {_MOST_CLASSES:,}")
    return {number: number for number in range(count)}


def keypoint_metadata(settings: Settings) -> tuple[dict[str, Any], int]:
    """detectron2's metadata for a pose dataset, and the numbers that a line has for each point."""
    if not settings.get("kpt_shape"):
        return {}, 0
    shape = settings["kpt_shape"]
    count, numbers = map(whole_number, shape if isinstance(shape, list) else ())
    if not (0 < count <= _MOST_KEYPOINTS and numbers in (2, 3)):
        raise ValueError("kpt_shape must be [points, 2] or [points, 3]")
    given = settings.get("kpt_names") or list(range(count))
    listed = next(iter(given.values())) if isinstance(given, dict) else given
    names = [class_name(name) for name in listed]
    if len(set(names)) != count or len(names) != count:
        raise ValueError(f"kpt_names must have {count} different names")
    metadata: dict[str, Any] = {"keypoint_names": names}
    if mirrored := [whole_number(index) for index in settings.get("flip_idx") or ()]:
        if sorted(mirrored) != list(range(count)):
            raise ValueError(f"flip_idx must have each number from 0 to {count - 1}")
        metadata["keypoint_flip_map"] = [
            (names[a], names[b]) for a, b in enumerate(mirrored) if a < b
        ]
    return metadata, numbers


def listed_images(path: Path, settings: Settings, inventory: Inventory) -> dict[Path, str]:
    """The split of each image that the file lists. Its keys are ``train``, ``val`` or the like."""
    lists: dict[str, list[Path]] = {}
    listing, root = functools.cache(list_folder), settings.get("path") or ""
    for key, split in sorted(named_splits(settings).items()):
        entries = settings[key] if isinstance(settings[key], list) else [settings[key]]
        if not key.isalpha():
            continue
        if not all(isinstance(entry, str) for entry in [root, *entries]):
            raise ValueError(f"{path}: path and {key} must each be a path, or {key} a list of them")
        for entry in (entry.strip() for entry in entries if entry.strip() not in _NULL):
            found = _existing(path.parent, root.strip(), entry, listing)
            if os.path.isdir(found):
                images = list(filter(is_image, inventory.list_files(found)))
            elif os.path.isfile(found) and not is_image(found):
                inventory.use(found)
                lines = filter(None, map(str.strip, read_text(found).splitlines()))
                images = [_existing(found.parent, "", line, listing) for line in lines]
            elif is_image(found):
                images = [found]
            elif split == "test":  # Many sets come without theirs.
                continue
            else:
                raise ValueError(f"The {split} images of {path} are missing: {entry}")
            lists.setdefault(split, []).extend(images)
    return listed_splits(lists)


def _existing(home: Path, root: str, entry: str, listing: Callable) -> Path:
    """Exports keep the paths of the machine that made them, or a stray ``../`` in front."""
    entry = entry.replace("\\", "/")
    stated = os.path.normpath(os.path.join(home, root.replace("\\", "/"), entry))
    if os.path.exists(stated):
        return Path(stated)
    return Path(follow(str(home), entry.rstrip("/"), listing) or stated)
