"""Choosing, from validation images, the score from which each class's detections count."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from ..data.dataset import Dataset
from ..data.splits import match_classes
from ..inference.detections import Detection
from ..modeling.families import family_of
from ..weights.checkpoint import ModelCard
from .errors import match_images

__all__ = ["choose_thresholds"]

_FEWEST_OBJECTS = 10  # With fewer, a class's own threshold would be mostly chance.
_LEAST_SHARE_OF_F1 = 0.8


def choose_thresholds(
    card: ModelCard, validated: Iterable[tuple[Dataset, Sequence[Sequence[Detection]]]]
) -> list[float]:
    """For ``ModelCard.thresholds``. It is empty for a semantic model, or one that found nothing.

    At its threshold a class has as many detections as objects, so that its false detections and
    its misses cancel in a count. A rare class takes the threshold of all classes together.

    Args:
        validated: each validation set, with what ``detect_all`` gave for it.
    """
    family = family_of(card.cfg)
    if family.semantic:
        return []
    objects, rows = np.zeros(len(card.classes), int), []
    for dataset, detections in validated:
        in_data = match_classes(card.classes, dataset)
        model_class = {theirs: index for index, theirs in enumerate(in_data)}
        for annotation in dataset.objects():
            if annotation["category_id"] in model_class:
                objects[model_class[annotation["category_id"]]] += 1
        for outcome in itertools.chain.from_iterable(match_images(dataset, detections)):
            found = outcome.detection
            rows.append((model_class[found["class_index"]], found["score"], outcome.correct))
    table = np.reshape(rows, (-1, 3))
    classes, scores, correct = table[np.argsort(-table[:, 1], kind="stable")].T
    if not correct.any():
        return []
    thresholds = [_break_even(scores, correct, objects.sum(), family.confident)] * len(objects)
    for index in np.flatnonzero(objects >= _FEWEST_OBJECTS):
        if correct[mine := classes == index].any():
            thresholds[index] = _break_even(
                scores[mine], correct[mine], objects[index], family.confident
            )
    return thresholds


def _break_even(scores: np.ndarray, correct: np.ndarray, objects: int, usual: float) -> float:
    """From detections by falling score: halfway between the last that counts and the next."""
    counts = np.arange(1, len(scores) + 1)
    f1 = 2 * correct.cumsum() / (counts + objects)
    # A model that misses most objects must not make up the number with noise.
    sound = counts[f1 >= _LEAST_SHARE_OF_F1 * f1.max()]
    count = sound[np.abs(sound - objects).argmin()]
    if count == len(scores):
        return float(min(scores[-1], usual))
    return float((scores[count - 1] + scores[count]) / 2)
