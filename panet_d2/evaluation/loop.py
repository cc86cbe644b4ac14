"""Running a model over a dataset, on one process or several."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import BN_MODULE_TYPES
from torch import nn

from ..data.dataset import Dataset, Record, evenly_spaced
from ..data.images import read_record_image
from ..data.inputs import Frame, Input
from ..data.loader import learnable_records, loss_loader
from ..data.prefetch import map_ahead
from ..data.semantic import as_task
from ..data.splits import match_classes
from ..fast.precision import autocast
from ..inference.detections import Detection
from ..inference.pipeline import Pipeline
from ..modeling.families import family_of
from ..progress import progress_bar
from ..weights.checkpoint import ModelCard
from .scoring import Scores, score, tasks_of

__all__ = [
    "LOSS_IMAGES",
    "Cancelled",
    "as_seen_by",
    "detect_all",
    "evaluate",
    "score_detections",
    "validation_losses",
]

LOSS_IMAGES = 100


class Cancelled(Exception):
    """The caller asked for the work to stop."""


def as_seen_by(cfg: CfgNode, dataset: Dataset) -> Dataset:
    """With objects, or with their classes' areas for a semantic model."""
    return as_task(dataset, semantic=family_of(cfg).semantic)


def _own_share(records: list[Record]) -> list[Record]:
    return records[comm.get_rank() :: comm.get_world_size()]


def _gathered(results: Iterable[Any], cancelled: Callable[[], bool]) -> list:
    """From each process's results for its own share, those for all the images, in order.

    A result that is an error is raised, on every process.
    """
    finished = []
    failure: Exception | None = Cancelled() if cancelled() else None
    for result in () if failure else results:
        failure = result if isinstance(result, Exception) else Cancelled() if cancelled() else None
        if failure:
            break
        finished.append(result)
    shares, failures = zip(*comm.all_gather((finished, failure)), strict=True)
    for failure in filter(None, failures):
        raise failure
    count = len(shares)
    return [shares[index % count][index // count] for index in range(sum(map(len, shares)))]


@contextmanager
def _mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Norm statistics never learn from validation images, in either mode."""
    before = model.training
    model.train(training)
    for module in model.modules():
        if isinstance(module, BN_MODULE_TYPES):
            module.eval()
    try:
        yield
    finally:
        model.train(before)


def _read(record: Record) -> Frame:
    source = Input(Path(record["file_name"]))
    try:
        return Frame(source, read_record_image(record))
    except ValueError as error:
        return Frame(source, error=error)


def detect_all(
    model: nn.Module, card: ModelCard, dataset: Dataset, cancelled: Callable[[], bool] = bool
) -> list[list[Detection]]:
    """A list for each record, with indices into the dataset's classes."""
    dataset = as_seen_by(card.cfg, dataset)
    class_of = match_classes(card.classes, dataset)

    def renumbered(detections: list[Detection]) -> list[Detection]:
        found = [(class_of[d["class_index"]], d) for d in detections]
        return [{**d, "class_index": index} for index, d in found if index is not None]

    pipeline, records = Pipeline(model, card.cfg), _own_share(dataset.records)
    frames = map_ahead(_read, records, pipeline.threads, lambda frame: frame.pixels.nbytes)
    results = (done.frame.error or renumbered(done.detections) for done in pipeline.run(frames))
    with _mode(model, training=False):
        return _gathered(progress_bar(results, "evaluating", total=len(records)), cancelled)


def score_detections(
    card: ModelCard, dataset: Dataset, detections: list[list[Detection]]
) -> Scores:
    """The metrics of :func:`detect_all`'s results under detectron2's keys, on every process."""
    cfg, scores = card.cfg, None
    dataset = as_seen_by(cfg, dataset)
    if comm.is_main_process():
        tasks = tasks_of(dataset, cfg.MODEL.MASK_ON, cfg.MODEL.KEYPOINT_ON)
        cap, sigmas = cfg.TEST.DETECTIONS_PER_IMAGE, cfg.TEST.KEYPOINT_OKS_SIGMAS
        scores = score(dataset, detections, tasks, cap=cap, sigmas=sigmas, voc=cfg.TEST.VOC_MAP)
    return comm.all_gather(scores)[0]


def evaluate(
    model: nn.Module, card: ModelCard, dataset: Dataset, cancelled: Callable[[], bool] = bool
) -> Scores:
    return score_detections(card, dataset, detect_all(model, card, dataset, cancelled))


@torch.no_grad()
def validation_losses(
    model: nn.Module, card: ModelCard, dataset: Dataset, cancelled: Callable[[], bool] = bool
) -> dict[str, float]:
    """The mean training losses on up to 100 evenly spaced images, at the test size."""
    cfg = card.cfg
    own_class = {theirs: index for index, theirs in enumerate(match_classes(card.classes, dataset))}
    records: list[Any] = []
    for record in evenly_spaced(learnable_records(cfg, dataset), LOSS_IMAGES):
        known = [a for a in record["annotations"] if a["category_id"] in own_class]
        renumbered = [{**a, "category_id": own_class[a["category_id"]]} for a in known]
        records.append({**record, "annotations": renumbered})

    def losses_of(inputs: list) -> dict[str, float] | Exception:
        if isinstance(inputs[0], Exception):
            return inputs[0]
        torch.manual_seed(inputs[0]["index"])  # The same sampling of regions every time.
        with EventStorage(), autocast(cfg, training=True):
            return {name: float(loss) for name, loss in model(inputs).items()}

    loader = loss_loader(cfg, dataset.with_records(records))
    values = defaultdict(list)
    with _mode(model, training=True):
        for losses in _gathered(map(losses_of, progress_bar(loader, "validation loss")), cancelled):
            for name, loss in losses.items():
                values[name].append(loss)
    return {name: float(np.mean(losses)) for name, losses in values.items()}
