"""``panet_d2.evaluate``, which ``panet eval`` calls."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ..config import Config, apply_overrides, as_config, given_config, parse_overrides
from ..data.dataset import Dataset
from ..data.semantic import as_task
from ..data.sources import Paths, Sources, listed
from ..data.splits import match_classes, read_splits
from ..inference.build import load_model, registered_classes
from ..messages import on_screen
from ..modeling.families import family_of
from ..weights.checkpoint import ModelCard
from . import loop
from .data_record import card_of, images_to_score, validation_edits, validation_sets
from .room import make_room
from .scoring import score_results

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
    settings: Mapping[str, Any] | Sequence[Any] = (),
) -> dict[str, Any]:
    """Score a model or a results file. The arguments are the options of ``panet eval``.

    >>> panet_d2.evaluate("run", "my_val")["segm"]["AP"]

    Args:
        data: by default, the images that the model's run validated on.

    Returns:
        The scores by task, under detectron2's keys. With several sets, those for each by its name.
    """
    if bool(model) == bool(predictions):
        raise ValueError("Give either a MODEL or --predictions")
    overrides = parse_overrides(settings) | ({"TEST.AUG.ENABLED": True} if tta else {})
    overrides |= {"TEST.TILE.SIZE": tile} if tile else {}
    if predictions and (overrides or config or len(listed(data)) != 1):
        raise ValueError("--predictions needs one --data, and takes no settings of a model")
    overrides |= {"TEST.VOC_MAP": True} if voc else {}
    sources, cfg = Sources(data, (), masks, (), skip_bad_images), given_config(config)
    with on_screen():
        if listed(data):
            datasets = {name: whole.part("val") for name, whole in sources.read_data().items()}
        else:
            datasets = _own_validation(str(model), cfg, overrides | sources.settings())
        for dataset in datasets.values():
            if not dataset.objects():
                raise ValueError(f"{dataset.source} has no objects to score against")
        if predictions:
            return score_results(Path(predictions), dataset, voc=voc)
        network, card = load_for_sets(str(model), datasets, cfg, overrides)
        results = {}
        for name, whole in datasets.items():
            dataset, notes = images_to_score(whole, {str(model): card}, all_images=all_images)
            for note in notes:
                logger.warning("%s", note)
            results[name] = loop.evaluate(network, card, dataset)
        return by_set(results)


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
    semantic = family_of(cfg).semantic
    datasets = {name: as_task(dataset, semantic=semantic) for name, dataset in datasets.items()}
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
    return as_task(read_splits(training).train, semantic=family_of(cfg).semantic).classes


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
        task = as_task(dataset, semantic=family_of(card.cfg).semantic)
        match_classes(card.classes, task, warn=True)
    return model, card
