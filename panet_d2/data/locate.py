"""Finding the image files that an annotation file names, wherever an export has put them."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from .names import fold
from .partition import split_word

__all__ = ["entry_named", "follow", "list_folder", "locate_images", "split_named"]

_SAMPLE = 50
_DEEPEST = 64


def split_named(path: Path) -> str | None:
    """ "train", "val" or "test", if a part of this relative path mentions one."""
    return next(filter(None, map(split_word, path.parts)), None)


def locate_images(
    names: Sequence[str], annotation_file: Path, root: Path | None = None
) -> list[str]:
    """The path for each name; where there is no such file, the path that it should have had.

    One folder is chosen for the whole list. Looking for each file by itself would quietly take
    ``train/1.jpg`` for a missing ``val/1.jpg``.
    """
    listing = functools.cache(list_folder)
    parts = [name.replace("\\", "/").split("/") for name in names]
    home = annotation_file.parent
    others: list[Path] = []
    if root is None:
        sample = parts[:: max(len(parts) // _SAMPLE, 1)]
        root, others = _choose_folder(sample, annotation_file, listing)
    folder = str(root or home)
    paths = []
    for name in parts:
        path = _resolve(folder, name, listing)
        if path is None:
            elsewhere = {p for other in others if (p := _resolve(str(other), name, listing))}
            path = elsewhere.pop() if len(elsewhere) == 1 else os.path.join(folder, "/".join(name))
        paths.append(path)
    return paths


def list_folder(folder: str) -> dict[str, str]:
    """Each entry under its own name, and under its folded name if that is unambiguous."""
    try:
        entries = os.listdir(folder)
    except (OSError, ValueError):
        return {}
    folded: dict[str, str] = {}
    for entry in entries:
        key = fold(entry)
        folded[key] = "" if key in folded else entry
    return folded | {entry: entry for entry in entries}


def entry_named(folder: Path, name: str) -> Path | None:
    """A folder's entry of this name, in any letter case."""
    if (folder / name).exists():
        return folder / name
    entry = list_folder(str(folder)).get(fold(name))
    return folder / entry if entry else None


def follow(folder: str, name: str, listing: Callable[[str], dict[str, str]]) -> str | None:
    """The path that a name leads to from a folder, if it exists. ``listing`` is ``list_folder``."""
    return _resolve(folder, name.replace("\\", "/").split("/"), listing)


def _resolve(folder: str, parts: list[str], listing: Callable[[str], dict[str, str]]) -> str | None:
    """Follow a name from a folder, shedding leading parts that belong to another machine."""
    if not parts[0] and os.path.isfile("/".join(parts)):
        return "/".join(parts)
    if len(parts) == 1 and (entry := listing(folder).get(parts[0])):
        return f"{folder}/{entry}"
    for start in range(max(len(parts) - _DEEPEST, 0), len(parts)):
        path = folder
        for part in parts[start:]:
            entries = listing(path)
            entry = part if part in (".", "..") else entries.get(part) or entries.get(fold(part))
            if not entry:
                break
            path = f"{path}/{entry}"
        else:
            return os.path.normpath(path)
    return None


def _folders(top: Path, depth: int) -> list[Path]:
    try:
        below = sorted(Path(e) for e in os.scandir(top) if e.is_dir() and e.name[0] != ".")
    except OSError:
        below = []
    return [top, *(found for child in below if depth for found in _folders(child, depth - 1))]


def _choose_folder(
    sample: list[list[str]], annotation_file: Path, listing: Callable[[str], dict[str, str]]
) -> tuple[Path | None, list[Path]]:
    """The folder that holds the most of the sample, and further ones that may hold the rest."""
    home = annotation_file.parent
    if all(_resolve(str(home), name, listing) for name in sample):
        return home, []
    words = set(re.split(r"[\W_]+", fold(f"{home.name} {annotation_file.stem}")))
    split = split_word(annotation_file.stem) or split_word(home.name)
    for top in (home, home.parent):
        found = {}
        for folder in _folders(top, 2):
            relative = folder.relative_to(top)
            if split and split_named(relative) not in (None, split):
                continue
            if paths := {p for name in sample if (p := _resolve(str(folder), name, listing))}:
                hinted = (len(words.intersection(map(fold, relative.parts))), folder == home)
                found[folder] = (len(paths), hinted, paths)
        if not found:
            continue
        best = max(found, key=lambda folder: found[folder][:2])
        count, hints, paths = found[best]
        for rival, (*rank, other) in found.items():
            twins = {os.path.basename(p) for p in other - paths} & set(map(os.path.basename, paths))
            if rank == [count, hints] and twins:
                raise ValueError(
                    f"{annotation_file} names images that are in both {best} and {rival}, such as "
                    f"{min(twins)}; move it into the right folder"
                )
        return best, [f for f in _folders(home, 2) if not split_named(f.relative_to(home))]
    return None, []
