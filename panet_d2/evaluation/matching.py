"""COCO's and LVIS's matching of detections to objects, at a cost that follows their number."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
from faster_coco_eval import COCO, COCOeval_faster

from ..data.dataset import Annotation, Dataset, Record, annotation_area
from ..files import paused_gc
from ..inference.detections import Detection
from ..masks.rle import to_rle
from .boundary import boundary_ious

__all__ = ["FIELDS", "Matches", "counted_detections", "match_detections", "scored_box"]

FIELDS = {
    "bbox": "bbox",
    "segm": "segmentation",
    "boundary": "segmentation",
    "keypoints": "keypoints",
}
_LVIS_CAP = 300  # for an image, of all classes together
_KEYPOINT_CAP = 20

# The objects and the detections of one class in one image, as the library takes them.
_Cell = tuple[list[dict], list[dict]]


class Matches(COCOeval_faster):
    """The library's evaluation of some classes, from their cells by record.

    It works through every pair of an image and a class, even the empty ones. So each class numbers
    only the images that it is in, and shares an evaluation with classes that are in about as many.
    """

    def __init__(self, cells: dict[int, dict[int, _Cell]], task: str, **options: Any) -> None:
        self.task = task
        # For each class, the indices of the records that it is in.
        self.images = {index: list(by_record) for index, by_record in cells.items()}
        self._cells = {index: list(by_record.values()) for index, by_record in cells.items()}
        # As "bbox", it leaves masks alone, and ``computeIoU`` compares them.
        kind = "keypoints" if task == "keypoints" else "bbox"
        super().__init__(_index(self._cells, 0), _index(self._cells, 1), kind, **options)

    def cell(self, index: int, image: int) -> _Cell:
        return self._cells[index][image]

    def computeIoU(self, imgId: int, catId: int) -> Any:
        truths, found = self._cells[catId][imgId]
        shapes = [[entry[FIELDS[self.task]] for entry in side] for side in (found, truths)]
        crowd = [truth["iscrowd"] for truth in truths]
        ious = mask_util.iou(shapes[0], shapes[1], crowd)
        if self.task == "boundary":
            return boundary_ious(ious, shapes[0], shapes[1], crowd, self.params.iouThrs)
        return ious


def scored_box(annotation: Annotation) -> list[float]:
    """x, y, width, height: the file's own box, where it has one."""
    x0, y0, x1, y1 = annotation.get("stated_bbox", annotation["bbox"])
    return [x0, y0, x1 - x0, y1 - y0]


def _cap(dataset: Dataset, task: str, cap: int) -> int:
    if task == "keypoints":
        return _KEYPOINT_CAP
    return _LVIS_CAP if dataset.benchmark == "lvis" else max(cap, dataset.detection_cap())


def counted_detections(
    dataset: Dataset, detections: Sequence[Sequence[Detection]], task: str, cap: int = 0
) -> list[list[Detection]]:
    """Those that the metric looks at, by falling score.

    COCO takes the best of each class in an image. LVIS takes the best of the image, and of those,
    the classes that the image was checked for.
    """
    cap, counted = _cap(dataset, task, cap), []
    for record, found in zip(dataset.records, detections, strict=True):
        ranked = sorted(found, key=lambda detection: -detection["score"])
        if dataset.benchmark == "lvis":
            checked = {annotation["category_id"] for annotation in record["annotations"]}
            checked.update(record.get("neg_category_ids", ()))
            ranked = [d for d in ranked[:cap] if d["class_index"] in checked]
        elif len(ranked) > cap:
            ranked = _first_of_each_class(ranked, cap)
        counted.append(ranked)
    return counted


def _first_of_each_class(ranked: list[Detection], count: int) -> list[Detection]:
    seen: Counter = Counter()
    kept = []
    for detection in ranked:
        seen[detection["class_index"]] += 1
        if seen[detection["class_index"]] <= count:
            kept.append(detection)
    return kept


