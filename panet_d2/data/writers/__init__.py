"""One writer for each format, and the way from a dataset to them."""

import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2

from ...choices import one_of
from ...output_folder import OutputFolder
from ...progress import progress_bar
from ..dataset import Dataset, Finding, Record
from ..images import read_record_image
from ..names import fold
from ..partition import split_word
from ..splits import read_checked
from .base import DatasetWriter
from .coco import CocoRleWriter, CocoWriter
from .geojson import GeoJsonWriter
from .labelme import LabelMeWriter
from .yolo import YoloWriter

__all__ = [
    "FORMATS",
    "DatasetWriter",
    "dataset_folder",
    "open_writer",
    "usable_dataset",
    "write_dataset",
    "write_into",
]

logger = logging.getLogger(__name__)

_IGNORED = re.compile(r"\..*|Thumbs\.db|desktop\.ini")
FORMATS: dict[str, type[DatasetWriter]] = {
    "coco": CocoWriter,
    "coco-rle": CocoRleWriter,
    "yolo": YoloWriter,
    "labelme": LabelMeWriter,
    "geojson": GeoJsonWriter,
}


def open_writer(folder: Path, format: str, classes: Sequence[str], **facts: Any) -> DatasetWriter:
    """A context that takes one image at a time. ``facts`` are :class:`DatasetWriter`'s options."""
    return FORMATS[one_of("The format", format, FORMATS)](folder, classes, **facts)


def write_dataset(
    data: Dataset | str | Path, output: str | Path, format: str = "coco"
) -> list[Finding]:
    """Write a dataset, with a copy of its images, and return what the format could not keep.

    Args:
        data: a dataset, or anything that ``read_dataset`` takes.
        output: a new or empty folder, or one that holds an earlier result, which is replaced.
        format: "coco" (polygons), "coco-rle", "yolo", "labelme" or "geojson".

    Example:
        >>> write_dataset("cvat_export.zip", "for_ultralytics", "yolo")
    """
    one_of("The format", format, FORMATS)
    dataset = usable_dataset(data)
    with dataset_folder(output, dataset) as draft:
        return write_into(draft, dataset, format, dataset.model_labelled)


def usable_dataset(data: Dataset | str | Path) -> Dataset:
    return data.require_usable() if isinstance(data, Dataset) else read_checked(str(data))


@contextmanager
def dataset_folder(output: str | Path, source: Dataset) -> Iterator[Path]:
    """A draft, which becomes ``output`` if the block ends well."""
    output = Path(output).expanduser()
    homes = {os.path.dirname(record["file_name"]) for record in source.records}
    if source.is_split:  # The folder above train/ and val/ is the dataset's.
        homes |= {os.path.dirname(home) for home in homes if split_word(os.path.basename(home))}
    sources = [Path(path).resolve() for path in (source.source, *homes) if os.path.exists(path)]
    place = output.resolve()
    # Inside its source, the copy would be read as more of that dataset.
    if any(place.is_relative_to(path) or path.is_relative_to(place) for path in sources):
        raise ValueError(f"The output {output} must lie apart from the data, {source.source}")
    with OutputFolder(output, "dataset") as folder:
        # Any other file in the folder would be read as part of the new dataset.
        entries = sorted(os.listdir(output))
        folder.require_free(name for name in entries if not _IGNORED.fullmatch(name))
        yield folder.draft
        folder.publish()


def write_into(folder: Path, dataset: Dataset, format: str, description: str) -> list[Finding]:
    """Fill an empty folder, and log what the format could not keep."""
    metadata, is_split = dataset.metadata, dataset.is_split
    with open_writer(
        folder,
        format,
        dataset.classes,
        category_ids=dataset.class_ids,
        keypoint_names=metadata.get("keypoint_names", ()),
        keypoint_flip_map=metadata.get("keypoint_flip_map", ()),
        description=description,
    ) as writer:
        if dataset.semantic:
            writer.report("Each class's area in an image is written as one object", dataset.source)
        for split in ("train", "val") if is_split else ("",):
            records = dataset.part(split).records
            for record, name in zip(progress_bar(records, "images"), _names(records), strict=True):
                _add(writer, record, name, split)
    for finding in writer.findings:
        logger.warning("%s", finding)
    return writer.findings


def _names(records: list[Record]) -> list[str]:
    """The images' own names. Equal ones begin with the folders that tell them apart."""
    paths = [Path(record["file_name"]).absolute() for record in records]
    counts = Counter(fold(path.stem) for path in paths)
    twins = [path.parent for path in paths if counts[fold(path.stem)] > 1]
    top = os.path.commonpath(twins) if twins else ""
    return [
        "_".join(path.relative_to(top).parts) if counts[fold(path.stem)] > 1 else path.name
        for path in paths
    ]


def _add(writer: DatasetWriter, record: Record, name: str, split: str) -> None:
    if not record.get("ignore_exif"):
        path = writer.add({**record, "file_name": name, "split": split})
        shutil.copyfile(record["file_name"], path)
        return
    # Any other tool would turn this image, and its labels would then miss the objects.
    path = writer.add({**record, "file_name": f"{Path(name).stem}.png", "split": split})
    cv2.imencode(".png", read_record_image(record))[1].tofile(path)
    writer.report("Images whose labels ignore their EXIF rotation are written as PNG", name)
