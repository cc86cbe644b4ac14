"""``images/`` with ``labels/`` whose pixel values are classes, and a ``classes.txt``."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pycocotools.mask as mask_util

from ...files import read_text
from ...layers.rle import from_label_map
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..label_files import read_label_map
from .label_maps import pair_with_maps

__all__ = ["add_class_maps", "read_semantic", "semantic_layout"]

_VOID_NAMES = ("void", "ignore", "__ignore__")
_NUMBERED = re.compile(r"((?:\d+[\s,;:]+){3}|\d+[\s,;:]+)(\S.*)")
_MOST_VOID = 0.25
_STATE_IT = "start each line of classes.txt with its value, and name an ignored value `void`"


def semantic_layout(folder: Path) -> tuple[Path, Path, Path] | None:
    """The images, the label maps and the class list, which may be one folder up."""
    entries = {
        path.name.lower(): path
        for top in (folder.parent, folder)
        for path in top.iterdir()
        if top == folder or path.name.lower() == "classes.txt"
    }
    maps = next((entries[n] for n in ("labels", "masks", "annotations") if n in entries), None)
    found = maps and "images" in entries and "classes.txt" in entries
    return (entries["images"], maps, entries["classes.txt"]) if maps and found else None


def _read_classes(path: Path) -> tuple[dict[int, str], bool]:
    """Each value's name, and whether the file states values: as ``7 road`` or ``R G B road``."""
    lines = [line.strip() for line in read_text(path).strip().splitlines()]
    numbered = [_NUMBERED.fullmatch(line) for line in lines if line]
    if not (numbered and all(numbered)):
        if "" in lines or not lines:
            raise ValueError(f"{path} has an empty line, which leaves the values unclear")
        first = -1 if lines[0] == "__ignore__" else 0  # as LabelMe writes it
        return {value: name for value, name in enumerate(lines, first) if value >= 0}, False
    names: dict[int, str] = {}
    for match in filter(None, numbered):
        *colour, last = map(int, re.findall(r"\d+", match[1]))
        value = colour[0] << 16 | colour[1] << 8 | last if colour else last
        if names.setdefault(value, match[2]) != match[2]:
            raise ValueError(f"{path} gives the value of {names[value]!r} to {match[2]!r} too")
    return names, True


def read_semantic(images: Path, maps: Path, class_list: Path) -> Dataset:
    builder, (names, stated) = DatasetBuilder(images.parent), _read_classes(class_list)
    class_of: dict[int, int | None] = {
        value: None if name.lower() in _VOID_NAMES else builder.add_class(name, value)
        for value, name in names.items()
    }
    class_of.setdefault(255, None)
    guessed = len(names) if not stated and len(names) > 1 and len(names) not in class_of else None
    entries = pair_with_maps(builder, images, maps)
    pixels = add_class_maps(builder, entries, class_of | ({guessed: None} if guessed else {}))
    if guessed and pixels[guessed]:
        share, where = pixels[guessed] / pixels.total(), f"value {guessed} in {maps}"
        if share > _MOST_VOID or not pixels[0]:
            builder.report("fault", f"Label values outside the class list; {_STATE_IT}", where)
        else:
            message = f"The value after the last class was read as void; if it is not, {_STATE_IT}"
            builder.report("repair", message, f"{where} ({share:.1%} of the pixels)")
    return builder.finish(semantic=True)


def add_class_maps(
    builder: DatasetBuilder,
    entries: Sequence[tuple[Any, Any, str | None]],
    class_of: dict[int, int | None],
) -> Counter:
    """Add images with their label maps and splits. Returns the number of pixels of each value.

    Args:
        class_of: each value's class, or None for void.
    """

    def regions(path: Path) -> Any:
        try:
            return list(from_label_map(read_label_map(path)))
        except ValueError as error:
            return error

    pixels: Counter = Counter()
    with ThreadPoolExecutor() as threads:
        decoded = zip(entries, threads.map(regions, [entry[1] for entry in entries]), strict=True)
        for (image, path, split), masks in progress_bar(decoded, "label maps", total=len(entries)):
            if isinstance(masks, ValueError):
                builder.malformed(path, masks)
                continue
            record = builder.add_image(image, size=masks[0][1]["size"], split=split)
            for value, mask in masks:
                pixels[value] += int(mask_util.area(mask))
                where = f"value {value} in {path}"
                if value not in class_of:
                    builder.report("fault", "Label values outside the class list", where)
                elif class_of[value] is not None and record["height"] == mask["size"][0]:
                    builder.add_object(record, class_of[value], where, mask=mask)
    return pixels
