"""A run's validation scores, and its best step."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from ..data.dataset import Dataset
from ..data.semantic import as_task
from ..evaluation.evaluate import by_set
from ..evaluation.loop import detect_all, score_detections, validation_losses
from ..evaluation.scoring import main_metric
from ..evaluation.thresholds import choose_thresholds
from ..modeling.families import family_of
from ..weights.checkpoint import ModelCard

__all__ = ["Validation", "as_floats", "headline_of", "loss_figures", "score_sets"]

logger = logging.getLogger(__name__)


@dataclass
class Validation:
    """What has been scored so far. Checkpoints hold it.

    Attributes:
        step, results: of the latest validation.
        stale: the validations since the best one.
        project_keeps_best: a project's own code writes ``model_best.pth``, by its own measure.
    """

    step: int = 0
    results: dict[str, Any] = field(default_factory=dict)
    best: float = -1.0
    best_step: int = 0
    stale: int = 0
    project_keeps_best: bool = False

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def record(self, step: int, results: dict[str, Any], *, candidate: bool) -> bool:
        """Returns whether these are the best results so far.

        Args:
            candidate: False while the model is neither fit to be the best, nor stalled.
        """
        self.step, self.results = step, results
        if not (headline := headline_of(results)):
            return False
        logger.info("Step %d: %s %.1f", step, *headline)
        self.stale += candidate
        score = 0.0 if math.isnan(headline[1]) else headline[1]
        # While the score is still 0, the newest weights are the better bet.
        if candidate and (score > self.best or self.best <= 0):
            self.best, self.best_step, self.stale = score, step, 0
        return self.best_step == step


def headline_of(results: Mapping[str, Any]) -> tuple[str, float] | None:
    """The figure that ranks checkpoints: the first set's main one, for its most detailed task."""
    nested = {name: value for name, value in results.items() if isinstance(value, Mapping)}
    for task, scores in reversed(nested.items()):
        if (metric := main_metric(task)) in scores:
            return f"{task} {metric}", scores[metric]
    return headline_of(next(iter(nested.values()))) if nested else None


def as_floats(results: Mapping[str, Any]) -> dict[str, Any]:
    """Evaluators give numpy's numbers, which a checkpoint must not hold."""
    return {k: as_floats(v) if isinstance(v, Mapping) else float(v) for k, v in results.items()}


def score_sets(
    model: nn.Module,
    card: ModelCard,
    datasets: dict[str, Dataset],
    cancelled: Callable[[], bool] = bool,
) -> tuple[dict[str, Any], list[float]]:
    """The scores, and for each class the threshold at which the counts come out right."""
    semantic = family_of(card.cfg).semantic
    sets = {name: as_task(dataset, semantic=semantic) for name, dataset in datasets.items()}
    found = {name: detect_all(model, card, dataset, cancelled) for name, dataset in sets.items()}
    results = {name: score_detections(card, sets[name], found[name]) for name in sets}
    return by_set(results), choose_thresholds(card, zip(sets.values(), found.values(), strict=True))


def loss_figures(
    model: nn.Module, card: ModelCard, dataset: Dataset, cancelled: Callable[[], bool]
) -> dict[str, float]:
    losses = validation_losses(model, card, dataset, cancelled)
    figures = {f"validation/{name}": loss for name, loss in losses.items()}
    return figures | ({"validation_loss": sum(losses.values())} if losses else {})
