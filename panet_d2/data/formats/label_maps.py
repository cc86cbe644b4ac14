"""Images with label maps: 0 is background, and every other value is one object."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...masks.rle import Rle, from_label_map
from ...progress import progress_bar
from ..binary_masks import Mask, are_binary, are_inverted, as_mask, on_black, separate_regions
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..images import is_image
from ..inventory import Inventory
from ..label_files import read_label_map
from ..names import fold
from ..pairing import folded_stem, pair_by_name
from .class_list import NAMELESS, classes_of_maps, find_class_list

__all__ = ["maps_beside_images", "pair_with_maps", "read_label_maps", "read_with_masks"]

_MAP_WORDS = r"cp_masks|masks?|labels?|seg|segmentation|instances?|gt"
_MAP_MARK = re.compile(rf"[-_. ]({_MAP_WORDS}|l)$|^(masks?|labels?|gt)([-_ ]|(?=\d)|$)")
_IMAGE_MARK = re.compile(r"[-_. ](img|image|raw)$|^(img|image|raw)([-_ ]|(?=\d)|$)")
# What Cellpose writes beside its masks.
_BY_PRODUCT = re.compile(r"_(flows(_cp\w*)?|cp_output|outlines(_cp\w*)?|dp(_cp\w*)?|cellprob\w*)$")


def _marked_name(label_map: Path) -> str:
    return _MAP_MARK.sub("", folded_stem(label_map), count=1)


def _pairs(images: Sequence[Path], maps: Sequence[Path]) -> dict[Path, list[Path]]:
    return pair_by_name(
        images,
        maps,
        (folded_stem, _marked_name),
        (lambda image: fold(image.name), _marked_name),
        (
            lambda image: _IMAGE_MARK.sub("", folded_stem(image), count=1),
            lambda label_map: _IMAGE_MARK.sub("", _marked_name(label_map), count=1),
        ),
    )


def maps_beside_images(files: Sequence[Path]) -> tuple[list[Path], list[Path]] | None:
    """The images and the maps, where their names tell them apart: ``a.tif``, ``a_masks.tif``."""
    pictures = [p for p in files if is_image(p) and not _BY_PRODUCT.search(folded_stem(p))]
    maps = [path for path in pictures if _MAP_MARK.search(folded_stem(path))]
    images = sorted(set(pictures) - set(maps))
    return (images, maps) if _pairs(images, maps) else None


def pair_with_maps(
    builder: DatasetBuilder, images: Sequence[Path], maps: Sequence[Path], *, shared: bool = False
) -> list[tuple[Path, Path]]:
    """Each image outside the test set, with its label map.

    Args:
        shared: the maps may serve other sets too, so one without an image is no fault.
    """
    # Among exact maps, a JPEG is a picture of one.
    maps = [path for path in maps if path.suffix.lower() not in (".jpg", ".jpeg")] or maps
    found, pairs = _pairs(images, maps), []
    for image in images:
        its_maps = found.get(image, [])
        if builder.sets_aside(image, *its_maps):
            continue
        if len(its_maps) == 1:
            pairs.append((image, its_maps[0]))
        elif its_maps:
            names = " and ".join(map(str, its_maps))
            builder.bad_image("Images with several label maps", image, *its_maps, cause=names)
        else:
            builder.bad_image("Images with no label map", image)
    paired = {path for matched in found.values() for path in matched}
    for path in (path for path in maps if path not in paired and not builder.sets_aside(path)):
        if shared:
            builder.report("note", "Label maps of other images were left out", path, files=[path])
        else:
            builder.bad_image("Image files are missing", path, cause="this label map has none")
    return pairs


def read_with_masks(source: Path, files: list[Path], masks: Path, inventory: Inventory) -> Dataset:
    """The images among ``files``, with the label maps in a folder that the user has named."""
    if not masks.is_dir():
        raise ValueError(f"The folder of label maps {masks} does not exist")
    maps = list(filter(is_image, inventory.list_files(masks)))
    images = list(filter(is_image, files))
    if masks == source:
        images, maps = maps_beside_images(files) or (images, [])
    elif source.is_relative_to(masks):
        maps = sorted(set(maps) - set(images))
    else:
        images = sorted(set(images) - set(maps))
    class_list = find_class_list(masks) or find_class_list(source)
    shared = not masks.is_relative_to(source)
    return read_label_maps(source, images, maps, class_list, inventory, shared=shared)


def _pair_by_class(
    builder: DatasetBuilder, images: list[Path], maps: dict[str, list[Path]], shared: bool
) -> dict[Path, list[tuple[Path, int]]]:
    """Each image's label maps, with their classes. It needs no map for a class that it lacks."""
    found: dict[Path, list[tuple[Path, int]]] = {image: [] for image in images}
    unmapped, spoilt = set(images), set()
    for name, class_maps in maps.items():
        index = builder.add_class(name)
        mapped = images if len(maps) == 1 else list(_pairs(images, class_maps))
        pairs = dict(pair_with_maps(builder, mapped, class_maps, shared=shared))
        for image, path in pairs.items():
            found[image].append((path, index))
        unmapped.difference_update(mapped)
        spoilt.update(set(mapped) - set(pairs))
    pair_with_maps(builder, sorted(unmapped), [])  # This reports them.
    return {
        image: its_maps for image, its_maps in found.items() if its_maps and image not in spoilt
    }


