"""What ``evaluate`` returns for a set, and the files that it writes."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..data.dataset import Dataset
from ..files import write_text
from ..inference.detections import Detection
from ..output_folder import OutputFolder
from ..weights.checkpoint import ModelCard
from .counts import count_scores, thresholds_for
from .data_record import validated_among
from .errors import match_images
from .page import render_page
from .scoring import Scores

__all__ = ["FIGURES", "Evaluation", "Scored", "evaluation_of", "report_folder"]

logger = logging.getLogger(__name__)
FIGURES = "evaluation.json"


class Evaluation(dict[str, Any]):
    """The scores by task, under detectron2's keys.

    Attributes:
        counts: the figures at each class's threshold, as ``counts.count_scores`` gives them. A
            semantic model has None.
    """

    counts: dict[str, Any] | None = None

    def with_counts(self) -> dict[str, Any]:
        return {**self, "counts": self.counts}


class Scored(NamedTuple):
    dataset: Dataset
    detections: list[list[Detection]]
    scores: Scores
    card: ModelCard | None  # A results file has none.
    notes: list[str]  # what the user has been told about these images


def evaluation_of(
    scored: Scored, threshold: float | None, page: Path | None, title: str
) -> Evaluation:
    """Adds the counts to the scores, and writes the ``page``, if there is one."""
    dataset, detections, scores, card, notes = scored
    evaluation, thresholds = Evaluation(scores), thresholds_for(dataset, card)
    if threshold is not None:
        if dataset.semantic:
            raise ValueError("A semantic model labels every pixel, so it takes no threshold")
        thresholds = [threshold] * len(thresholds)
    elif card and card.thresholds and card.data and (seen := validated_among(card.data, dataset)):
        note = f"The thresholds were chosen on {seen} of these images, which flatters the counts."
        logger.info("%s", note)
        notes = [*notes, note]
    if not dataset.semantic:
        evaluation.counts = count_scores(dataset, match_images(dataset, detections), thresholds)
    if page:
        write_text(page, render_page(title, dataset, detections, scores, thresholds, notes))
    return evaluation


@contextmanager
def report_folder(output: str | Path | None, sets: int) -> Iterator[Sequence[Path | None]]:
    """A draft of each set's page. They and :data:`FIGURES` beside them are published together."""
    if output is None:
        yield [None] * sets
        return
    names = [f"evaluation-{n + 1}.html" if sets > 1 else "evaluation.html" for n in range(sets)]
    with OutputFolder(output, "evaluation") as folder:
        folder.require_free([*names, FIGURES, *folder.entries()])
        yield [folder.draft / name for name in names]
        folder.publish()
