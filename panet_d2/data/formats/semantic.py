"""Images with label maps whose pixel values are classes, and a list of those classes."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pycocotools.mask as mask_util

from ...files import read_text
from ...masks.rle import Rle, from_label_map
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..inventory import Inventory
from ..label_files import read_label_map
from ..locate import entry_named
from .label_maps import pair_with_maps

__all__ = ["add_class_maps", "decode_maps", "find_class_list", "read_classes", "read_semantic"]

Decoded = list[tuple[Any, Any, list[tuple[int, Rle]]]]

_VOID_NAMES = ("void", "ignore", "__ignore__")
_NUMBERED = re.compile(r"((?:\d+[\s,;:]+){3}|\d+[\s,;:]+)(\S.*)")
_MOST_VOID = 0.25
_STATE_IT = "start each line of classes.txt with its value, and name an ignored value `void`"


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


def read_semantic(
    source: Path, images: list[Path], maps: list[Path], class_list: Path, inventory: Inventory
) -> Dataset:
    builder, (names, form) = DatasetBuilder(source, inventory), read_classes(class_list)
    inventory.use(class_list)
    class_of: dict[int, int | None] = {
        value: None if name.lower() in _VOID_NAMES else builder.add_class(name, value)
        for value, name in names.items()
    }
    colours = form == "colours"
    decoded = decode_maps(builder, pair_with_maps(builder, images, maps), colours=colours)
    pixels: Counter = Counter()
    for *_, regions in decoded:
        for value, mask in regions:
            pixels[value] += int(mask_util.area(mask))  # type: ignore[call-overload]
    if form == "names" and len(names) == 2 and set(pixels) == {0, 255}:
        class_of[255] = class_of[1]
        message = "Label maps hold only 0 and 255, so 255 was read as the second class"
        builder.report("repair", message, names[1])
    class_of.setdefault(0xFFFFFF if colours else 255, None)
    after = len(names)
    if form == "names" and after > 1 and after not in class_of and pixels[after]:
        class_of[after] = None
        share, where = pixels[after] / pixels.total(), f"value {after} in {source}"
        if share > _MOST_VOID or not pixels[0]:
            builder.report("fault", f"Label values outside the class list; {_STATE_IT}", where)
        else:
            message = f"The value after the last class was read as void; if it is not, {_STATE_IT}"
            builder.report("repair", message, f"{where} ({share:.1%} of the pixels)")
    add_class_maps(builder, decoded, class_of, colours=colours)
    return builder.finish(semantic=True)


def decode_maps(
    builder: DatasetBuilder, pairs: Sequence[tuple[Any, Any]], *, colours: bool = False
) -> Decoded:
    """Each image and its label map, with each value of that map and its mask."""

    def regions(path: Path) -> Any:
        try:
            return list(from_label_map(read_label_map(path, colours=colours)))
        except ValueError as error:
            return error

    decoded = []
    with ThreadPoolExecutor() as threads:
        results = zip(pairs, threads.map(regions, [path for _, path in pairs]), strict=True)
        for (image, path), found in progress_bar(results, "label maps", total=len(pairs)):
            if isinstance(found, ValueError):
                builder.bad_image("Label maps are unreadable", path, image, cause=found)
            else:
                decoded.append((image, path, found))
    return decoded


def add_class_maps(
    builder: DatasetBuilder,
    decoded: Decoded,
    class_of: dict[int, int | None],
    *,
    colours: bool = False,
) -> None:
    """``class_of`` has each value's class, or None for void."""
    for image, path, regions in decoded:
        record = builder.add_image(image, path, size=regions[0][1]["size"])
        for value, mask in regions:
            shown = f"{value >> 16} {value >> 8 & 255} {value & 255}" if colours else value
            where = f"value {shown} in {path}"
            if value not in class_of:
                builder.report("fault", "Label values outside the class list", where, objects=1)
            elif class_of[value] is not None:
                builder.add_object(record, class_of[value], where, mask=mask)
