"""Images with label maps: 0 is background, and every other value is one object."""

import re
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from ...layers.rle import from_label_map
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..images import is_image, list_files
from ..label_files import read_label_map
from ..locate import fold, split_named

__all__ = ["pair_with_maps", "read_label_maps"]

_ENDING = re.compile(r"[-_.](masks?|labels?|seg|instances?|gt|l)$")


def pair_with_maps(
    builder: DatasetBuilder, source: Path, masks: Path
) -> list[tuple[Path, Path, str | None]]:
    """Each image outside the test split, with its label map and its split."""
    if not masks.is_dir():
        raise ValueError(f"The folder of label maps {masks} does not exist")
    maps = defaultdict(list)
    for path in list_files(masks):
        if path.suffix.lower() in (".png", ".tif", ".tiff", ".bmp"):
            stem = fold(path.stem)
            if masks != source or _ENDING.search(stem):
                for name in {stem, _ENDING.sub("", stem)}:
                    maps[name].append(path)
    taken = {path for paths in maps.values() for path in paths}
    pairs = []
    for image in list_files(source):
        split = split_named(image.relative_to(source))
        if is_image(image) and image not in taken and split != "test":
            found = maps.get(fold(image.stem)) or maps.get(fold(image.name)) or []
            # Equal names in several folders are told apart by the folders' own names.
            shared = [len(set(p.relative_to(masks).parts[:-1]) & set(image.parts)) for p in found]
            found = [p for p, count in zip(found, shared, strict=True) if count == max(shared)]
            if len(found) == 1:
                pairs.append((image, found[0], split))
            else:
                problem = "several label maps" if found else "no label map"
                builder.report("fault", f"Images with {problem} in {masks}", image)
    return pairs


def read_label_maps(source: Path, masks: Path) -> Dataset:
    builder = DatasetBuilder(source)
    index, pairs = builder.add_class("object"), pair_with_maps(builder, source, masks)
    binary = all(_is_binary(path) for _, path, _ in pairs)
    for image, path, split in progress_bar(pairs, "label maps"):
        with builder.reading(path):
            labels = read_label_map(path)
            if binary:
                count, labels = cv2.connectedComponents((labels > 0).astype(np.uint8))
                if count > 2:
                    builder.report("repair", "Binary masks were split into connected regions", path)
            record = builder.add_image(image, size=(len(labels), labels.shape[1]), split=split)
            for value, mask in from_label_map(labels):
                if value:
                    where = f"{path.name}, value {value}"
                    builder.add_object(record, index if value > 0 else None, where, mask=mask)
    return builder.finish(named=False)


def _is_binary(path: Path) -> bool:
    try:
        labels = read_label_map(path)
    except ValueError:
        return True  # It is reported when its turn comes.
    return bool(((labels == 0) | (labels == labels.max())).all())
