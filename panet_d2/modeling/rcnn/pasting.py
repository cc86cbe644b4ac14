"""Which scored regions make up a semantic segmentation, by O2P's rule."""

import numpy as np

__all__ = ["best_regions", "chosen_count", "tune_threshold"]

_MOST, _MEAN = 3, 2.2
_START, _RISE, _TUNING_STEP = 0.28, 0.02, 0.01


def best_regions(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From (R, K): the three best regions, their classes and their scores, best first."""
    regions = np.argsort(-scores.max(1), kind="stable")[:_MOST]
    return regions, scores[regions].argmax(1), scores[regions].max(1)


def chosen_count(best_scores: np.ndarray, threshold: float) -> int:
    return int((best_scores > threshold + _RISE * np.arange(len(best_scores))).sum())


def tune_threshold(best_scores: list[np.ndarray]) -> float:
    """Raised until the images average at most 2.2 regions."""
    threshold = _START
    while np.mean([chosen_count(scores, threshold) for scores in best_scores]) > _MEAN:
        threshold += _TUNING_STEP
    return threshold
