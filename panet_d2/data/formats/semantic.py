"""Images with label maps whose pixel values are classes, and a list of those classes."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pycocotools.mask as mask_util

from ...masks.rle import Rle, from_label_map
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..inventory import Inventory
from ..label_files import read_label_map
from .class_list import read_classes
from .label_maps import pair_with_maps

__all__ = ["add_class_maps", "decode_maps", "read_semantic"]

Decoded = list[tuple[Any, Any, list[tuple[int, Rle]]]]

_VOID_NAMES = ("void", "ignore", "__ignore__")
_MOST_VOID = 0.25
_STATE_IT = "start each line of classes.txt with its value, and name an ignored value `void`"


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
