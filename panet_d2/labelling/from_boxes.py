"""From a dataset of boxes to a new one with masks."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_util

from ..choices import one_of
from ..data.dataset import Dataset, Finding, Record
from ..data.shapes import is_rectangle, rle_box
from ..data.writers import FORMATS, dataset_folder, usable_dataset, write_into
from ..progress import progress_bar
from ..signals import Interrupted, StopRequests
from .cache import cached_masks
from .sam import DEFAULT_MODEL, BoxSegmenter

__all__ = ["Labelled", "label_dataset"]

logger = logging.getLogger(__name__)

_LEAST_FIT = 0.5  # The share of its box that a mask's own box covers, below which it is doubtful.
_EXAMPLES = 5


@dataclasses.dataclass
class Labelled:
    images: int
    masks: int  # those that the model made
    findings: list[Finding]  # the masks to look over, and what the format could not keep


def label_dataset(
    data: Dataset | str | Path,
    output: str | Path,
    format: str = "coco",
    *,
    model: str | Path = DEFAULT_MODEL,
    device: str | None = None,
    replace: bool = False,
) -> Labelled:
    """Write a copy of a dataset in which SAM 2.1 has made a mask from each box.

    The copy is marked model-labelled. After a stop, the same call goes on where it was.

    Args:
        data, output, format: as for ``write_dataset``.
        model: the Hugging Face name of a SAM 2 or 2.1 model, or a folder that holds one.
        device: by default a GPU, if there is one.
        replace: make new masks for the objects that have one too.

    Example:
        >>> label_dataset("boxes", "masks").masks
    """
    one_of("The format", format, FORMATS)
    dataset = usable_dataset(data)
    replace = _should_replace(dataset, replace)
    with dataset_folder(output, dataset) as draft:
        labelling = _Labelling(BoxSegmenter(model, device), replace)
        records = []
        try:
            with StopRequests() as stop, stop.interrupting():
                for record in progress_bar(dataset.records, "labelling"):
                    records.append(labelling.with_masks(record))
        except Interrupted as stopped:
            done = f"{len(records)} of {len(dataset.records)} images are done"
            message = f"{stopped}. {done}, and the same command goes on from there"
            raise Interrupted(message, stopped.number) from None
        findings = labelling.findings()
        for finding in findings:
            logger.warning("%s", finding)
        name = Path(model).name if Path(model).is_dir() else model
        description = f"Model-labelled: {name} made masks from boxes, in panet label"
        findings += write_into(draft, dataset.with_records(records), format, description)
    return Labelled(len(records), labelling.made, findings)


def _should_replace(dataset: Dataset, asked: bool) -> bool:
    """Whether the masks that the data has are made anew. It refuses data with nothing to label."""
    objects = dataset.objects()
    if dataset.semantic or not objects:
        raise ValueError(f"{dataset.source} has no boxes of objects to make masks from")
    masked = [annotation for annotation in objects if "segmentation" in annotation]
    rectangles = sum(is_rectangle(annotation["segmentation"]) for annotation in masked)
    if asked or not masked:
        return asked
    if rectangles == len(masked):  # LabelMe, QuPath and some COCO files hold their boxes so.
        logger.info("Every mask is an upright rectangle, so they are taken for boxes")
        return True
    if len(masked) == len(objects):
        raise ValueError(
            f"Every object of {dataset.source} has a mask already; --replace makes new ones"
        )
    logger.info("%d objects keep the masks that they have; --replace makes new ones", len(masked))
    return False


class _Labelling:
    """Gives records their masks, and keeps account of those that people should look over."""

    def __init__(self, segmenter: BoxSegmenter, replace: bool) -> None:
        self.segmenter, self.replace, self.made = segmenter, replace, 0
        self._empty: list[str] = []
        self._doubtful: list[str] = []

    def with_masks(self, record: Record) -> Record:
        annotations = list(record["annotations"])
        boxes = {
            index: [float(side) for side in annotation["bbox"]]
            for index, annotation in enumerate(annotations)
            if not annotation["iscrowd"] and (self.replace or "segmentation" not in annotation)
        }
        masks = cached_masks(self.segmenter, record, list(boxes.values())) if boxes else []
        for (index, box), mask in zip(boxes.items(), masks, strict=True):
            where = f"{Path(record['file_name']).name}, object {index + 1}"
            if not mask_util.area(mask):  # type: ignore[call-overload]
                self._empty.append(where)
                continue
            if _area(rle_box(mask)) < _LEAST_FIT * _area(box):
                self._doubtful.append(where)
            annotations[index] = {**annotations[index], "segmentation": mask}
            annotations[index].pop("area", None)  # It was the box's.
            self.made += 1
        for index, annotation in enumerate(annotations):
            # A crowd is no one object. Left as a box, it would keep its image out of training.
            if annotation["iscrowd"] and "segmentation" not in annotation:
                x0, y0, x1, y1 = annotation["bbox"]
                outline = [x0, y0, x1, y0, x1, y1, x0, y1]
                annotations[index] = {**annotation, "segmentation": [outline]}
        return {**record, "annotations": annotations}

    def findings(self) -> list[Finding]:
        places = {
            "The model found nothing in these boxes, so they are left as they were": self._empty,
            "These masks reach across under half of their boxes; look them over": self._doubtful,
        }
        return [Finding("note", text, len(at), at[:_EXAMPLES]) for text, at in places.items() if at]


def _area(box: list[float]) -> float:
    return float(np.prod(np.subtract(box[2:], box[:2])))
