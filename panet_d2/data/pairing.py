"""Matching files of one kind to files of another by name, in time linear in their number."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from .locate import follow, list_folder, locate_images
from .names import fold
from .partition import named_splits

__all__ = ["ImageFinder", "folded_stem", "folder_words", "pair_by_name"]

Naming = Callable[[Path], str]

# Words by which the folders of images differ from those of their labels.
_ROLES = re.compile(r"(jpeg)?images?|imgs?|masks?|labels?|annotations?|gt|segmentation[a-z]*")
_MOST_CANDIDATES = 8
_SEARCHES = 5


def folded_stem(path: Path) -> str:
    return fold(path.stem).strip()


def folder_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", fold(name))


@functools.lru_cache(maxsize=4096)
def _plain_name(name: str) -> str:
    return " ".join(word for word in folder_words(name) if not _ROLES.fullmatch(word))


@functools.lru_cache(maxsize=4096)
def _place(folder: str) -> tuple[str, ...]:
    """A folder's path, less the words that say what kind of file it holds."""
    return tuple(dict.fromkeys(filter(None, map(_plain_name, folder.split(os.sep)))))


@functools.lru_cache(maxsize=4096)
def _in_other_splits(folder: str, other: str) -> bool:
    one, two = set(_place(folder)), set(_place(other))
    splits = [set(named_splits(names).values()) for names in (one - two, two - one)]
    return all(splits) and splits[0].isdisjoint(splits[1])


def pair_by_name(
    files: Sequence[Path], others: Sequence[Path], *namings: tuple[Naming, Naming]
) -> dict[Path, list[Path]]:
    """For each of ``files`` that has any, the ``others`` that may be its own: one, if it is clear.

    Equal stems are tried first, then stems that differ in case or accents, then each pair of
    ``namings``. Equal names in several folders are told apart by the folders' own names.
    """
    found: dict[Path, list[Path]] = {}
    exact: Naming = lambda path: path.stem  # noqa: E731
    for name_file, name_other in [(exact, exact), (folded_stem, folded_stem), *namings]:
        if len(found) == len(files):
            break
        groups: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
        for file in files:
            groups[name_file(file)][0].append(file)
        for other in others:
            groups[name_other(other)][1].append(other)
        taken = {other for candidates in found.values() for other in candidates}
        for group in filter(all, groups.values()):
            for file, candidates in _pair_by_place(*group).items():
                if file not in found and taken.isdisjoint(candidates):
                    found[file] = candidates
    return found


def _pair_by_place(files: list[Path], others: list[Path]) -> dict[Path, list[Path]]:
    """Of files with one name, those belong together whose folders have the same names."""
    if len(files) == len(others) == 1:
        apart = _in_other_splits(os.path.dirname(files[0]), os.path.dirname(others[0]))
        return {} if apart else {files[0]: others}
    places = [{path: _place(os.path.dirname(path)) for path in side} for side in (files, others)]
    names = [set().union(*side.values()) for side in places]
    shared = names[0] & names[1]
    groups: dict[tuple, tuple[list, list]] = defaultdict(lambda: ([], []))
    for side in (0, 1):
        telling = names[side] - shared - names[side].intersection(*places[side].values())
        for path, place in places[side].items():
            key = tuple(name for name in place if name in shared)
            groups[key][side].append((len(telling.intersection(place)), path))
    pairs: dict[Path, list[Path]] = {}
    for group in filter(all, groups.values()):
        fewest = [min(count for count, _ in side) for side in group]
        nearest, candidates = ([p for n, p in group[side] if n == fewest[side]] for side in (0, 1))
        # What is left of p1/a and p2/a does not belong to what is left of p1/a and p3/a.
        if not all(fewest) and len({places[0][file] for file in nearest}) == 1:
            pairs |= dict.fromkeys(nearest, candidates[:_MOST_CANDIDATES])
    return pairs


class ImageFinder:
    """Finds the image of a label file that is for one image, and that may state its name."""

    def __init__(self, labels: Sequence[Path], images: Sequence[Path]) -> None:
        self._namesakes = pair_by_name(labels, images)
        self._taken = {image for found in self._namesakes.values() for image in found}
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._by_name[fold(image.name)].append(image)
        self._listing = functools.cache(list_folder)
        self._outside: list[Path] = []
        self._searches = 0 if images else _SEARCHES

    def beside(self, labels: Path, name: str) -> Path | None:
        """The image of the same stem in the same folder, or else the one that ``name`` leads to."""
        # Renaming both files leaves the old name inside the labels, so the stem comes first.
        twins = [path for path in self._namesakes.get(labels, ()) if path.parent == labels.parent]
        return _likeliest(twins, name) if twins else self._follow(labels.parent, name)

    def anywhere(self, labels: Path, name: str) -> Path:
        """Where there is no such image, the path that it should have had."""
        if namesakes := self._namesakes.get(labels):
            return _likeliest(namesakes, name)
        name = name.strip().replace("\\", "/") or f"{labels.stem}.jpg"
        named = self._by_name.get(fold(os.path.basename(name)), [])
        if len(named) == 1 and named[0] not in self._taken:
            return named[0]
        for folder in [labels.parent, *self._outside]:
            if found := self._follow(folder, name):
                return found
        # The labels' own folder holds no images. A search for each would take quadratic time.
        if self._searches:
            self._searches -= 1
            if os.path.isfile(path := locate_images([name], labels)[0]):
                self._outside.append(Path(path).parent)
                return Path(path)
        return labels.parent / name

    def _follow(self, folder: Path, name: str) -> Path | None:
        found = name.strip() and follow(str(folder), name.strip(), self._listing)
        return Path(found) if found and os.path.isfile(found) else None


def _likeliest(images: list[Path], name: str) -> Path:
    stated = fold(re.split(r"[\\/]", name.strip())[-1])
    named = [image for image in images if fold(image.name) == stated] or images
    if len(named) > 1:
        raise ValueError(f"it may be for any of {', '.join(map(str, named))}")
    return named[0]
