"""Which detections count as objects."""

from collections.abc import Sequence

from ..modeling.families import family_of
from ..weights.checkpoint import ModelCard
from .detections import Detection

__all__ = ["reaching", "thresholds_of"]


def thresholds_of(card: ModelCard, threshold: float | None = None) -> list[float]:
    """For each class: the user's threshold, else validation's, else the family's usual one."""
    if threshold is not None or not card.thresholds:
        usual = family_of(card.cfg).confident
        return [usual if threshold is None else threshold] * len(card.classes)
    if len(card.thresholds) != len(card.classes):
        raise ValueError(
            f"The model has {len(card.classes)} classes, but {len(card.thresholds)} thresholds"
        )
    return list(card.thresholds)


def reaching(detections: Sequence[Detection], thresholds: Sequence[float]) -> list[int]:
    """The places of the detections that reach their class's threshold."""
    return [i for i, d in enumerate(detections) if d["score"] >= thresholds[d["class_index"]]]
