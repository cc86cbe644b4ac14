"""What every reader feeds: it checks and normalises images and objects as they arrive."""

import math
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode

from ..layers.rle import damaged_rles
from .dataset import Annotation, Dataset, Finding, Record, Severity
from .images import image_header
from .shapes import clip_box, normal_polygons, normal_rle, rle_box, whole_number

__all__ = ["MALFORMED", "DatasetBuilder"]

# What Python raises on reaching into a parsed file that does not have the expected shape.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_EXAMPLES = 5
_RLES_AT_ONCE = 256


class DatasetBuilder:
    """Problems become findings instead of errors, so that one pass reports them all.

    Every ``where`` names a place in the user's files, for those findings.
    """

    def __init__(self, source: str | Path) -> None:
        self.source = str(source)
        self.records: list[Record] = []
        self.metadata: dict[str, Any] = {}
        self.benchmark = ""
        self._classes: dict[str, int] = {}
        self._category_ids: dict[Any, int] = {}
        self._findings: dict[str, Finding] = {}
        self._unchecked: list[tuple[dict, str]] = []
        self._normalised: list[str] = []
        self._files: set[str] = set()

    def report(self, severity: Severity, message: str, where: str | Path) -> None:
        finding = self._findings.setdefault(message, Finding(severity, message))
        finding.count += 1
        if len(finding.examples) < _EXAMPLES:
            finding.examples.append(str(where))

    def malformed(self, where: str | Path, error: Exception) -> None:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        self.report("fault", "Malformed entries", f"{where} ({cause})")

    @contextmanager
    def reading(self, where: str | Path) -> Iterator[None]:
        """Whatever is malformed in this block becomes a fault at ``where``."""
        try:
            yield
        except MALFORMED as error:
            self.malformed(where, error)

    def add_class(self, name: Any, own_id: Any = None) -> int:
        """The index of the class of this name, which is added if it is new."""
        name = unicodedata.normalize("NFC", "" if name is None else str(name)).strip()
        if not name:
            raise ValueError("the class name is empty")
        index = self._classes.setdefault(name, len(self._classes))
        if own_id is not None and self._category_ids.setdefault(own_id, index) != index:
            raise ValueError(f"id {own_id} stands for {name!r} and for another class")
        return index

    def add_image(
        self,
        path: Path | str,
        *,
        size: tuple[Any, Any] = (None, None),
        image_id: int | str | None = None,
        split: str | None = None,
    ) -> Record:
        """``size`` is the height and width that the labels were drawn on, where the format says."""
        record: Record = {
            "file_name": str(path),
            "image_id": len(self.records) + 1 if image_id is None else image_id,
            "height": whole_number(size[0] or 0),
            "width": whole_number(size[1] or 0),
            "annotations": [],
        }
        if split:
            record["split"] = split
        if record["file_name"] in self._files:
            self.report("note", "Images that are listed more than once", path)
        self._files.add(record["file_name"])
        try:
            self._settle_frame(record)
        except ValueError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                self.report("fault", "Image files are missing", path)
            else:
                self.report("fault", "Image files are unreadable", f"{path} ({error.__cause__})")
        self.records.append(record)
        return record

    def _settle_frame(self, record: Record) -> None:
        """Find out whether the labels belong to the stored pixels or to the EXIF-turned ones."""
        path, labelled = record["file_name"], (record["height"], record["width"])
        height, width, orientation = image_header(path)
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
            record["ignore_exif"] = True
            self.report("repair", "EXIF rotation was ignored, as the labels' size requires", path)
        else:
            sizes = f"{upright[1]}×{upright[0]}, labelled as {labelled[1]}×{labelled[0]}"
            self.report("fault", "Images differ in size from their labels", f"{path} ({sizes})")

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
            box: x1, y1, x2, y2. Only used where there is no mask.
        """
        height, width = record["height"], record["width"]
        if not (height and width):  # The image has been reported already.
            return None
        if isinstance(mask, dict):
            mask = normal_rle(mask, height, width)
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
            self.report("repair", "Objects with no area inside the image were left out", where)
            return None
        if box[2] <= 1 and box[3] <= 1 and not isinstance(mask, dict):
            self._normalised.append(where)
        annotation: Annotation = {
            "category_id": class_index or 0,
            "bbox": box,
            "bbox_mode": BoxMode.XYXY_ABS,
            "iscrowd": int(crowd),
        }
        if mask:
            annotation["segmentation"] = mask
        if keypoints:
            annotation["keypoints"] = [float(value) for value in keypoints]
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
        if not self.records:
            self.report("fault", "No images were found", self.source)
        if len(self._normalised) > len(annotations) / 2:
            for where in self._normalised:
                self.report(
                    "fault", "Coordinates lie between 0 and 1, but must be in pixels", where
                )
        classes = sorted(self._classes) if sort_classes else list(self._classes)
        if sort_classes:
            moved = [classes.index(name) for name in self._classes]
            for annotation in annotations:
                annotation["category_id"] = moved[annotation["category_id"]]
        ids = self._category_ids or {index + 1: index for index in range(len(classes))}
        findings = list(self._findings.values())
        facts = self.metadata, named, semantic, self.benchmark
        return Dataset(self.source, self.records, classes, ids, findings, *facts)
