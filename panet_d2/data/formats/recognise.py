"""Which format a folder's files are in. Their structure decides, never a word or a suffix alone."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ...files import has_pattern, read_json
from ..archives import is_zip
from ..dataset import Dataset
from ..images import is_image
from ..inventory import TEST_IMAGES, Inventory
from ..merge import merge_datasets
from ..pairing import folder_words
from ..partition import named_splits
from .cellpose import is_cellpose, read_cellpose
from .cityscapes import is_instance_map, read_cityscapes
from .class_list import classes_of_maps, find_class_list
from .coco import read_coco
from .cvat import is_cvat, read_cvat
from .geojson import is_geojson, read_geojson
from .imagej import is_imagej, read_imagej
from .label_maps import maps_beside_images, read_label_maps
from .label_studio import is_label_studio, read_label_studio
from .labelme import is_labelme, read_labelme
from .mapillary import mapillary_folders, read_mapillary
from .semantic import read_semantic
from .via import is_via, read_via
from .voc import maps_in, read_voc, read_voc_maps, xml_root
from .yolo import LabelFiles, has_yolo_lines, read_yolo

__all__ = [
    "FOR_MANY_IMAGES",
    "FOR_ONE_IMAGE",
    "coco_files",
    "reader_for",
    "refusal",
    "yolo_label_files",
]

Reader = Callable[[Inventory], Dataset]

# A larger file is not parsed twice: its keys are enough, and the reader checks the rest.
_PARSED_BYTES = 1 << 20
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_MASK_FOLDERS = {"masks", "mask"}
_LABEL_FOLDERS = {"labels", "label", "annotations", "segmentationclass", "segmentationclasspng"}

# The labelling tools that write one file for a whole set: the name, suffix, test and reader.
FOR_MANY_IMAGES: list[tuple[str, str, Callable[[Path], bool], Callable[..., Dataset]]] = [
    ("CVAT", ".xml", is_cvat, read_cvat),
    ("VIA", ".json", is_via, read_via),
    ("Label Studio", ".json", is_label_studio, read_label_studio),
]
# Those that write one for each image. Cellpose's own file is more exact than its ROIs.
FOR_ONE_IMAGE: list[tuple[Callable[[Path], bool], Callable[..., Dataset]]] = [
    (is_geojson, read_geojson),
    (is_cellpose, read_cellpose),
    (is_imagej, read_imagej),
]


def _ending(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def _has_list(path: Path, key: bytes) -> bool:
    """A quick first test: whether any object in a JSON file has a list under this key."""
    return has_pattern(path, rb'"%s"\s*:\s*\[' % key)


def _is_coco(path: Path) -> bool:
    if not _has_list(path, b"images"):
        return False
    if path.stat().st_size > _PARSED_BYTES:
        return _has_list(path, b"annotations") or _has_list(path, b"categories")
    try:
        content = read_json(path)
    except ValueError:
        return True  # The reader names the damage.
    images = content.get("images") if isinstance(content, dict) else None
    return isinstance(images, list) and (
        "annotations" in content or any(type(i) is dict and "file_name" in i for i in images[:1])
    )


def _is_labelme(path: Path) -> bool:
    try:
        return _has_list(path, b"shapes") and is_labelme(read_json(path))
    except ValueError:
        return True  # The reader names the damage.


def coco_files(folder: Path) -> list[Path]:
    """The JSON files in a folder, or in its ``annotations``, that are COCO datasets."""
    files = list(folder.iterdir())
    for inner in [path for path in files if path.name.lower() == "annotations" and path.is_dir()]:
        files += inner.iterdir()
    return sorted(p for p in _ending(files, ".json") if p.name[0] != "." and _is_coco(p))


def yolo_label_files(files: Iterable[Path]) -> Iterable[Path]:
    return filter(None, map(LabelFiles().of, filter(is_image, files)))


def reader_for(folder: Path, files: list[Path]) -> Reader | None:
    """What reads these files of a folder, if they are in a format that we know."""
    texts = _ending(files, ".json")
    near = [p for p in texts if folder in (p.parent, p.parent.parent) and _is_near(folder, p)]
    if found := list(filter(_is_coco, near)):
        return functools.partial(_read_files, "COCO", read_coco, folder, found)
    read: Callable | None = None
    if mapillary_folders(files):
        read = read_mapillary
    elif any(map(is_instance_map, files)):
        read = read_cityscapes
    elif any(map(_is_labelme, texts)):
        read = read_labelme
    elif any(xml_root(path) == "annotation" for path in _ending(files, ".xml")):
        read = read_voc
    elif any(map(has_yolo_lines, yolo_label_files(files))):
        read = read_yolo
    if read:
        return functools.partial(read, folder, files)
    for name, suffix, is_own, read in FOR_MANY_IMAGES:
        if found := list(filter(is_own, _ending(files, suffix))):
            return functools.partial(_read_files, name, read, folder, found)
    if reader := _label_map_reader(folder, files):
        return reader
    if found := list(filter(_is_coco, texts)):
        return functools.partial(_read_files, "COCO", read_coco, folder, found)
    for is_own, read in FOR_ONE_IMAGE:
        if any(map(is_own, files)):
            return functools.partial(read, folder, files)
    # It may be a split of a YOLO set in which no image has any object.
    labels = list(yolo_label_files(files))
    if any(path.stat().st_size == 0 or "labels" in path.parts for path in labels):
        return functools.partial(read_yolo, folder, files)
    return None


def _is_near(folder: Path, path: Path) -> bool:
    return path.parent == folder or path.parent.name.lower() == "annotations"


def _label_map_reader(folder: Path, files: list[Path]) -> Reader | None:
    pictures, class_list = list(filter(is_image, files)), find_class_list(folder)
    if class_list and maps_in(pictures, "object") and maps_in(pictures, "class"):
        return functools.partial(read_voc_maps, folder, files, class_list)

    @functools.cache
    def words(inner: Path) -> set[str]:
        """Those of the innermost folder that says what it holds."""
        known = _IMAGE_FOLDERS | _MASK_FOLDERS | _LABEL_FOLDERS
        found = (known.intersection(folder_words(n)) for n in inner.relative_to(folder).parts[::-1])
        return next(filter(None, found), set())

    def within(names: set[str]) -> list[Path]:
        return [path for path in pictures if words(path.parent) & names]

    maps = (within(_LABEL_FOLDERS) if class_list else []) or within(_MASK_FOLDERS)
    images = sorted(set(within(_IMAGE_FOLDERS)) - set(maps))
    if not (images and maps):
        if not (beside := maps_beside_images(pictures)) or within(_LABEL_FOLDERS):
            return None
        images, maps = beside
    if class_list and not classes_of_maps(class_list, maps):
        return functools.partial(read_semantic, folder, images, maps, class_list)
    return functools.partial(read_label_maps, folder, images, maps, class_list)


def _read_files(
    name: str, read: Callable[..., Dataset], folder: Path, files: list[Path], inventory: Inventory
) -> Dataset:
    """Several files make one dataset only if each is named for a split, or lies in one."""
    by_name = named_splits(path.stem for path in files) if files[1:] else {}
    splits = {path: inventory.partition.split_of(path) or by_name.get(path.stem) for path in files}
    if "train" in splits.values():  # Any other file, such as a prediction's, is then no split.
        homes = {path.parent for path in files if splits[path]}
        files = [path for path in files if splits[path] or path.parent in homes]
    # Files that differ in more than their splits and numbers are other labels for the same images.
    kinds = {(p.parent, splits[p], *re.findall(r"\d+", p.stem)) for p in files}
    unnamed = [path for path in files if not splits[path]]
    if len(kinds) < len(files) or (files[1:] and unnamed and not _is_the_rest(unnamed, splits)):
        names = ", ".join(str(path) for path in files)
        raise ValueError(f"{folder} holds several {name} files; name the one to use: {names}")
    if kept := [path for path in files if splits[path] != "test"]:
        for path in sorted(set(files) - set(kept)):
            inventory.report("note", TEST_IMAGES, path, files=[path])
    ordered = sorted(kept or files, key=lambda path: splits[path] == "val")
    return merge_datasets([read(path, inventory, split=splits[path]) for path in ordered])


def _is_the_rest(unnamed: list[Path], splits: dict[Path, str | None]) -> bool:
    """One file in a folder of its own, beside validation or test sets, is the training set."""
    apart = all(path.parent != unnamed[0].parent for path in splits if path != unnamed[0])
    return len(unnamed) == 1 and apart


def refusal(folder: Path, files: list[Path]) -> ValueError:
    """Why these files are no dataset, as nearly as can be told."""
    for labels in {p.parent for p in files if is_image(p) and "labels" in p.parts[-3:]}:
        if folder in labels.parents:
            return ValueError(
                f"{folder} needs a classes.txt if its label values are classes. If they are "
                f"objects, name the folder of images as the data and {labels} as --masks"
            )
    for path in filter(has_yolo_lines, _ending(files, ".txt")):
        return ValueError(
            f"The image for {path} is missing: YOLO's images lie beside their label files, or in "
            "an images/ that mirrors labels/"
        )
    causes = []
    for path in _ending(files, ".json")[:3]:
        try:
            content = read_json(path)
            if isinstance(content, dict) and {"project", "view", "metadata"} <= content.keys():
                causes.append(f"{path} is a project of VIA 3; export it from there as COCO")
            else:
                causes.append(f'{path} has neither a list of "images" nor any tool\'s shapes')
        except (ValueError, OSError) as error:
            causes.append(str(error))
    causes += [f"{path} is neither VOC's XML nor CVAT's" for path in _ending(files, ".xml")[:3]]
    causes += [f"To read {path}, name it" for path in filter(is_zip, _ending(files, ".zip")[:3])]
    return ValueError(
        f"No annotations found in {folder}. It must hold the files of COCO, CVAT, Label Studio, "
        "LabelMe, VIA, YOLO, Pascal VOC, Cityscapes, QuPath, ImageJ or Cellpose; for label-map "
        "images, name their folder with --masks (DATASETS.MASKS)"
        + "".join(f". {cause}" for cause in causes)
    )
