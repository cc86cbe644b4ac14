"""One reader for each format, and the choice between them."""

import os
from pathlib import Path

from detectron2.data import DatasetCatalog

from ...files import paused_gc
from ..dataset import Dataset
from ..images import is_image, list_files
from ..locate import split_named
from ..merge import merge_datasets
from .cityscapes import is_instance_map, read_cityscapes
from .coco import read_coco
from .label_maps import read_label_maps
from .labelme import read_labelme
from .registered import read_registered
from .semantic import read_semantic, semantic_layout
from .voc import read_voc
from .yolo import label_file, read_yolo

__all__ = ["coco_files", "read_dataset"]

_PEEK_BYTES = 1 << 16


def read_dataset(
    source: str | Path, masks: str | Path = "", *, skip_bad_images: bool = False
) -> Dataset:
    """Read a registered name, an annotation file or a folder. Faults are listed, not raised.

    Args:
        masks: a folder of label maps for the images in ``source``.
    """
    with paused_gc():
        if str(source) in DatasetCatalog:
            return read_registered(str(source))
        path = Path(os.path.abspath(os.path.expanduser(source)))
        if not path.exists():
            raise ValueError(f"{source} is not a file, a folder or a registered dataset")
        if path.is_dir():
            return read_label_maps(path, Path(masks).absolute()) if masks else _read_folder(path)
        if path.suffix.lower() == ".txt" and path.parent.parent.name == "ImageSets":
            return read_voc(path.parents[2], list_files(path.parents[2]), listed=path)
        if path.suffix.lower() in (".yaml", ".yml"):
            return read_yolo(path)
        return read_labelme(path, [path]) if _mentions(path, b'"shapes"') else read_coco(path)


def _mentions(path: Path, *words: bytes) -> bool:
    with path.open("rb") as file:
        start = file.read(_PEEK_BYTES)
    return any(word in start for word in words)


def coco_files(folder: Path) -> list[Path]:
    """The JSON files in a folder, or in its ``annotations``, that look like COCO datasets."""
    files = [*folder.iterdir(), *folder.glob("[aA]nnotations/*")]
    return sorted(
        path
        for path in files
        if path.suffix.lower() == ".json"
        and not path.name.startswith(".")
        and _mentions(path, b'"images"', b'"annotations"', b'"categories"')
        and not _mentions(path, b'"shapes"')
    )


def _read_folder(folder: Path) -> Dataset:
    if found := coco_files(folder):
        if len(found) > 1:
            names = ", ".join(str(path) for path in found)
            raise ValueError(f"{folder} holds several COCO files; name the one to use: {names}")
        return read_coco(found[0])
    files = list_files(folder)
    if any(map(is_instance_map, files)):
        return read_cityscapes(folder, files)
    parts = {split_named(Path(child.name)): child for child in folder.iterdir() if child.is_dir()}
    labelled_by_text = any(label_file(path).is_file() for path in files if is_image(path))
    if "train" in parts and "val" in parts and not labelled_by_text:
        return merge_datasets({split: _read_folder(parts[split]) for split in ("train", "val")})
    texts = [path for path in files if path.suffix.lower() == ".json"]
    if any(_mentions(path, b'"shapes"') for path in texts):
        return read_labelme(folder, files)
    if any(path.suffix.lower() == ".xml" for path in files):
        return read_voc(folder, files)
    if labelled_by_text:
        return read_yolo(folder)
    if layout := semantic_layout(folder):
        return read_semantic(*layout)
    if (folder / "images").is_dir() and (folder / "labels").is_dir():
        raise ValueError(
            f"{folder} needs a classes.txt if its label values are classes. If they are objects, "
            f"name {folder / 'images'} as the data and {folder / 'labels'} as --masks"
        )
    if (folder / "images").is_dir() and (folder / "masks").is_dir():
        return read_label_maps(folder / "images", folder / "masks")
    if len(texts) == 1:
        return read_coco(texts[0])
    raise ValueError(
        f"No annotations found in {folder}. It must hold COCO JSON, LabelMe, YOLO, Pascal VOC or "
        "Cityscapes files; for label-map images, name their folder with --masks (DATASETS.MASKS)"
    )
