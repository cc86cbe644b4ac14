"""``classes.txt``, which names the classes of formats that have no names of their own."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...files import read_text
from ..inventory import Inventory
from ..locate import entry_named
from ..names import fold

__all__ = [
    "NAMELESS",
    "classes_of_maps",
    "find_class_list",
    "listed_names",
    "only_class",
    "read_classes",
]

NAMELESS = "object"  # The class of objects that no file names.
_NUMBERED = re.compile(r"((?:\d+[\s,;:]+){3}|\d+[\s,;:]+)(\S.*)")


def find_class_list(folder: Path) -> Path | None:
    """It may be one folder up, where the splits share it."""
    names = ("classes.txt", "class_names.txt")
    found = (entry_named(top, name) for top in (folder, folder.parent) for name in names)
    return next(filter(None, found), None)


def read_classes(path: Path) -> tuple[dict[int, str], str]:
    """Each value's name, and the file's form: "names", "values" (``7 road``) or "colours"."""
    lines = [line.strip() for line in read_text(path).strip().splitlines()]
    numbered = [_NUMBERED.fullmatch(line) for line in lines if line]
    if not (numbered and all(numbered)):
        if "" in lines or not lines:
            raise ValueError(f"{path} has an empty line, which leaves the values unclear")
        first = -1 if lines[0] == "__ignore__" else 0  # as LabelMe writes it
        return {value: name for value, name in enumerate(lines, first) if value >= 0}, "names"
    names: dict[int, str] = {}
    forms = set()
    for match in filter(None, numbered):
        *colour, last = map(int, re.findall(r"\d+", match[1]))
        forms.add("colours" if colour else "values")
        value = colour[0] << 16 | colour[1] << 8 | last if colour else last
        if names.setdefault(value, match[2]) != match[2]:
            raise ValueError(f"{path} gives the value of {names[value]!r} to {match[2]!r} too")
    if len(forms) > 1:
        raise ValueError(f"{path} gives some classes a colour and others a value")
    return names, forms.pop()


def listed_names(folder: Path, inventory: Inventory) -> list[str]:
    """The names in the folder's class list, which then counts as used; none without one."""
    if not (path := find_class_list(folder)):
        return []
    inventory.use(path)
    return list(read_classes(path)[0].values())


def only_class(folder: Path, inventory: Inventory) -> str | None:
    """The name for every object, if the folder has a class list of one line."""
    path = find_class_list(folder)
    if not path or len(read_classes(path)[0]) != 1:
        return None
    return listed_names(folder, inventory)[0]


def classes_of_maps(class_list: Path | None, maps: Sequence[Path]) -> dict[str, list[Path]]:
    """The label maps of each class, if the list is for maps of objects; otherwise nothing.

    It is if it has one name, or if every map lies in a folder that has one of its names.
    """
    names: list[str] = []
    with suppress(ValueError):  # The reader of semantic labels says what is wrong with it.
        names = list(read_classes(class_list)[0].values()) if class_list else []
    if len(names) == 1:
        return {names[0]: list(maps)}
    of_class: dict[str, list[Path]] = {name: [] for name in names}
    by_folder = {fold(name): paths for name, paths in of_class.items()}
    for path in maps:
        if fold(path.parent.name) not in by_folder:
            return {}
        by_folder[fold(path.parent.name)].append(path)
    return of_class
