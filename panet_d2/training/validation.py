"""A run's validation scores, and its best step."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from ..data.dataset import Dataset
from ..evaluation.evaluate import by_set
from ..evaluation.loop import as_seen_by, detect_all, score_detections, validation_losses
from ..evaluation.scoring import headline
from ..evaluation.thresholds import choose_thresholds
from ..weights.checkpoint import ModelCard

__all__ = ["Validation", "as_floats", "loss_figures", "score_sets"]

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
        name, score = headline(results)
        if not name:
            return False
        logger.info("Step %d: %s %.1f", step, name, score)
        self.stale += candidate
        score = 0.0 if math.isnan(score) else score
        # While the score is still 0, the newest weights are the better bet.
        if candidate and (score > self.best or self.best <= 0):
            self.best, self.best_step, self.stale = score, step, 0
        return self.best_step == step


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
    sets = {name: as_seen_by(card.cfg, dataset) for name, dataset in datasets.items()}
    found = {name: detect_all(model, card, dataset, cancelled) for name, dataset in sets.items()}
    results = {name: score_detections(card, sets[name], found[name]) for name in sets}
    return by_set(results), choose_thresholds(card, zip(sets.values(), found.values(), strict=True))


def loss_figures(
    model: nn.Module, card: ModelCard, dataset: Dataset, cancelled: Callable[[], bool]
) -> dict[str, float]:
    losses = validation_losses(model, card, dataset, cancelled)
    figures = {f"validation/{name}": loss for name, loss in losses.items()}
    return figures | ({"validation_loss": sum(losses.values())} if losses else {})
