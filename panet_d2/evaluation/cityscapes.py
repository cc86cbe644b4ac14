"""Cityscapes' metrics, which ``cityscapesscripts`` computes from the overlaps that we count.

Its own counting, which detectron2's evaluators call, needs a PNG file for every detection, writes
into the working folder and its own package, and fails on numpy 2.4 and later.
"""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..data.label_files import read_label_map
from ..data.semantic import BACKGROUND, predicted_map
from ..inference.detections import Detection
from ..masks.rle import crop
from ..progress import progress_bar

__all__ = ["cityscapes_mask_scores", "cityscapes_pixel_scores", "follows_cityscapes"]

_PER_LABEL = 1000  # An object's id is this many times its label, plus its number.


def follows_cityscapes(dataset: Dataset) -> bool:
    """Its objects as areas on one background are a task of ours, which it has no rules for."""
    return dataset.benchmark == "cityscapes" and BACKGROUND not in dataset.metadata


def _frames(
    dataset: Dataset, detections: Sequence[Sequence[Detection]]
) -> Iterator[tuple[np.ndarray, Sequence[Detection]]]:
    """Each image's map of instance ids, and its detections."""
    for record, found in zip(progress_bar(dataset.records, "scoring"), detections, strict=True):
        yield read_label_map(Path(record["instance_ids_file"])).astype(np.int32), found


def cityscapes_mask_scores(
    dataset: Dataset, detections: Sequence[Sequence[Detection]]
) -> dict[str, float]:
    """Objects under 100 pixels, groups and void neither count nor cost."""
    from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling as official

    settings = copy.copy(official.args)
    official.setInstanceLabels(settings)
    labels = {name: official.name2label[name].id for name in settings.instLabels}
    void = [label.id for label in official.labels if label.ignoreInEval and label.id >= 0]
    matches: dict[Any, Any] = {
        image: _overlaps(ids, found, dataset.classes, labels, void)
        for image, (ids, found) in enumerate(_frames(dataset, detections))
    }
    # The library fails on a class whose detections are all ignored. A false one with the lowest
    # score averts that, and adds no area under the curve.
    last = {"matchedGt": [], "voidIntersection": 0, "pixelCount": 1, "confidence": -np.inf}
    matches["last"] = {
        "groundTruth": {name: [] for name in labels},
        "prediction": {name: [last] for name in labels},
    }
    ap = 100 * official.evaluateMatches(matches, settings)[0]  # class, IoU
    present = np.ma.masked_invalid(ap)
    return {
        "AP": float(np.ma.filled(present.mean(), np.nan)),
        "AP50": float(np.ma.filled(present[:, 0].mean(), np.nan)),
        **{f"AP-{name}": float(by_iou.mean()) for name, by_iou in zip(labels, ap, strict=True)},
    }


def _overlaps(
    ids: np.ndarray,
    detections: Sequence[Detection],
    classes: list[str],
    labels: dict[str, int],
    void: list[int],
) -> dict[str, dict[str, list]]:
    """One image, as the library's ``assignGt2Preds`` describes it."""
    areas = np.bincount(ids.ravel(), minlength=_PER_LABEL)
    values = np.flatnonzero(areas).tolist()
    truths: dict[str, list] = {
        name: [
            {"instID": v, "pixelCount": areas[v], "medDist": -1, "distConf": 0, "matchedPred": []}
            for v in values
            if (v // _PER_LABEL or v) == label
        ]
        for name, label in labels.items()
    }
    found: dict[str, list] = {name: [] for name in labels}
    for detection in detections:
        name = classes[detection["class_index"]]
        patch, left, top = crop(detection["segmentation"])
        if name not in labels or not patch.any():
            continue
        covered = ids[top : top + len(patch), left : left + patch.shape[1]][patch]
        shared = np.bincount(covered, minlength=len(areas))
        entry = {
            "pixelCount": len(covered),
            "confidence": detection["score"],
            "voidIntersection": shared[void].sum(),
        }
        touched = [truth for truth in truths[name] if shared[truth["instID"]]]
        for truth in touched:
            truth["matchedPred"].append(entry | {"intersection": shared[truth["instID"]]})
        matched = [truth | {"intersection": shared[truth["instID"]]} for truth in touched]
        found[name].append(entry | {"matchedGt": matched})
    return {"groundTruth": truths, "prediction": found}


def cityscapes_pixel_scores(
    dataset: Dataset, detections: Sequence[Sequence[Detection]]
) -> dict[str, float]:
    """IoU by class and by category (``_sup``), and iIoU, in which every object weighs alike."""
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official

    settings = copy.copy(official.args)
    table, tallies = official.generateMatrix(settings), official.generateInstanceStats(settings)
    known = {n: official.name2label[n].id for n in dataset.classes if n in official.name2label}
    label_of = np.array([known.get(name, 0) for name in (*dataset.classes, "no prediction")])
    for ids, found in _frames(dataset, detections):
        predicted = label_of[predicted_map(found, ids.shape, len(dataset.classes))]
        pairs = np.bincount(
            (ids * len(table) + predicted).ravel(), minlength=(ids.max() + 1) * len(table)
        ).reshape(-1, len(table))
        for value in np.flatnonzero(pairs.any(1)).tolist():
            label, counts = official.id2label[value // _PER_LABEL or value], pairs[value]
            table[label.id] += counts.astype(table.dtype)
            if value < _PER_LABEL or label.ignoreInEval:
                continue
            size, group = settings.avgClassSize[label.name], tallies["categories"][label.category]
            of_class = tallies["classes"][label.name]
            for tally, right in ((of_class, [label.id]), (group, group["labelIds"])):
                share = counts[right].sum() / counts.sum()
                tally["tpWeighted"] += size * share
                tally["fnWeighted"] += size * (1 - share)
    by_class = {i: official.getIouScoreForLabel(i, table, settings) for i in settings.evalLabels}
    parts = {
        "mIoU": by_class,
        "iIoU": {
            i: official.getInstanceIouScoreForLabel(i, table, tallies, settings) for i in by_class
        },
        "IoU_sup": {
            name: official.getIouScoreForCategory(name, table, settings)
            for name in official.category2labels
        },
        "iIoU_sup": {
            name: official.getInstanceIouScoreForCategory(name, table, tallies, settings)
            for name in official.category2labels
        },
    }
    scores = {key: official.getScoreAverage(part, settings) for key, part in parts.items()}
    scores |= {f"IoU-{name}": by_class[label] for name, label in known.items()}
    return {key: 100 * float(value) for key, value in scores.items()}
