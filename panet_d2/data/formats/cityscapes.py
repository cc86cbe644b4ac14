"""Cityscapes: ``*_instanceIds.png``, whose values are 1000 × label id + instance."""

import re
from pathlib import Path

from ...masks.rle import from_label_map
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..images import is_image
from ..inventory import Inventory
from ..label_files import read_label_map
from ..pairing import folded_stem, pair_by_name

__all__ = ["is_instance_map", "read_cityscapes"]

_CLASSES = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train"}
_CLASSES |= {32: "motorcycle", 33: "bicycle"}
_UNSCORED = (29, 30)  # caravan and trailer


def is_instance_map(path: Path) -> bool:
    return path.name.lower().endswith("_instanceids.png")


def _frame(path: Path) -> str:
    return re.sub(r"(_gt[a-z]+)?_instanceids$|_leftimg8bit$", "", folded_stem(path))


def read_cityscapes(source: Path, files: list[Path], inventory: Inventory) -> Dataset:
    builder = DatasetBuilder(source, inventory)
    builder.benchmark = "cityscapes"
    class_of = {label: builder.add_class(name, label) for label, name in _CLASSES.items()}
    beside = Path(re.sub(r"gt(Fine|Coarse)(?!.*gt(Fine|Coarse))", "leftImg8bit", str(source)))
    pictures = files if beside == source or not beside.is_dir() else inventory.list_files(beside)
    maps = _instance_maps(builder, files)
    pictures = [p for p in pictures if is_image(p) and not is_instance_map(p)]
    images = pair_by_name(maps, pictures, (_frame, _frame))
    for path in progress_bar(maps, "label maps"):
        image = images.get(path, [path.with_name(f"{_frame(path)}_leftImg8bit.png")])[0]
        if builder.sets_aside(image, path):
            continue
        with builder.reading(path):
            labels = read_label_map(path)
            record = builder.add_image(image, path, size=labels.shape)
            record["instance_ids_file"] = str(path)
            for value, mask in from_label_map(labels):
                label, where = value // 1000 or value, f"{path.name}, value {value}"
                if label in class_of:
                    builder.add_object(
                        record, class_of[label], where, mask=mask, crowd=value < 1000
                    )
                elif label in _UNSCORED:
                    builder.add_object(record, None, where, mask=mask)
                elif value >= 1000:
                    message = "Values of no Cityscapes instance class"
                    builder.report("fault", message, where, objects=1)
    return builder.finish()


def _instance_maps(builder: DatasetBuilder, files: list[Path]) -> list[Path]:
    """The fine ones, if there are any: the benchmark is scored on those."""
    fine = any(is_instance_map(path) and "_gtfine_" in path.name.lower() for path in files)
    maps = []
    for path in files:
        name = path.name.lower()
        if fine and "_gtcoarse_" in name:
            message = "gtCoarse was left out, since gtFine is there; to use it, name its folder"
            builder.report("note", message, path, files=[path])
        elif is_instance_map(path):
            maps.append(path)
        elif re.search(r"_gt(fine|coarse)_", name):
            builder.report("note", "Other forms of the labels were not read", path, files=[path])
    return maps
