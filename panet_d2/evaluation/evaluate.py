"""``panet_d2.evaluate``, which ``panet eval`` calls."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ..config import Config, apply_overrides, as_config, given_config, parse_overrides, with_options
from ..data.dataset import Dataset
from ..data.sources import Paths, Sources, listed
from ..data.splits import match_classes, read_splits
from ..fast import compile_if_it_pays
from ..files import write_text
from ..inference.build import load_model, registered_classes
from ..messages import on_screen
from ..text import to_json
from ..weights.checkpoint import ModelCard
from .data_record import card_of, images_to_score, validation_edits, validation_sets
from .loop import as_seen_by, detect_all, score_detections
from .report import FIGURES, Scored, evaluation_of, report_folder
from .results import read_results
from .room import make_room
from .scoring import score_as_read

__all__ = ["by_set", "evaluate", "load_for_sets", "training_classes"]

logger = logging.getLogger(__name__)


def evaluate(
    model: str | os.PathLike | None = None,
    data: Paths = (),
    *,
    predictions: str | os.PathLike | None = None,
    config: str | Path | CfgNode | None = None,
    masks: Paths = (),
    skip_bad_images: bool = False,
    all_images: bool = False,
    tta: bool = False,
    tile: int | None = None,
    voc: bool = False,
    threshold: float | None = None,
    output: str | Path | None = None,
    settings: Mapping[str, Any] | Sequence[Any] = (),
) -> dict[str, Any]:
    """Score a model or a results file. The arguments are the options of ``panet eval``.

    >>> panet_d2.evaluate("run", "my_val")["segm"]["AP"]

    Args:
        data: by default, the images that the model's run validated on.
        threshold: count from this score, and not from validation's. It does not change AP.
        output: a folder for the figures, and for a page with the worst images.

    Returns:
        An :class:`Evaluation`: the scores by task, under detectron2's keys, with the figures at
        each class's threshold as ``.counts``. With several sets, one for each by its name.
    """
    if bool(model) == bool(predictions):
        raise ValueError("Give either a MODEL or --predictions")
    if threshold is not None and not math.isfinite(threshold):
        raise ValueError(f"The threshold is {threshold}; it must be a score")
    options = {"TEST.AUG.ENABLED": tta or None, "TEST.TILE.SIZE": tile}
    overrides = with_options(parse_overrides(settings), options)
    if predictions and (overrides or config or len(listed(data)) != 1):
        raise ValueError("--predictions needs one --data, and takes no settings of a model")
    overrides = with_options(overrides, {"TEST.VOC_MAP": voc or None})
    sources, cfg = Sources(data, (), masks, (), skip_bad_images), given_config(config)
    with on_screen():
        if listed(data):
            datasets = {name: whole.part("val") for name, whole in sources.read_data().items()}
        else:
            datasets = _own_validation(str(model), cfg, with_options(overrides, sources.settings()))
        for dataset in datasets.values():
            if not dataset.objects():
                raise ValueError(f"{dataset.source} has no objects to score against")
        with report_folder(output, len(datasets)) as pages:
            scored = (
                _scored_file(Path(predictions), dataset, voc)
                if predictions
                else _scored_model(str(model), datasets, cfg, overrides, all_images)
            )
            results = {
                name: evaluation_of(one, threshold, page, title=str(model or predictions))
                for name, one, page in zip(datasets, scored, pages, strict=True)
            }
            if page := pages[0]:
                figures = by_set({name: one.with_counts() for name, one in results.items()})
                write_text(page.with_name(FIGURES), to_json(figures, indent=1))
        if output and page:
            logger.info("The worst images are in %s", Path(output, page.name))
        return by_set(results)


def _scored_file(path: Path, dataset: Dataset, voc: bool) -> Iterator[Scored]:
    detections = read_results(path, dataset)
    yield Scored(dataset, detections, score_as_read(dataset, detections, voc=voc), None, [])


def _scored_model(
    source: str,
    datasets: dict[str, Dataset],
    cfg: Config | None,
    overrides: dict[str, Any],
    all_images: bool,
) -> Iterator[Scored]:
    model, card = load_for_sets(source, datasets, cfg, overrides)
    compile_if_it_pays(model, card.cfg, images=sum(len(d.records) for d in datasets.values()))
    for whole in datasets.values():
        dataset, notes = images_to_score(whole, {source: card}, all_images=all_images)
        for note in notes:
            logger.warning("%s", note)
        dataset = as_seen_by(card.cfg, dataset)
        detections = detect_all(model, card, dataset)
        scores = score_detections(card, dataset, detections)
        yield Scored(dataset, detections, scores, card, notes)


def by_set(results: dict[str, Any]) -> dict[str, Any]:
    """Like detectron2, a single set goes without its name."""
    return next(iter(results.values())) if len(results) == 1 else results


def _own_validation(model: str, cfg: Config | None, settings: dict[str, Any]) -> dict[str, Dataset]:
    """The images that the model's run validated on, as they are now."""
    card = card_of(model)
    cfg = cfg.clone() if cfg else card.cfg if card else None
    if cfg:
        apply_overrides(cfg, {k: v for k, v in settings.items() if k.startswith("DATASETS.")})
    if cfg is None or not (cfg.DATASETS.TEST or (cfg.DATASETS.TRAIN and cfg.DATASETS.HOLDOUT)):
        raise ValueError(f"{model} names no validation data; give --data")
    try:
        datasets = validation_sets(cfg, card)
    except ValueError as error:
        raise ValueError(f"Cannot read the run's own data, so give --data. {error}") from error
    datasets = {name: as_seen_by(cfg, dataset) for name, dataset in datasets.items()}
    if card and card.data and (edits := validation_edits(card.data, datasets)):
        logger.warning("The data has changed since the run: %s", "; ".join(edits))
    count = sum(len(dataset.records) for dataset in datasets.values())
    logger.info("Scoring the run's own %d validation images", count)
    return datasets


def training_classes(cfg: Config) -> list[str]:
    """The names behind the outputs of a model that carries none."""
    if (classes := registered_classes(cfg)[0]) or not cfg.DATASETS.TRAIN:
        return classes
    alone = {"DATASETS.TEST": (), "DATASETS.TEST_MASKS": (), "DATASETS.HOLDOUT": 0.0}
    training = as_config(cfg)
    apply_overrides(training, alone)
    return as_seen_by(cfg, read_splits(training).train).classes


def load_for_sets(
    source: str, datasets: dict[str, Dataset], cfg: Config | None, overrides: Mapping[str, Any]
) -> tuple[nn.Module, ModelCard]:
    """A model that can report all the objects of these sets, and has their classes."""
    model, card = load_model(
        source,
        overrides,
        cfg=cfg,
        classes=lambda cfg: training_classes(cfg) or next(iter(datasets.values())).classes,
        adapt=lambda cfg: make_room(cfg, datasets.values()),
    )
    for dataset in datasets.values():
        match_classes(card.classes, as_seen_by(card.cfg, dataset), warn=True)
    return model, card
