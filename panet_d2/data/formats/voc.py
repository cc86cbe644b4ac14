"""Pascal VOC: one XML file of boxes an image, and masks in ``SegmentationObject``."""

from pathlib import Path
from xml.etree import ElementTree

from ...files import read_text
from ...layers.rle import from_label_map
from ..builder import DatasetBuilder
from ..dataset import Dataset
from ..images import is_image, list_files
from ..label_files import read_label_map
from ..locate import fold, locate_images

__all__ = ["read_voc"]

_VOID = 255


def read_voc(source: Path, files: list[Path], listed: Path | None = None) -> Dataset:
    """``listed`` is a file of ``ImageSets``, which then says which images to read."""
    builder = DatasetBuilder(source)
    root = source.parent if source.name.lower() == "annotations" else source
    images, maps = {}, {}
    for path in filter(is_image, files if root == source else list_files(root)):
        if path.parent.name == "SegmentationObject":
            maps[fold(path.stem)] = path
        elif not path.parent.name.startswith("Segmentation"):
            images[fold(path.stem)] = images[str(path.with_suffix(""))] = path
    labels = {path: path.stem for path in files if path.suffix.lower() == ".xml"}
    present, held_out = set(labels.values()), set() if listed else _image_set(root, "val")
    wanted = _names(listed) if listed else present - _image_set(root, "test") or present
    for name in sorted(wanted - present):
        builder.report("fault", "Listed images have no XML file", name)
    for path in (path for path, name in labels.items() if name in wanted):
        with builder.reading(path):
            try:
                tree = ElementTree.parse(path).getroot()
            except ElementTree.ParseError as error:
                raise ValueError(f"not valid XML: {error}") from error
            image = images.get(str(path.with_suffix(""))) or images.get(fold(path.stem))
            record = builder.add_image(
                image or locate_images([tree.findtext("filename") or f"{path.stem}.jpg"], path)[0],
                size=(tree.findtext("size/height"), tree.findtext("size/width")),
                split="val" if path.stem in held_out else "train",
            )
            objects, masks = tree.findall("object"), {}
            if label_map := maps.get(fold(path.stem)):
                masks = dict(from_label_map(read_label_map(label_map)))
                if stray := set(masks) - {_VOID, *range(len(objects) + 1)}:
                    raise ValueError(
                        f"{label_map} has value {min(stray)}, which is no object's number"
                    )
            for number, node in enumerate(objects, start=1):
                where = f"{path.name}, object {number}"
                with builder.reading(where):
                    x0, y0, x1, y1 = (
                        float(node.findtext(f"bndbox/{side}", "nan"))
                        for side in ("xmin", "ymin", "xmax", "ymax")
                    )
                    index = builder.add_class(node.findtext("name", ""))
                    # VOC counts pixels from 1 and includes both ends.
                    before = len(record["annotations"])
                    box = [x0 - 1, y0 - 1, x1, y1]
                    builder.add_object(record, index, where, mask=masks.get(number), box=box)
                    if (
                        node.findtext("difficult", "").strip() == "1"
                        and len(record["annotations"]) > before
                    ):
                        record["annotations"][-1]["difficult"] = True
    return builder.finish(sort_classes=True)


def _names(listed: Path) -> set[str]:
    return {line.split()[0] for line in read_text(listed).splitlines() if line.strip()}


def _image_set(root: Path, split: str) -> set[str]:
    for task in ("Segmentation", "Main"):
        if (listed := root / "ImageSets" / task / f"{split}.txt").is_file():
            return _names(listed)
    return set()
