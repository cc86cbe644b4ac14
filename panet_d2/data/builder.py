"""What every reader feeds: it checks and normalises images and objects as they arrive."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode

from ..masks.rle import damaged_rles
from .dataset import MODEL_LABELLED, Annotation, Dataset, Finding, Record
from .images import MAX_PIXELS, image_header
from .inventory import TEST_IMAGES, Inventory
from .names import plain_text
from .shapes import clip_box, normal_polygons, normal_rle, rle_box, whole_number

__all__ = ["MALFORMED", "DatasetBuilder", "cause_of", "class_name"]

# What Python raises on reaching into a parsed file that does not have the expected shape.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_RLES_AT_ONCE = 256
_XYXY = BoxMode.XYXY_ABS


def cause_of(error: Exception) -> str:
    """One of ``MALFORMED``, in words for the user."""
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def class_name(name: Any) -> str:
    """A name as it is compared: without outer spaces, and with its accents composed."""
    if not isinstance(name, str | int | float | None):
        raise ValueError("the class name is not text")
    text = plain_text("" if name is None else str(name)).strip()
    if not text:
        raise ValueError("the class name is empty")
    return text.encode(errors="backslashreplace").decode()  # JSON can hold half a character.


class DatasetBuilder:
    """Problems become findings instead of errors, so that one pass reports them all.

    Every image and object that it is given ends up in the dataset or is counted in a finding.
    Every ``where`` names a place in the user's files, for those findings.
    """

    def __init__(self, source: str | Path, inventory: Inventory) -> None:
        self.source, self.inventory, self.report = str(source), inventory, inventory.report
        self.records: list[Record] = []
        self.metadata: dict[str, Any] = {}
        self.benchmark = ""
        self._classes: dict[str, int] = {}
        self._category_ids: dict[Any, int] = {}
        self._unchecked: list[tuple[dict, str]] = []
        self._normalised: list[str] = []
        self._files: set[str] = set()
        self._left_out: dict[str, Finding] = {}
        self._descriptions: set[str] = set()

    def described_as(self, text: Any) -> None:
        """Take a file's description of itself, in which our writers mark a model's labels."""
        if isinstance(text, str) and "model-labelled" in text.lower():
            if text not in self._descriptions:
                self.report("note", MODEL_LABELLED, text)
            self._descriptions.add(text)

    def malformed(self, where: str | Path, error: Exception, **left_out: Any) -> None:
        self.report("fault", "Malformed entries", f"{where} ({cause_of(error)})", **left_out)

    @contextmanager
    def reading(self, where: str | Path, *, objects: int = 0) -> Iterator[None]:
        """Whatever is malformed in this block becomes a fault at ``where``, which may be a file."""
        try:
            yield
        except (*MALFORMED, OSError) as error:
            self.malformed(where, error, files=[where], objects=objects)

    def add_class(self, name: Any, own_id: Any = None) -> int:
        """The index of the class of this name, which is added if it is new."""
        name = class_name(name)
        if own_id is not None and own_id not in self._category_ids and name in self._classes:
            self.report("repair", "Categories of the same name were merged", f"{own_id} ({name})")
        index = self._classes.setdefault(name, len(self._classes))
        if own_id is not None and self._category_ids.setdefault(own_id, index) != index:
            raise ValueError(f"id {own_id} stands for {name!r} and for another class")
        return index

    def sets_aside(self, image: Path | str, *labels: Path | str, split: str | None = None) -> bool:
        """Whether this is a test image. If so, it is left out, and its labels need not be read."""
        if split is None:
            split = self.inventory.partition.split_of(image, *labels)
        if split == "test":
            finding = self.report("note", TEST_IMAGES, image, files=[image, *labels])
            self._left_out[str(image)] = finding
        return split == "test"

    def bad_image(
        self, message: str, image: Path | str, *labels: Path | str, cause: Any = ""
    ) -> None:
        """The one rule for an image that cannot be used: a fault, unless the user says to go on."""
        where, skip = f"{image} ({cause})" if cause else image, self.inventory.skip_bad_images
        finding = self.report("repair" if skip else "fault", message, where, files=[image, *labels])
        finding.skippable = True
        self._left_out[str(image)] = finding

    def add_image(
        self,
        path: Path | str,
        *labels: Path | str,
        size: Sequence[Any] = (None, None),
        image_id: int | str | None = None,
        split: str | None = None,
    ) -> Record:
        """An image that is left out gets a record of size 0, whose objects are only counted.

        Args:
            labels: the label files that belong to this image alone.
            size: the height and width that the labels were drawn on, where the format says.
            split: what the labels say, or "" for none. By default the folders' names say.
        """
        file = str(path)
        height, width = whole_number(size[0] or 0), whole_number(size[1] or 0)
        record: Record = {
            "file_name": file,
            "image_id": len(self.records) + 1 if image_id is None else image_id,
            "height": 0,
            "width": 0,
            "annotations": [],
        }
        if split is None:
            split = self.inventory.partition.split_of(file, *labels) or ""
        if split == "test":
            self.sets_aside(file, *labels, split=split)
            return record
        if split:
            record["split"] = split
        if problem := self._fit_orientation(record, (height, width)):
            cause = problem[1] or (labels and f"for {Path(labels[0]).name}")
            self.bad_image(problem[0], file, *labels, cause=cause)
            possible = height > 0 and width > 0 and height * width <= MAX_PIXELS
            if self.inventory.skip_bad_images or not possible:
                return record
            # The data is unusable, but this image's labels can still be checked and counted.
            record.update({"height": height, "width": width, "bad": True})
        if file in self._files:
            self.report("note", "Images that are listed more than once", file)
        self._files.add(file)
        self.inventory.use(file, *labels)
        self.records.append(record)
        return record

    def _fit_orientation(self, record: Record, labelled: tuple[int, int]) -> tuple[str, Any] | None:
        """Find out whether the labels belong to the stored pixels or to the EXIF-turned ones.

        Returns what is wrong with the image, if anything, and the cause.
        """
        path = record["file_name"]
        try:
            height, width, orientation = image_header(path)
        except ValueError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return "Image files are missing", ""
            return "Image files are unreadable", error.__cause__ or error
        stored = (height, width)
        upright = (width, height) if orientation > 4 else stored
        if not all(labelled) or labelled == upright:
            record["height"], record["width"] = upright
            if orientation > 1 and (upright == stored or not all(labelled)):
                message = (
                    "EXIF rotation was applied, but the size cannot tell if the labels expect it"
                )
                self.report("note", message, path)
        elif labelled == stored:
            record.update({"height": height, "width": width, "ignore_exif": True})
            self.report("repair", "EXIF rotation was ignored, as the labels' size requires", path)
        else:
            sizes = f"{upright[1]}×{upright[0]}, labelled as {labelled[1]}×{labelled[0]}"
            return "Images differ in size from their labels", sizes
        return None

    def add_object(
        self,
        record: Record,
        class_index: int | None,
        where: str,
        *,
        mask: Any = None,
        box: Any = None,
        crowd: bool = False,
        keypoints: Any = None,
    ) -> Annotation | None:
        """Add an object; with no class, a region to ignore. Returns it, unless it is left out.

        Args:
            mask: polygons or RLE, in any of their forms.
            box: x1, y1, x2, y2. Where there is a mask, the mask's own box takes its place.
        """
        height, width = record["height"], record["width"]
        if not height:
            self._left_out[record["file_name"]].objects_left_out += 1
            return None
        if isinstance(mask, dict):
            mask = normal_rle(mask, height, width, box)
            box = rle_box(mask)
            self._check_rle(mask, where)
        elif mask:
            mask, box = normal_polygons(
                mask, height, width, lambda m: self.report("repair", m, where)
            )
        else:
            box = self._lone_box(box, height, width, where)
        box = box and clip_box(box, height, width)
        if not box:
            message = "Objects with no area inside the image were left out"
            self.report("repair", message, where, objects=1)
            return None
        if box[2] <= 1 and box[3] <= 1 and not isinstance(mask, dict):
            self._normalised.append(where)
        annotation: Annotation = {
            "category_id": class_index or 0,
            "bbox": box,
            "bbox_mode": _XYXY,
            "iscrowd": 1 if crowd else 0,
        }
        if mask:
            annotation["segmentation"] = mask
        if keypoints:
            annotation["keypoints"] = [float(value) for value in keypoints]
            if not math.isfinite(sum(annotation["keypoints"])):
                raise ValueError("its keypoints are not all finite")
        if class_index is None:
            record.setdefault("ignored", []).append(annotation)
        else:
            record["annotations"].append(annotation)
        return annotation

    def _lone_box(self, box: Any, height: int, width: int, where: str) -> list[float]:
        if box is None:
            raise ValueError("it has neither a mask nor a box")
        x0, y0, x1, y1 = box = [float(value) for value in box]
        if not math.isfinite(sum(box)) or x1 < x0 or y1 < y0:
            raise ValueError("its box has a negative or undefined size")
        if x0 < -2 or y0 < -2 or x1 > width + 2 or y1 > height + 2:
            self.report("repair", "Boxes that reach outside the image were clipped", where)
        return box

    def _check_rle(self, rle: dict | None, where: str = "") -> None:
        """In batches, which is far cheaper. Call it with no mask to flush."""
        if rle:
            self._unchecked.append((rle, where))
        if self._unchecked and (not rle or len(self._unchecked) == _RLES_AT_ONCE):
            for index in damaged_rles([mask for mask, _ in self._unchecked]):
                self.report("fault", "Damaged RLE masks", self._unchecked[index][1])
            self._unchecked.clear()

    def finish(
        self, *, sort_classes: bool = False, named: bool = True, semantic: bool = False
    ) -> Dataset:
        """``sort_classes`` is for formats that have no list of classes."""
        self._check_rle(None)
        annotations = [a for record in self.records for a in record["annotations"]]
        if len(self._normalised) > len(annotations) / 2:
            for where in self._normalised:
                self.report(
                    "fault", "Coordinates lie between 0 and 1, but must be in pixels", where
                )
        spellings = defaultdict(list)
        for name in self._classes:
            spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
        for names in (names for names in spellings.values() if names[1:]):
            self.report("note", "Class names that differ only in case or form", " and ".join(names))
        classes = sorted(self._classes) if sort_classes else list(self._classes)
        if sort_classes:
            place = {name: index for index, name in enumerate(classes)}
            moved = [place[name] for name in self._classes]
            for annotation in annotations:
                annotation["category_id"] = moved[annotation["category_id"]]
        ids = self._category_ids or {index + 1: index for index in range(len(classes))}
        facts = self.metadata, named, semantic, self.benchmark
        return Dataset(self.source, self.records, classes, ids, [], *facts)
