"""What the writers of all formats share."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self

import numpy as np

from ..dataset import Annotation, Finding, Record
from ..inventory import Inventory
from ..names import fold
from .outlines import Part, parts_of

__all__ = ["DatasetWriter", "ShapeFileWriter", "plain_numbers"]

_UNWRITTEN_FIELDS = {
    "void": "Void pixels are not marked",
    "neg_category_ids": "LVIS's lists of absent and partly labelled classes are not written",
}


class DatasetWriter:
    """Writes labels one image at a time. Leaving its context, in any way, completes the files.

    Args:
        category_ids: the data's own id for each class, for the formats that have ids.
        description: goes into the files. Labels that a model made must say "Model-labelled".
    """

    title: ClassVar[str]

    def __init__(
        self,
        folder: Path,
        classes: Sequence[str],
        *,
        category_ids: Sequence[Any] = (),
        keypoint_names: Sequence[str] = (),
        keypoint_flip_map: Sequence[Sequence[str]] = (),
        description: str = "",
    ) -> None:
        self.folder, self.classes, self.category_ids = folder, list(classes), list(category_ids)
        self.keypoint_names, self.keypoint_flip_map = list(keypoint_names), keypoint_flip_map
        self.description = description
        self._inventory = Inventory()
        self._stems: set[str] = set()
        self._pending: tuple[Record, Path] | None = None

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._write_pending()
        finally:
            self.finish()

    @property
    def findings(self) -> list[Finding]:
        """What the format could not keep."""
        return self._inventory.close()

    def add(self, record: Record) -> Path:
        """Take an image's labels, and return the path where the caller must put the image.

        The record's ``file_name`` is relative, and its ``split``, if any, becomes a folder.
        """
        self._write_pending()
        name = PurePath(record["file_name"])
        if name.anchor or ".." in name.parts:
            raise ValueError(f"The image name {name} would lead out of {self.folder}")
        image = self._unused(self.image_folder(record.get("split", "")) / name)
        image.parent.mkdir(parents=True, exist_ok=True)
        self._pending = record, image
        return image

    def discard_last(self) -> None:
        """Take back the last ``add``, because its image could not be written."""
        self._pending = None

    def _unused(self, image: Path) -> Path:
        """Label files have their images' stems, so ``a.jpg`` and ``A.png`` cannot both stay."""
        stem = image.stem.lstrip(".") or "image"  # Readers pass over hidden files.
        stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        stem = next(s for s in stems if fold(f"{image.parent}/{s}") not in self._stems)
        self._stems.add(fold(f"{image.parent}/{stem}"))
        if stem != image.stem:
            message = "Images were renamed, so that each has a label file of its own"
            self.report(message, f"{image.name} to {stem}{image.suffix}")
        return image.with_name(stem + image.suffix)

    def _write_pending(self) -> None:
        if self._pending:
            (record, image), self._pending = self._pending, None
            for key in _UNWRITTEN_FIELDS.keys() & record.keys():
                self.report(_UNWRITTEN_FIELDS[key], image.name)
            if any(annotation.get("difficult") for annotation in record["annotations"]):
                self.report("VOC's flag for difficult objects is not written", image.name)
            self.write(record, image)

    def report(self, message: str, where: str, *, objects: int = 0) -> None:
        self._inventory.report("note", message, where, objects=objects)

    def cannot_hold(self, what: str, image: Path, *, objects: int = 0) -> None:
        self.report(f"{self.title} cannot hold {what}", image.name, objects=objects)

    def parts(self, annotation: Annotation, record: Record, image: Path) -> list[Part]:
        """The outlines of an object's mask. If it is empty there are none, and that is reported."""
        parts = parts_of(annotation["segmentation"], record["height"], record["width"])
        if not parts:
            self.leave_out_empty(image)
        return parts

    def leave_out_empty(self, image: Path) -> None:
        self.report("Masks that cover no pixel were left out", image.name, objects=1)

    def image_folder(self, split: str) -> Path:
        return self.folder / split

    def write(self, record: Record, image: Path) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Write whatever is not for one image."""


class ShapeFileWriter(DatasetWriter):
    """For the formats that have a JSON file of named shapes beside each image, and nothing else."""

    ignored_label: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._absent = dict.fromkeys(self.classes)

    def labelled(self, record: Record, image: Path) -> Iterator[tuple[str, Annotation]]:
        """Each object and each region to ignore, with its label."""
        for annotation in record["annotations"]:
            label = self.classes[annotation["category_id"]]
            if annotation["iscrowd"]:
                self.cannot_hold(f"crowds, so they are labelled {self.ignored_label}", image)
                label = self.ignored_label
            if "segmentation" not in annotation:
                message = "Boxes are written as rectangles, which are read back as masks"
                self.report(message, image.name)
            if any(annotation.get("keypoints", ())[2::3]):
                self.report(f"Keypoints are not written as {self.title}", image.name)
            self._absent.pop(label, None)
            yield label, annotation
        for region in record.get("ignored", ()):
            yield self.ignored_label, region

    def save(self, path: Path, content: dict[str, Any]) -> None:
        content |= {"description": self.description} if self.description else {}
        path.write_text(json.dumps(content), "ascii")

    def finish(self) -> None:
        for name in self._absent:
            self.report(f"{self.title} cannot hold classes without objects", name)


def plain_numbers(values: Any) -> Any:
    """As nested lists, without the last digits that arithmetic leaves."""
    return np.round(np.asarray(values, float), 10).tolist()
