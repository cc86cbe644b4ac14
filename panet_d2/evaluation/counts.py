"""How far a model's counts can be trusted: the figures at a threshold, where AP has none."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.dataset import Dataset, Record, objects_in
from ..data.splits import match_classes
from ..inference.counting import thresholds_of
from ..weights.checkpoint import ModelCard
from .errors import Outcome

__all__ = ["count_scores", "counted", "thresholds_for"]


def thresholds_for(dataset: Dataset, card: ModelCard | None) -> list[float]:
    """A model's thresholds, in the order of the dataset's classes. Without a model, 0.5."""
    thresholds = [0.5] * len(dataset.classes)
    if card:
        for index, threshold in zip(
            match_classes(card.classes, dataset), thresholds_of(card), strict=True
        ):
            if index is not None:
                thresholds[index] = threshold
    return thresholds


def counted(outcomes: Sequence[Outcome], thresholds: Sequence[float]) -> list[Outcome]:
    return [o for o in outcomes if o.detection["score"] >= thresholds[o.detection["class_index"]]]


def count_scores(
    dataset: Dataset, outcomes: Sequence[Sequence[Outcome]], thresholds: Sequence[float]
) -> dict[str, Any]:
    """Plain figures, from :func:`errors.match_images`. Rates are percentages, or None of nothing.

    Returns:
        For all classes together: ``objects``, ``counted``, ``count_error``, ``precision``,
        ``recall``, ``F1``, and ``error_an_image``, the mean of each image's miscounts by class.
        ``classes`` has the first six for each class, and ``by_threshold`` for other thresholds.
        ``confusion`` lists ``labelled``, ``found`` and ``count``, with None for nothing.
    """
    kept = [counted(of_image, thresholds) for of_image in outcomes]
    pairs: Counter = Counter()
    miscounts = 0
    for record, in_image in zip(dataset.records, kept, strict=True):
        pairs.update(_pairs(record, in_image))
        excess = Counter(outcome.detection["class_index"] for outcome in in_image)
        excess.subtract(a["category_id"] for a in objects_in(record))
        miscounts += sum(map(abs, excess.values()))
    objects = Counter(annotation["category_id"] for annotation in dataset.objects())
    found = Counter(outcome.detection["class_index"] for of_image in kept for outcome in of_image)
    names = dict(enumerate(dataset.classes))
    correct = sum(pairs[index, index] for index in names)
    return _rates(objects.total(), found.total(), correct) | {
        "error_an_image": miscounts / max(len(kept), 1),
        "classes": {
            name: {"threshold": thresholds[i]} | _rates(objects[i], found[i], pairs[i, i])
            for i, name in names.items()
            if objects[i] or found[i]
        },
        "by_threshold": _by_threshold(outcomes, objects.total()),
        "confusion": [
            {"labelled": names.get(truth), "found": names.get(guess), "count": count}
            for (truth, guess), count in pairs.most_common()
        ],
    }


def _rates(objects: int, found: int, correct: int) -> dict[str, Any]:
    def percent(part: int, whole: int) -> float | None:
        return 100 * part / whole if whole else None

    return {
        "objects": objects,
        "counted": found,
        "count_error": percent(found - objects, objects),
        "precision": percent(correct, found),
        "recall": percent(correct, objects),
        "F1": percent(2 * correct, found + objects),
    }


def _by_threshold(outcomes: Sequence[Sequence[Outcome]], objects: int) -> list[dict[str, Any]]:
    rows = [(o.detection["score"], o.correct) for of_image in outcomes for o in of_image]
    scores, correct = np.reshape(rows, (-1, 2)).T
    # An SVM's margins are no probabilities.
    steps = np.linspace(scores.min(initial=0), scores.max(initial=1), 21)[1:-1].round(2)
    return [
        {"threshold": step}
        | _rates(objects, int((scores >= step).sum()), int(correct[scores >= step].sum()))
        for step in steps.tolist()
    ]


def _pairs(record: Record, outcomes: Sequence[Outcome]) -> list[tuple[int | None, int | None]]:
    """The labelled and the found class. Each object and each detection is in one pair."""
    unpaired = {
        i: a["category_id"] for i, a in enumerate(record["annotations"]) if not a["iscrowd"]
    }
    pairs: list[tuple[int | None, int | None]] = []
    for outcome in sorted(outcomes, key=lambda outcome: not outcome.correct):
        on_object = outcome.kind in ("correct", "class") and outcome.truth in unpaired
        truth = unpaired.pop(outcome.truth) if on_object else None  # type: ignore[arg-type]
        pairs.append((truth, outcome.detection["class_index"]))
    return pairs + [(truth, None) for truth in unpaired.values()]
