"""The one form that every dataset takes once it is read."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import pycocotools.mask as mask_util

__all__ = [
    "LVIS_LISTS",
    "MODEL_LABELLED",
    "Annotation",
    "Dataset",
    "Finding",
    "Record",
    "Severity",
    "annotation_area",
    "evenly_spaced",
    "objects_in",
]

MODEL_LABELLED = "A model made these labels"
LVIS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")  # of classes, on records

Severity = Literal["fault", "repair", "note"]


class Annotation(TypedDict):
    """One object, in detectron2's standard form."""

    category_id: int  # an index into Dataset.classes
    bbox: list[float]  # x1, y1, x2, y2; derived from the mask where there is one
    bbox_mode: int
    iscrowd: int
    segmentation: NotRequired[Any]  # a list of polygons, or compressed RLE
    keypoints: NotRequired[list[float]]
    difficult: NotRequired[bool]  # VOC's flag, which only VOC's mAP heeds
    stated_bbox: NotRequired[list[float]]  # the file's own x1, y1, x2, y2, which scoring uses
    area: NotRequired[float]  # the file's own, which scoring uses
    score: NotRequired[float]  # of a label that a model has just made


class Record(TypedDict):
    """One image, in detectron2's standard form."""

    file_name: str
    image_id: int | str
    height: int
    width: int
    annotations: list[Annotation]
    split: NotRequired[str]  # "train" or "val", where the data says
    ignore_exif: NotRequired[bool]  # the labels were drawn on the pixels as stored
    ignored: NotRequired[list[Annotation]]  # regions where no detection counts against a model
    void: NotRequired[Any]  # RLE of the pixels that a semantic model neither learns nor scores
    bad: NotRequired[bool]  # its file is missing or unusable, and a fault says so
    neg_category_ids: NotRequired[list[int]]  # LVIS: the classes known to be absent
    not_exhaustive_category_ids: NotRequired[list[int]]  # LVIS: the classes labelled in part
    instance_ids_file: NotRequired[str]  # Cityscapes: the map that its own scorer reads


@dataclass
class Finding:
    """One kind of thing that reading came upon. Only a fault makes the data unusable."""

    severity: Severity
    message: str
    count: int = 0
    examples: list[str] = field(default_factory=list)
    files_left_out: int = 0
    objects_left_out: int = 0
    skippable: bool = False  # It is about bad images, which the user may choose to go on without.

    def __str__(self) -> str:
        more = (
            f"; and {self.count - len(self.examples)} more"
            if self.count > len(self.examples)
            else ""
        )
        counts = {"file": self.files_left_out, "object": self.objects_left_out}
        lost = " and ".join(f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n)
        text = f"{self.message}: {'; '.join(self.examples)}{more}"
        text += f" [{lost} left out]" if lost else ""
        if self.skippable and self.severity == "fault":
            text += ". To go on without them, add --skip-bad-images (DATASETS.SKIP_BAD_IMAGES)"
        return text


@dataclass
class Dataset:
    source: str
    records: list[Record]
    classes: list[str]
    category_ids: dict[Any, int]  # from the data's own ids to classes, which may have several
    findings: list[Finding] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)  # for detectron2's MetadataCatalog
    named: bool = True  # False where the format has no class names
    semantic: bool = False  # Its masks are classes' areas; pixels in none of them are void.
    # Whose rules score it: "cityscapes", "lvis" (with metadata["class_frequency"], of "r", "c" and
    # "f") or "panoptic" (with metadata["is_thing"]). COCO's, if it is empty.
    benchmark: str = ""
    # Where each split has a file of its own, the category_ids of that file.
    split_ids: dict[str, dict[Any, int]] = field(default_factory=dict)

    @property
    def class_ids(self) -> list[Any]:
        """The data's own id for each class."""
        first = {index: data_id for data_id, index in reversed(self.category_ids.items())}
        return [first[index] for index in range(len(self.classes))]

    @property
    def model_labelled(self) -> str:
        """What the files say of the model that made their labels; empty if they name none."""
        return next((f.examples[0] for f in self.findings if f.message == MODEL_LABELLED), "")

    def objects(self) -> list[Annotation]:
        return [annotation for record in self.records for annotation in objects_in(record)]

    def most_objects(self) -> int:
        return max((len(objects_in(record)) for record in self.records), default=0)

    def image_sides(self) -> np.ndarray:
        """(N, 2): each image's short side, then its long one."""
        return np.sort([(record["height"], record["width"]) for record in self.records], axis=1)

    def detection_cap(self) -> int:
        """COCO's 100 detections an image, or more where the fullest image needs them."""
        most = self.most_objects()
        return 100 if most <= 100 else math.ceil(most * 1.25 / 50) * 50

    def with_records(self, records: list[Record]) -> "Dataset":
        return dataclasses.replace(self, records=records)

    @property
    def is_split(self) -> bool:
        return len({record.get("split", "train") for record in self.records}) > 1

    def part(self, split: str) -> "Dataset":
        """The images that the data marks for ``split``; all of them if it is not split."""
        if not self.is_split:
            return self
        records = [r for r in self.records if r.get("split", "train") == split]
        ids = self.split_ids.get(split, self.category_ids)
        return dataclasses.replace(self, records=records, category_ids=ids, split_ids={})

    def require_usable(self) -> "Dataset":
        faults = [f"\n  {finding}" for finding in self.findings if finding.severity == "fault"]
        if faults:
            raise ValueError(f"{self.source} cannot be used:{''.join(faults)}")
        return self


def objects_in(record: Record) -> list[Annotation]:
    """Every annotation but the crowd regions."""
    return [annotation for annotation in record["annotations"] if not annotation["iscrowd"]]


def evenly_spaced(records: Sequence[Record], most: int) -> Sequence[Record]:
    return records[:: math.ceil(len(records) / most) or 1]


def annotation_area(annotation: Annotation) -> float:
    """In pixels, as COCO defines it: that of the polygons or the mask, or else of the box."""
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, dict):
        return float(mask_util.area(segmentation))  # type: ignore[call-overload]
    if segmentation is None:
        x0, y0, x1, y1 = annotation["bbox"]
        return (x1 - x0) * (y1 - y0)
    area = 0.0
    for polygon in segmentation:
        x, y = np.reshape([*polygon, *polygon[:2]], (-1, 2)).T
        area += abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2
    return area
