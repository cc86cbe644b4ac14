"""Running a model over a dataset, on one process or several."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

from ..data.dataset import Dataset
from ..data.loader import evaluation_loader, learnable_records
from ..data.semantic import as_task
from ..data.splits import match_classes
from ..fast.precision import autocast
from ..inference.detections import Detection, detect
from ..modeling.families import family_of
from ..progress import progress_bar
from ..weights.checkpoint import ModelCard
from .scoring import Scores, score, tasks_of

__all__ = ["LOSS_IMAGES", "Cancelled", "detect_all", "evaluate", "validation_losses"]

LOSS_IMAGES = 100


class Cancelled(Exception):
    """The caller asked for the work to stop."""


def _over_images(
    loader: Any, work: Callable[[list], Any], description: str, cancelled: Callable[[], bool]
) -> list:
    """Every process's results, in the dataset's order. One's failure is raised on them all."""
    results, failure = [], None
    for inputs in progress_bar(loader, description):
        failure = (
            inputs[0] if isinstance(inputs[0], Exception) else Cancelled() if cancelled() else None
        )
        if failure:
            break
        results.append((inputs[0]["index"], work(inputs)))
    shares = comm.all_gather((results, failure))
    for _, failure in shares:
        if failure:
            raise failure
    merged = itertools.chain.from_iterable(share for share, _ in shares)
    return [result for _, result in sorted(merged, key=lambda pair: pair[0])]


@contextmanager
def _mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Norm statistics never learn from validation images, in either mode."""
    before = model.training
    model.train(training)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    try:
        yield
    finally:
        model.train(before)


def detect_all(
    model: nn.Module, card: ModelCard, dataset: Dataset, cancelled: Callable[[], bool] = bool
) -> list[list[Detection]]:
    """A list for each record, with indices into the dataset's classes."""
    dataset = as_task(dataset, semantic=family_of(card.cfg).semantic)
    class_of = match_classes(card.classes, dataset)

    def work(inputs: list) -> list[Detection]:
        found = [(class_of[d["class_index"]], d) for d in detect(model, card.cfg, inputs)[0]]
        return [{**d, "class_index": index} for index, d in found if index is not None]

    with _mode(model, training=False):
        return _over_images(evaluation_loader(card.cfg, dataset), work, "evaluating", cancelled)


def evaluate(
    model: nn.Module, card: ModelCard, dataset: Dataset, cancelled: Callable[[], bool] = bool
) -> Scores:
    """The task's metrics under detectron2's keys, the same on every process."""
    cfg, scores = card.cfg, None
    dataset = as_task(dataset, semantic=family_of(cfg).semantic)
    detections = detect_all(model, card, dataset, cancelled)
    if comm.is_main_process():
        tasks = tasks_of(dataset, cfg.MODEL.MASK_ON, cfg.MODEL.KEYPOINT_ON)
        cap, sigmas = cfg.TEST.DETECTIONS_PER_IMAGE, cfg.TEST.KEYPOINT_OKS_SIGMAS
        scores = score(dataset, detections, tasks, cap=cap, sigmas=sigmas, voc=cfg.TEST.VOC_MAP)
    return comm.all_gather(scores)[0]


@torch.no_grad()
def validation_losses(
    model: nn.Module, card: ModelCard, dataset: Dataset, cancelled: Callable[[], bool] = bool
) -> dict[str, float]:
    """The mean training losses on up to 100 evenly spaced images, at the test size."""
    cfg: CfgNode = card.cfg
    own_class = {theirs: own for own, theirs in enumerate(match_classes(card.classes, dataset))}
    usable = learnable_records(cfg, dataset)
    records: list[Any] = []
    for record in usable[:: -(-len(usable) // LOSS_IMAGES) or 1]:
        known = [a for a in record["annotations"] if a["category_id"] in own_class]
        renumbered = [{**a, "category_id": own_class[a["category_id"]]} for a in known]
        records.append({**record, "annotations": renumbered})

    def work(inputs: list) -> dict[str, float]:
        torch.manual_seed(inputs[0]["index"])  # The same sampling of regions every time.
        with EventStorage(), autocast(cfg, training=True):
            return {name: float(loss) for name, loss in model(inputs).items()}

    loader = evaluation_loader(cfg, dataset.with_records(records), targets=True)
    values = defaultdict(list)
    with _mode(model, training=True):
        for losses in _over_images(loader, work, "validation loss", cancelled):
            for name, loss in losses.items():
                values[name].append(loss)
    return {name: float(np.mean(losses)) for name, losses in values.items()}
