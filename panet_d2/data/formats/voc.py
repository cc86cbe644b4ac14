"""Pascal VOC: one XML file of boxes an image, and masks in ``SegmentationObject``."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ...files import read_bytes
from ...masks.rle import Rle, from_bitmap, from_label_map
from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..images import is_image
from ..inventory import Inventory
from ..label_files import read_label_map
from ..names import fold
from ..pairing import ImageFinder, pair_by_name
from ..partition import listed_files
from .class_list import read_classes
from .label_maps import pair_with_maps

__all__ = ["is_image_set", "maps_in", "parse_xml", "read_voc", "read_voc_maps", "xml_root"]

_VOID = 255
_PEEK_BYTES = 1 << 14


def xml_root(path: Path) -> str | None:
    """The name of the outermost element, which is ``annotation`` in VOC; None if there is none."""
    parser: ElementTree.XMLPullParser = ElementTree.XMLPullParser(["start"])
    try:
        with path.open("rb") as file:
            parser.feed(file.read(_PEEK_BYTES).lstrip())
        return next(_plain_tag(event[1]) for event in parser.read_events())  # type: ignore[arg-type,misc]
    except (ElementTree.ParseError, StopIteration, OSError, ValueError, LookupError):
        return None


def _plain_tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def parse_xml(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(read_bytes(path).lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"not valid XML: {error}") from error
    for element in root.iter():
        element.tag = _plain_tag(element)
    return root


def is_image_set(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and fold(path.parent.parent.name) == "imagesets"


def maps_in(files: list[Path], kind: str) -> list[Path]:
    """Those in SegmentationObject or SegmentationClass. Older LabelMe adds PNG to these names."""
    folders = (f"segmentation{kind}", f"segmentation{kind}png")
    return [path for path in files if path.parent.name.lower() in folders and is_image(path)]


def _photos(files: list[Path]) -> list[Path]:
    drawn = re.compile("segmentation|annotations?visualization")
    return [p for p in files if is_image(p) and not drawn.match(p.parent.name.lower())]


def read_voc(source: Path, files: list[Path], inventory: Inventory) -> Dataset:
    """``source`` may be a file of ``ImageSets``, which then says which images to read."""
    builder = DatasetBuilder(source, inventory)
    labels = [path for path in files if path.suffix.lower() == ".xml"]
    if source.name.lower() == "annotations":
        files = inventory.list_files(source.parent, splits=True)
    finder = ImageFinder(labels, _photos(files))
    maps = pair_by_name(labels, maps_in(files, "object"))
    if is_image_set(source):
        named = listed_files(source, labels)
        for line in (line for line, found in named.items() if not found):
            builder.bad_image("Listed images have no XML file", line)
        wanted = set().union(*named.values())
        labels = [path for path in labels if str(path) in wanted]
    for path in progress_bar(labels, "label files"):
        label_files = [path, *maps.get(path, ())]
        with builder.reading(path):
            root = parse_xml(path)
            if root.tag != "annotation":
                continue
            image = finder.anywhere(path, root.findtext("filename") or "")
            size = [root.findtext(f"size/{side}", "").strip() for side in ("height", "width")]
            record = builder.add_image(image, *label_files, size=size)
            objects = root.findall("object")
            masks = (
                _masks(record, label_files[1], len(objects))
                if label_files[1:] and record["height"]
                else {}
            )
            for number, node in enumerate(objects, start=1):
                _add_object(
                    builder, record, node, masks.get(number), f"{path.name}, object {number}"
                )
    return builder.finish(sort_classes=True)


def _masks(record: Record, path: Path, objects: int) -> dict[int, Rle]:
    labels = read_label_map(path)
    if labels.shape != (record["height"], record["width"]):
        raise ValueError(f"{path} differs in size from its image")
    masks = dict(from_label_map(labels))
    if stray := set(masks) - {_VOID, *range(objects + 1)}:
        raise ValueError(f"{path} has value {min(stray)}, which is no object's number")
    if _VOID in masks and objects < _VOID:
        record["void"] = masks[_VOID]
    return masks


def _add_object(
    builder: DatasetBuilder, record: Record, node: ElementTree.Element, mask: Rle | None, where: str
) -> None:
    with builder.reading(where, objects=1):
        x0, y0, x1, y1 = (
            float(node.findtext(f"bndbox/{side}", "nan"))
            for side in ("xmin", "ymin", "xmax", "ymax")
        )
        index = builder.add_class(node.findtext("name", "")) if record["height"] else None
        # VOC counts pixels from 1 and includes both ends.
        added = builder.add_object(record, index, where, mask=mask, box=[x0 - 1, y0 - 1, x1, y1])
        for part in node.iterfind("part"):
            name = f"{where}, {part.findtext('name')}"
            builder.report("note", "Parts of objects were left out", name, objects=1)
        if added and node.findtext("difficult", "").strip().lower() in ("1", "true"):
            added["difficult"] = True


def read_voc_maps(
    source: Path, files: list[Path], class_list: Path, inventory: Inventory
) -> Dataset:
    """VOC's layout with no XML, as LabelMe exports it: an object's class is in the other map."""
    builder, (names, _) = DatasetBuilder(source, inventory), read_classes(class_list)
    inventory.use(class_list)
    class_of = {value: builder.add_class(name, value) for value, name in names.items() if value}
    maps = maps_in(files, "object")
    class_maps = pair_by_name(maps, maps_in(files, "class"))
    for image, path in progress_bar(pair_with_maps(builder, _photos(files), maps), "label maps"):
        with builder.reading(path):
            if path not in class_maps:
                raise ValueError("it has no map of the same name in SegmentationClass")
            objects, classes = read_label_map(path), read_label_map(class_maps[path][0])
            if objects.shape != classes.shape:
                raise ValueError("it differs in size from its map in SegmentationClass")
            label_files = path, class_maps[path][0]
            record = builder.add_image(image, *label_files, size=objects.shape)
            void = classes == _VOID
            if void.any() and _VOID not in class_of:
                builder.add_object(record, None, f"{path.name}, void", mask=from_bitmap(void))
                classes = np.where(void, 0, classes)
            # A _background_ shape has an object's number too, but class 0.
            both = np.where(classes > 0, objects.astype(np.int64) << 32 | classes, 0)
            for value, mask in from_label_map(both):
                where, own_class = f"{path.name}, value {value >> 32}", value & 0xFFFFFFFF
                if own_class in class_of:
                    builder.add_object(record, class_of[own_class], where, mask=mask)
                elif value:
                    where += f", class {own_class}"
                    builder.report("fault", "Label values outside the class list", where, objects=1)
    return builder.finish()
