"""One reader for each format, and the way from a user's path to them."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from detectron2.data import DatasetCatalog

from ...files import paused_gc, read_json
from ..archives import is_zip, unpack
from ..dataset import Dataset
from ..images import is_image, list_files
from ..inventory import Inventory
from ..merge import merge_datasets
from .coco import read_coco
from .imagej import is_imagej
from .label_maps import read_with_masks
from .labelme import is_labelme, read_labelme
from .recognise import (
    FOR_MANY_IMAGES,
    FOR_ONE_IMAGE,
    coco_files,
    reader_for,
    refusal,
    yolo_label_files,
)
from .registered import read_registered
from .voc import is_image_set, read_voc, xml_root
from .yolo import has_yolo_lines, read_yolo

__all__ = ["coco_files", "read_dataset"]


def read_dataset(
    source: str | Path, masks: str | Path = "", *, skip_bad_images: bool = False
) -> Dataset:
    """Read a registered name, an annotation file, a folder or a zip, and list its faults.

    Every file and object is either in the result or counted in one of its findings.

    Args:
        masks: a folder of label maps for the images in ``source``.
        skip_bad_images: leave out images that are missing or unusable, which are otherwise faults.
    """
    inventory = Inventory(skip_bad_images=skip_bad_images)
    registered, path = str(source) in DatasetCatalog, _absolute(source)
    if not (registered or os.path.exists(path)):
        raise ValueError(f"{source} is not a file, a folder or a registered dataset")
    if not registered and is_zip(path) and not is_imagej(path):
        return _read_zip(path, masks, skip_bad_images)
    with paused_gc(lasting=True):
        if not registered and path.is_dir():
            files = inventory.list_files(path, splits=True)
            if masks:
                maps = unpack(_absolute(masks)) if is_zip(_absolute(masks)) else _absolute(masks)
                dataset = read_with_masks(path, files, maps, inventory)
            else:
                dataset = _read_folder(path, files, inventory)
        else:
            if masks:
                inventory.report("note", "Label maps were not read: the data has its own", masks)
            if registered:
                dataset = read_registered(str(source), inventory)
            else:
                dataset = _read_file(path, inventory)
    if not dataset.records:
        inventory.report("fault", "No images were found", dataset.source)
    dataset.findings = inventory.close()
    return dataset


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _read_zip(path: Path, masks: str | Path, skip_bad_images: bool) -> Dataset:
    """As if it were unpacked. What the user is told names the zip, not its copy in the cache."""
    folder = unpack(path)

    def in_zip(text: str) -> str:
        return text.replace(str(folder), str(path))

    try:
        dataset = read_dataset(folder, masks, skip_bad_images=skip_bad_images)
    except ValueError as error:
        raise ValueError(in_zip(str(error))) from error
    unusable = all(record.get("bad") for record in dataset.records)
    if unusable and not any(map(is_image, list_files(folder))):
        raise ValueError(f"{path} holds labels but no images; unpack it beside them")
    for finding in dataset.findings:
        finding.examples = list(map(in_zip, finding.examples))
    dataset.source = str(path)
    return dataset


def _read_file(path: Path, inventory: Inventory) -> Dataset:
    if is_image_set(path):
        return read_voc(path, list_files(path.parents[2]), inventory)
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yolo(path, [], inventory)
    if path.suffix.lower() != ".json" and (reader := _tool_reader(path)):
        return reader(inventory)
    if root := xml_root(path):
        if root != "annotation":
            raise refusal(path.parent, [path])
        return read_voc(path, _with_namesakes(path), inventory)
    content = read_json(path)
    if is_labelme(content):
        return read_labelme(path, _with_namesakes(path), inventory)
    if not (isinstance(content, dict) and "images" in content):
        if reader := _tool_reader(path):
            return reader(inventory)
        raise refusal(path, [path])
    return read_coco(path, inventory, content=content)


def _tool_reader(path: Path) -> Callable[[Inventory], Dataset] | None:
    for _, suffix, is_own, read in FOR_MANY_IMAGES:
        if path.suffix.lower() == suffix and is_own(path):
            return functools.partial(read, path)
    for is_own, read in FOR_ONE_IMAGE:
        if is_own(path):
            return functools.partial(read, path, [path, *filter(is_image, path.parent.iterdir())])
    return None


def _with_namesakes(path: Path) -> list[Path]:
    return [
        path,
        *(p for p in sorted(path.parent.iterdir()) if p.stem == path.stem and is_image(p)),
    ]


def _read_folder(folder: Path, files: list[Path], inventory: Inventory) -> Dataset:
    if parts := _read_split_folders(folder, files, inventory):
        return merge_datasets(parts)
    if reader := reader_for(folder, files):
        return reader(inventory)
    raise refusal(folder, files)


def _read_split_folders(folder: Path, files: list[Path], inventory: Inventory) -> list[Dataset]:
    """The training and validation folders, where each is a dataset by itself and none is outside.

    Each then has its own format and its own classes.
    """
    splits, inside = inventory.partition.folders, defaultdict(list)
    if not splits:
        return []
    for path in files:
        inside[inventory.partition.folder_of(path)].append(path)
    # The splits of a YOLO set share one file, which may name other folders.
    if reader_for(folder, inside.pop(None, [])) or any(
        map(has_yolo_lines, yolo_label_files(files))
    ):
        return []
    parts = sorted((p for p in inside if p and splits[p] != "test"), key=lambda p: (splits[p], p))
    readers = [reader_for(part, inside[part]) for part in parts]
    # Images without labels, or labels without images, may have their other half in another folder.
    if any(bool(r) != any(map(is_image, inside[p])) for p, r in zip(parts, readers, strict=True)):
        return []
    return [reader(inventory) for reader in readers if reader]
