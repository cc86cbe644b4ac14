"""Pascal VOC's mAP at IoU 0.5, in which "difficult" objects neither count nor cost."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pycocotools.mask as mask_util
from detectron2.evaluation.pascal_voc_evaluation import voc_ap

from ..data.dataset import Dataset
from ..inference.detections import Detection
from .matching import scored_box

__all__ = ["voc_scores"]


def voc_scores(dataset: Dataset, detections: Sequence[Sequence[Detection]]) -> dict[str, float]:
    """``VOC07`` is the 11-point mAP, and ``VOC12`` the area under the curve."""
    outcomes: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    totals: dict[int, int] = defaultdict(int)
    for record, found in zip(dataset.records, detections, strict=True):
        truths = record["annotations"]
        exempt = [bool(a["iscrowd"] or a.get("difficult")) for a in truths]
        for annotation, skipped in zip(truths, exempt, strict=True):
            totals[annotation["category_id"]] += not skipped
        boxes = [scored_box(annotation) for annotation in truths]
        classes, taken = np.array([a["category_id"] for a in truths]), set()
        for detection in sorted(found, key=lambda d: -d["score"]):
            index, best = detection["class_index"], None
            if truths:
                overlaps = mask_util.iou([detection["bbox"]], boxes, [False] * len(boxes))[0]  # type: ignore[call-overload]
                overlaps = overlaps * (classes == index)
                best = int(overlaps.argmax()) if overlaps.max() > 0.5 else None
            if best is None or not exempt[best]:
                outcomes[index].append((detection["score"], best is not None and best not in taken))
                taken.add(best)

    def mean_ap(eleven_points: bool) -> float:
        each = []
        for index in (index for index, total in totals.items() if total):
            hits = np.cumsum([hit for _, hit in sorted(outcomes[index], key=lambda o: -o[0])])
            precision = hits / np.arange(1, len(hits) + 1)
            each.append(voc_ap(hits / totals[index], precision, eleven_points))
        return 100 * float(np.mean(each)) if each else math.nan

    return {"VOC07": mean_ap(True), "VOC12": mean_ap(False)}
