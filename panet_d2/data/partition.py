"""The one place that decides which images are for training, for validation and for testing."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..files import read_text
from .images import is_image
from .names import fold

__all__ = ["Partition", "listed_files", "listed_splits", "named_splits", "split_word"]


_WORD = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:set|data)?")
_LIST = re.compile(rf"[\\/]{_WORD.pattern}\.txt$", re.IGNORECASE)
_FOLDERS_COMPARED = 4
# Words that say what a folder holds, and so do not change which split it is.
_FILLERS = {"set", "data", "split", "dev", "images", "image", "imgs", "img", "labels", "label"}
_FILLERS |= {"masks", "mask", "annotations"}


def _parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The one split that a name mentions, and its other words."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {match[1] for match in map(_WORD.fullmatch, words) if match}
    others = tuple(word for word in words if not _WORD.fullmatch(word) and word not in _FILLERS)
    return (splits.pop() if len(splits) == 1 else None), others


def split_word(name: str) -> str | None:
    """ "train", "val" or "test", if this name mentions just one of them."""
    return _parse(name)[0]


def _is_plain(name: str) -> bool:
    """``test``, ``Test set`` and ``test2017`` can only be splits; ``test_1`` may be a trial."""
    split, others = _parse(name)
    return bool(split) and not others and all(len(n) == 4 for n in re.findall(r"\d+", name))


def named_splits(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that stands for one, among the names of a dataset's folders or files.

    A name such as ``test_1`` or ``drug_test`` stands for one only where another names training.
    """
    parsed = {name: _parse(name) for name in set(names)}
    trained = {others for split, others in parsed.values() if split == "train"}
    return {
        name: split
        for name, (split, others) in parsed.items()
        if split and (_is_plain(name) or () in trained or others in trained)
    }


def listed_splits[T](lists: Mapping[str, Iterable[T]]) -> dict[T, str]:
    """The split of each item of a dataset's own lists, which may overlap.

    Whatever is listed for validation or testing is not trained on. But a list that repeats all of
    the training list only fills a key that some tool requires, so there it gives way.
    """
    train = set(lists.get("train", ()))
    splits = dict.fromkeys(train, "train")
    for split in ("test", "val"):
        items = set(lists.get(split, ()))
        splits |= dict.fromkeys(items - train if train <= items else items, split)
    return splits


def _endings(name: str) -> list[tuple[str, ...]]:
    """A file's stem with ever fewer of its folders."""
    parts = tuple(fold(name).strip().replace("\\", "/").split("/")[-_FOLDERS_COMPARED - 1 :])
    return [parts[start:] for start in range(len(parts))]


def listed_files(listing: Path, files: Iterable[str | Path]) -> dict[str, list[str]]:
    """The files that each line of a list names, by their stems or their paths."""
    known = defaultdict(list)
    for file in map(str, files):
        for ending in _endings(os.path.splitext(file)[0]):
            known[ending].append(file)
    named = {}
    for line in filter(None, map(str.strip, read_text(listing).splitlines())):
        # A name may hold spaces, or be followed by a flag or by the name of its label map.
        names = (line, line.rsplit(None, 1)[0], line.split()[0])
        stems = (os.path.splitext(name)[0] if is_image(Path(name)) else name for name in names)
        endings = (ending for stem in stems for ending in _endings(stem))
        named[line] = next((known[ending] for ending in endings if ending in known), [])
    return named


def _home_of_list(path: Path, root: Path) -> Path | None:
    """The folder whose files a ``train.txt`` or the like divides, if it is such a list."""
    folders = [name.lower() for name in path.parts[-3:-1]]
    if folders[0] == "imagesets" and folders[-1] in ("main", "segmentation"):
        return path.parents[2]
    if folders[-1] in ("imagesets", "splits"):
        return path.parents[1]
    return root if path.parent == root else None


class Partition:
    """The splits of the files below ``root``, by its folders' names or else by its lists.

    The outermost folder that is named for a split counts.
    """

    def __init__(self, root: str | Path = "", files: Sequence[str | Path] = ()) -> None:
        root, folders = Path(root), map(Path, {os.path.dirname(file) for file in files})
        below = {f: f.relative_to(root).parts for f in folders if f.is_relative_to(root)}
        names = named_splits(part for parts in below.values() for part in parts)
        if set(names.values()) == {"test"} and "test" in named_splits([root.name]).values():
            names = {}  # The user has named the test set, such as test/ with its images/test/.
        self.folders: dict[Path, str] = {}  # Each outermost folder that is named for a split.
        self._outermost: dict[str, Path] = {}
        for folder, parts in below.items():
            depth = next((n for n, part in enumerate(parts, start=1) if part in names), 0)
            if depth:
                self._outermost[str(folder)] = outermost = root.joinpath(*parts[:depth])
                self.folders[outermost] = names[parts[depth - 1]]
        self.lists: list[Path] = []
        self.listed = self._read_lists(root, list(map(str, files)))

    def _read_lists(self, root: Path, files: list[str]) -> dict[str, str]:
        lists: dict[str, set[str]] = defaultdict(set)
        for path in (Path(file) for file in files if _LIST.search(file)):
            if home := _home_of_list(path, root):
                inside = (file for file in files if file.startswith(f"{home}{os.sep}"))
                # Lines that name the same files share one list of them.
                named = {id(found): found for found in listed_files(path, inside).values() if found}
                lists[str(split_word(path.stem))].update(*named.values())
                self.lists += [path] * bool(named)
        return listed_splits(lists)

    def folder_of(self, file: str | Path) -> Path | None:
        return self._outermost.get(os.path.dirname(file)) if self._outermost else None

    def split_of(self, *files: str | Path) -> str | None:
        """That of the first of these files that lies in one."""
        for file in files:
            if folder := self.folder_of(file):
                return self.folders[folder]
        return next((self.listed[name] for name in map(str, files) if name in self.listed), None)