def read_label_maps(
    source: Path,
    images: list[Path],
    maps: list[Path],
    class_list: Path | None,
    inventory: Inventory,
    shared: bool = False,
) -> Dataset:
    builder, of_class = DatasetBuilder(source, inventory), classes_of_maps(class_list, maps)
    if class_list and of_class:
        inventory.use(class_list)
    paired = _pair_by_class(builder, images, of_class or {NAMELESS: maps}, shared)
    # How a map of one level is meant depends on the whole set, so those are decoded twice.
    regions: dict[Path, list[tuple[int, Rle]]] = {}
    masks: dict[Path, Mask] = {}
    for image, path in progress_bar([(i, p) for i in paired for p, _ in paired[i]], "maps"):
        try:
            labels, ground = on_black(read_label_map(path))
            if mask := as_mask(labels):
                masks[path] = mask
            else:
                regions[path] = list(from_label_map(labels))
        except ValueError as error:
            builder.bad_image("Label maps are unreadable", path, image, cause=error)
            paired.pop(image, None)
            continue
        if ground:
            message = "Label maps have no 0, so the value round their border is the background"
            builder.report("repair", message, f"{path} (value {ground})")
    others = sum(any(value for value, _ in found) for found in regions.values())
    binary = are_binary(list(masks.values()), others)
    inverted = dict(zip(masks, are_inverted(list(masks.values())), strict=True))
    for image, its_maps in progress_bar(paired.items(), "label maps"):
        record = None
        for path, index in its_maps:
            with builder.reading(path):
                found = regions.get(path)
                if found is None or binary:
                    labels, mask = on_black(read_label_map(path))[0], masks.get(path)
                    if binary or (mask and mask.certain):
                        labels = _objects(builder, path, labels, mask, inverted.get(path, False))
                    found = list(from_label_map(labels))
                files = (path for path, _ in its_maps)
                record = record or builder.add_image(image, *files, size=found[0][1]["size"])
                for value, rle in found:
                    if value:
                        where = f"{path.name}, value {value}"
                        builder.add_object(record, index if value > 0 else None, where, mask=rle)
    return builder.finish(named=bool(of_class))


def _objects(
    builder: DatasetBuilder, path: Path, labels: np.ndarray, mask: Mask | None, inverted: bool
) -> np.ndarray:
    """A value for each object of a binary mask."""
    if mask:
        labels = mask.pixels(labels) != inverted
        if mask.unclean:
            message = "Binary masks with stray values or soft edges were cut at half their level"
            builder.report("repair", message, path)
        if inverted:
            builder.report("repair", "Binary masks were read as black objects on white", path)
    separate = separate_regions(labels)
    if separate is not labels and separate.max() > 1:
        builder.report("repair", "Binary masks were split into connected regions", path)
    return separate