def match_detections(
    dataset: Dataset,
    detections: Sequence[Sequence[Detection]],
    task: str,
    *,
    cap: int = 0,
    sigmas: Sequence[float] = (),
    keep_matches: bool = False,
) -> Iterator[Matches]:
    """For the classes that have objects. ``task`` may be "boundary": masks by their outlines."""
    count = len(dataset.metadata.get("keypoint_names", ()))
    sigmas = list(sigmas) or ([] if count in (0, 17) else [0.05] * count)
    with paused_gc():
        cells = _cells(dataset, counted_detections(dataset, detections, task, cap), task)
    groups: dict[int, list[int]] = defaultdict(list)
    for index in sorted(cells):
        groups[len(cells[index]).bit_length()].append(index)
    for classes in groups.values():
        with paused_gc():
            grouped = {index: cells[index] for index in classes}
            matches = Matches(
                grouped, task, kpt_oks_sigmas=sigmas or None, separate_eval=keep_matches
            )
            matches.params.maxDets = [_cap(dataset, task, cap)]
            matches.evaluate()
        yield matches


def _cells(
    dataset: Dataset, detections: list[list[Detection]], task: str
) -> dict[int, dict[int, _Cell]]:
    """By class, then by record."""
    cells: dict[int, dict[int, _Cell]] = {a["category_id"]: {} for a in dataset.objects()}
    # COCO breaks ties in score by image id, so the images go in the order of their own ids.
    ids = [record["image_id"] for record in dataset.records]
    for image in sorted(range(len(ids)), key=lambda i: (isinstance(ids[i], str), ids[i])):
        record = dataset.records[image]
        by_class: dict[int, _Cell] = defaultdict(lambda: ([], []))
        for annotation in record["annotations"]:
            by_class[annotation["category_id"]][0].append(_truth(annotation, record, task))
        partly_labelled = record.get("not_exhaustive_category_ids", ())
        for detection in detections[image]:
            found = _found(detection, task)
            if detection["class_index"] in partly_labelled:
                found["lvis_mark"] = True  # Unless it matches, it is ignored.
            by_class[detection["class_index"]][1].append(found)
        ignored = [_truth(region, record, task) for region in record.get("ignored", ())]
        for index in by_class.keys() & cells.keys():
            by_class[index][0].extend({**region, "iscrowd": 1} for region in ignored)
            cells[index][image] = by_class[index]
    return cells


def _index(cells: dict[int, list[_Cell]], side: int) -> COCO:
    annotations: list[dict] = []
    for index, of_class in cells.items():
        for image, cell in enumerate(of_class):
            for entry in cell[side]:
                annotations.append(entry)
                # COCO's matching takes id 0 for "unmatched", so ids start at 1.
                entry.update(id=len(annotations), image_id=image, category_id=index)
    images = [{"id": image} for image in range(max(map(len, cells.values())))]
    categories = [{"id": index, "name": str(index)} for index in cells]
    return COCO({"images": images, "annotations": annotations, "categories": categories})


def _truth(annotation: Annotation, record: Record, task: str) -> dict[str, Any]:
    truth = {
        "bbox": scored_box(annotation),
        "area": annotation["area"] if "area" in annotation else annotation_area(annotation),
        "iscrowd": int(annotation["iscrowd"]),
    }
    if FIELDS[task] == "segmentation":
        x0, y0, x1, y1 = annotation["bbox"]
        mask = annotation.get("segmentation", [[x0, y0, x1, y0, x1, y1, x0, y1]])
        truth["segmentation"] = to_rle(mask, record["height"], record["width"])
        truth["iscrowd"] = 1 if "segmentation" not in annotation else truth["iscrowd"]
    if task == "keypoints":
        points = np.reshape(annotation.get("keypoints", ()), (-1, 3)) - [0.5, 0.5, 0]
        truth |= {
            "keypoints": points.ravel().tolist(),
            "num_keypoints": int((points[:, 2] > 0).sum()),
        }
    return truth


def _found(detection: Any, task: str) -> dict[str, Any]:
    area = detection["bbox"][2] * detection["bbox"][3]
    if FIELDS[task] == "segmentation":
        area = annotation_area(detection)
    shape = detection[FIELDS[task]]
    return {"score": detection["score"], FIELDS[task]: shape, "area": area, "iscrowd": 0}
