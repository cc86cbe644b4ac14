"""Cityscapes: ``*_instanceIds.png``, whose values are 1000 × label id + instance."""

import re
from pathlib import Path

from ...layers.rle import from_label_map
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..images import is_image, list_files
from ..label_files import read_label_map
from ..locate import fold, split_named

__all__ = ["is_instance_map", "read_cityscapes"]

_CLASSES = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train"}
_CLASSES |= {32: "motorcycle", 33: "bicycle"}
_UNSCORED = (29, 30)  # caravan and trailer


def is_instance_map(path: Path) -> bool:
    return path.name.lower().endswith("_instanceids.png")


def _frame(path: Path) -> str:
    return re.sub(r"(_gt[a-z]+)?_instanceids$|_leftimg8bit$", "", fold(path.stem))


def read_cityscapes(source: Path, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(source)
    builder.benchmark = "cityscapes"
    class_of = {label: builder.add_class(name, label) for label, name in _CLASSES.items()}
    beside = Path(re.sub(r"gt(Fine|Coarse)(?!.*gt(Fine|Coarse))", "leftImg8bit", str(source)))
    pictures = files if beside == source or not beside.is_dir() else list_files(beside)
    images = {_frame(p): p for p in pictures if is_image(p) and not is_instance_map(p)}
    for path in progress_bar(list(filter(is_instance_map, files)), "label maps"):
        split = split_named(path.relative_to(source))
        if split == "test":
            continue
        with builder.reading(path):
            labels = read_label_map(path)
            image = images.get(_frame(path), f"{_frame(path)}_leftImg8bit.png")
            record = builder.add_image(image, size=(len(labels), labels.shape[1]), split=split)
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
                    raise ValueError(f"value {value} is of no Cityscapes instance class")
    return builder.finish()
