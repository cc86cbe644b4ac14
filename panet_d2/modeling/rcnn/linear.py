"""Fitting the linear models on fixed features: SVMs, box regressors and region regressors."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...compat import optional_import

__all__ = ["MinedSVM", "feature_scale", "fit_ridge", "fit_svm", "fit_svr", "thinned"]

Linear = tuple[np.ndarray, Any]  # weights and bias

_HARD, _EASY, _REFIT_AFTER = -1.0001, -1.2, 2000
# The most feature values in one fit, so that memory does not grow with the dataset.
_MOST_VALUES = 1 << 26


def feature_scale(samples: Iterable[np.ndarray]) -> float:
    """The one factor that brings the mean norm of these (R, D) features to 20."""
    norms = np.concatenate([np.linalg.norm(rows.astype(np.float32), axis=1) for rows in samples])
    return 20 / float(norms.mean() or 1)


def thinned(count: int, width: int, share: int = 1) -> np.ndarray:
    """Which of ``count`` examples to fit on: all, or as many as fit in memory, evenly spread."""
    return np.linspace(0, count - 1, min(count, share * _MOST_VALUES // width)).round().astype(int)


def _liblinear(kind: str, features: np.ndarray, targets: np.ndarray, **options: Any) -> Linear:
    solver = getattr(optional_import("sklearn.svm", "rcnn"), kind)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it stops at its limit of passes.
        fitted = solver(dual=True, intercept_scaling=10, random_state=0, **options)
        fitted.fit(features, targets)
    return fitted.coef_.ravel().astype(np.float32), np.float32(fitted.intercept_[0])


def fit_svm(positives: np.ndarray, negatives: np.ndarray, cost: float, **options: Any) -> Linear:
    labels = np.repeat([1, -1], [len(positives), len(negatives)])
    features = np.concatenate([positives, negatives])
    return _liblinear(
        "LinearSVC", features, labels, C=cost, loss="hinge", class_weight={1: 2}, **options
    )


def fit_svr(features: np.ndarray, targets: np.ndarray, cost: float, epsilon: float) -> Linear:
    return _liblinear("LinearSVR", features, targets, C=cost, epsilon=epsilon)


def fit_ridge(features: np.ndarray, targets: np.ndarray, penalty: float) -> Linear:
    """(4, D) weights and (4,) biases. As in the original, a constant feature is penalised too."""
    ridge = optional_import("sklearn.linear_model", "rcnn").Ridge(penalty, fit_intercept=False)
    mean = targets.mean(0)
    padded = np.pad(features, ((0, 0), (0, 1)), constant_values=1)
    weights = ridge.fit(padded, targets - mean).coef_.reshape(len(mean), -1)
    return weights[:, :-1], weights[:, -1] + mean


class MinedSVM:
    """One class's SVM, trained in one pass over the images with hard negative mining.

    Args:
        positives: (P, 2) places, each an image's number and a row of its features.
        fetch: the (R, D) features at such places. Between fits only places are held.
    """

    def __init__(
        self, positives: np.ndarray, fetch: Callable[[np.ndarray], np.ndarray], cost: float
    ) -> None:
        self.positives, self.fetch, self.cost = positives, fetch, cost
        self.negatives = np.zeros((0, 2), int)
        self.model: Linear | None = None
        self._added = 0

    def mine(self, image: int, features: np.ndarray, negative: np.ndarray) -> None:
        """Take the hard ones among an image's rows that ``negative`` marks."""
        if self.model:
            negative = negative & (features @ self.model[0] + self.model[1] > _HARD)
        rows = np.flatnonzero(negative)
        self.negatives = np.vstack([self.negatives, np.stack([rows * 0 + image, rows], 1)])
        self._added += len(rows)
        if self._added > _REFIT_AFTER or not self.model:
            self.refit()

    def refit(self) -> None:
        if not (self._added and len(self.positives)):
            return
        negatives = self.fetch(self.negatives)
        width = negatives.shape[1]
        positives = self.fetch(self.positives[thinned(len(self.positives), width)])
        self.model, self._added = fit_svm(positives, negatives, self.cost), 0
        scores = negatives @ self.model[0] + self.model[1]
        hardest = np.argsort(-scores, kind="stable")[: _MOST_VALUES // width]
        self.negatives = self.negatives[np.sort(hardest[scores[hardest] >= _EASY])]
