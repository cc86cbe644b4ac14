"""Cellpose's ``_seg.npy``: a pickled dict for each image, whose ``masks`` is a label map."""

from pathlib import Path

import numpy as np

from ...masks.rle import from_label_map
from ...unpickling import load_plain_pickle
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..inventory import Inventory
from .drawn import Drawing, Shape
from .listed import labelled_images

__all__ = ["is_cellpose", "read_cellpose"]


def is_cellpose(path: Path) -> bool:
    return path.name.lower().endswith("_seg.npy")


def read_cellpose(source: Path, files: list[Path], inventory: Inventory) -> Dataset:
    builder = DatasetBuilder(source, inventory)
    drawing = Drawing(builder, source if source.is_dir() else source.parent)
    for record, path in labelled_images(builder, list(filter(is_cellpose, files)), files, "_seg$"):
        if record["height"]:
            with builder.reading(path):
                labels = _label_map(path, record["height"], record["width"])
                masks = ((value, mask) for value, mask in from_label_map(labels) if value > 0)
                drawing.add(record, [Shape(None, f"{path.name}, value {v}", m) for v, m in masks])
    return drawing.finish()


def _label_map(path: Path, height: int, width: int) -> np.ndarray:
    try:
        with path.open("rb") as file:
            first_version = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0
            *_, dtype = (header if first_version else np.lib.format.read_array_header_2_0)(file)
            # Beside the masks it has whatever Cellpose had at hand, such as the paths of files.
            content = load_plain_pickle(file, skip_unknown=True) if dtype.hasobject else None
        labels = np.load(path, mmap_mode="r") if content is None else content["masks"]
    except KeyError:
        raise
    except Exception as error:  # A damaged pickle can make its reader raise almost anything.
        raise ValueError(f"it is damaged, or not Cellpose's: {error}") from error
    if not (isinstance(labels, np.ndarray) and labels.dtype.kind in "iu"):
        raise ValueError("its masks are not an array of whole numbers")
    if labels.shape[-2:] != (height, width) or labels.size != height * width:
        shape = "×".join(map(str, labels.shape[::-1]))
        raise ValueError(f"its masks are {shape}, but the image is {width}×{height}")
    return labels.reshape(height, width)
