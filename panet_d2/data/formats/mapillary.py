"""Mapillary Vistas: ``instances/*.png``, whose values are 256 × label + instance."""

import re
from pathlib import Path

from ...files import read_json
from ...masks.rle import from_label_map
from ...progress import progress_bar
from ..builder import MALFORMED, DatasetBuilder
from ..dataset import Dataset
from ..images import is_image
from ..inventory import Inventory
from ..label_files import read_label_map
from .label_maps import pair_with_maps

__all__ = ["mapillary_folders", "read_mapillary"]


def _layout(maps: Path) -> tuple[Path, Path]:
    """The images' folder and the list of labels, for ``SPLIT/[VERSION/]instances``."""
    if re.fullmatch(r"v\d+\.\d+", version := maps.parent.name):
        return maps.parents[1] / "images", maps.parent.parent.parent / f"config_{version}.json"
    return maps.parent / "images", maps.parent.parent / "config.json"


def _lists_labels(config: Path) -> bool:
    try:
        return "instances" in read_json(config)["labels"][0]
    except (*MALFORMED, OSError):
        return False


def mapillary_folders(files: list[Path]) -> list[Path]:
    """The folders of instance maps, by version."""
    folders = {path.parent for path in files if path.parent.name == "instances"}
    found = (folder for folder in folders if _lists_labels(_layout(folder)[1]))
    return sorted(found, key=lambda folder: _layout(folder)[1])


def read_mapillary(source: Path, files: list[Path], inventory: Inventory) -> Dataset:
    """The objects of the earliest version that is there: v1.2 has the benchmark's 37 classes."""
    builder, folders = DatasetBuilder(source, inventory), mapillary_folders(files)
    config = _layout(folders[0])[1]
    labels, class_of = read_json(config)["labels"], {}
    inventory.use(config)
    with builder.reading(config):
        for index, label in enumerate(labels):
            if label["instances"]:
                class_of[index] = builder.add_class(label["name"], index)
    pairs = []
    for folder in folders:
        maps = [path for path in files if path.parent == folder and is_image(path)]
        images, own_config = _layout(folder)
        if own_config == config:
            listed = inventory.list_files(images) if images.is_dir() else []
            pairs += pair_with_maps(builder, list(filter(is_image, listed)), maps)
        else:
            message = "A later version's labels were not read; to use them, name their folder"
            builder.report("note", message, folder.parent, files=maps)
    for image, path in progress_bar(pairs, "label maps"):
        with builder.reading(path):
            values = read_label_map(path)
            record = builder.add_image(image, path, size=values.shape)
            for value, mask in from_label_map(values):
                label, where = value // 256, f"{path.name}, value {value}"
                if label in class_of:
                    builder.add_object(record, class_of[label], where, mask=mask)
                elif not 0 <= label < len(labels):
                    builder.report("fault", f"Values of no label in {config}", where, objects=1)
    return builder.finish()
