"""``panet eval``, and ``train_net.py --eval-only``."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm

from ..config import apply_overrides, load_config, parse_overrides
from ..data.dataset import Dataset
from ..data.semantic import as_task
from ..data.splits import match_classes, read_splits
from ..evaluation.data_record import card_of, images_to_score, validation_edits, validation_sets
from ..evaluation.loop import evaluate
from ..evaluation.scoring import Scores, score_results
from ..files import write_text
from ..inference.build import load_model
from ..modeling.families import family_of
from ..output_folder import OutputFolder
from ..plan.fit import room_for_objects
from ..training.run_folder import LOG, RunFolder, is_our_log, to_json
from . import console
from .data_flags import data_settings, read_data

__all__ = ["evaluate_config", "run"]

logger = logging.getLogger(__name__)
_RESULTS = "results.json"


def run(args: Namespace) -> None:
    if bool(args.model) == bool(args.predictions):
        raise ValueError("Give either a MODEL or --predictions")
    if args.predictions and len(args.data) != 1:
        raise ValueError("--predictions needs one --data, with the labels to score against")
    overrides = parse_overrides(args.settings) | ({"TEST.AUG.ENABLED": True} if args.tta else {})
    overrides |= {"TEST.TILE.SIZE": args.tile} if args.tile else {}
    overrides |= {"TEST.VOC_MAP": True} if args.voc else {}
    cfg = load_config(args.config, overrides) if args.config else None
    if args.data:
        datasets = {name: dataset.part("val") for name, dataset in read_data(args).items()}
    else:
        datasets = _own_validation(args, cfg, overrides)
    for dataset in datasets.values():
        if not dataset.objects():
            raise ValueError(f"{dataset.source} has no objects to score against")
    if args.predictions:
        results = {"": score_results(Path(args.predictions), dataset, voc=args.voc)}
    else:
        results = _score_model(args.model, datasets, cfg, overrides, all_images=args.all_images)
    if args.json:
        print(to_json(_as_saved(results)))
    else:
        console.print_each(results)


def _as_saved(results: dict[str, Scores]) -> Any:
    """Like detectron2, a single set goes without its name."""
    return next(iter(results.values())) if len(results) == 1 else results


def _own_validation(
    args: Namespace, cfg: CfgNode | None, overrides: dict[str, Any]
) -> dict[str, Dataset]:
    """The images that the model's run validated on, as they are now."""
    card = card_of(args.model)
    if cfg is None and card:
        cfg = card.cfg
    if cfg is None or not (cfg.DATASETS.TEST or (cfg.DATASETS.TRAIN and cfg.DATASETS.HOLDOUT)):
        raise ValueError(f"{args.model} names no validation data; give --data")
    places = {key: value for key, value in overrides.items() if key.startswith("DATASETS.")}
    apply_overrides(cfg, places | data_settings(args, {}))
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


def _training_classes(cfg: CfgNode) -> list[str]:
    """The names behind the outputs of a checkpoint that carries none."""
    family = family_of(cfg)
    for name in cfg.DATASETS.TRAIN[:1]:
        listed = f"{family.catalog_prefix}_classes"
        if name in DatasetCatalog and (classes := MetadataCatalog.get(name).get(listed)):
            return classes
        training = cfg.clone()
        training.DATASETS.TEST, training.DATASETS.TEST_MASKS, training.DATASETS.HOLDOUT = (), (), 0
        return as_task(read_splits(training).train, semantic=family.semantic).classes
    return []


def _score_model(
    source: str,
    datasets: dict[str, Dataset],
    cfg: CfgNode | None,
    overrides: dict[str, Any],
    *,
    all_images: bool = False,
) -> dict[str, Scores]:
    model, card = load_model(
        source,
        overrides,
        cfg=cfg,
        classes=lambda cfg: _training_classes(cfg) or next(iter(datasets.values())).classes,
        adapt=lambda cfg: room_for_objects(cfg, list(datasets.values())),
    )
    results = {}
    for name, whole in datasets.items():
        dataset, notes = images_to_score(whole, {source: card}, all_images=all_images)
        for note in notes:
            logger.warning("%s", note)
        dataset = as_task(dataset, semantic=family_of(card.cfg).semantic)
        match_classes(card.classes, dataset, warn=True)
        results[name] = evaluate(model, card, dataset)
    return results


@contextmanager
def _inference_folder(path: Path) -> Iterator[OutputFolder]:
    with OutputFolder(path, "eval") as folder:
        log = path / LOG
        # Those in a run folder of format 1 have no record.
        if not folder.entries() and (is_our_log(log) or (log.is_file() and not log.stat().st_size)):
            folder.adopt([LOG, _RESULTS])
        folder.require_free([LOG, _RESULTS])
        folder.add(LOG)
        yield folder


def evaluate_config(config: str, overrides: dict[str, Any], *, resume: bool) -> None:
    """Score ``MODEL.WEIGHTS``, or the run's newest checkpoint, on a config's validation data."""
    cfg = load_config(config, overrides)
    last = RunFolder(cfg.OUTPUT_DIR).last_checkpoint() if resume else None
    if not (source := str(last or cfg.MODEL.WEIGHTS)):
        raise ValueError("There is no checkpoint to evaluate: set MODEL.WEIGHTS")
    if not (datasets := validation_sets(cfg, None if cfg.DATASETS.TEST else card_of(source))):
        raise ValueError("There is no data to evaluate on: set DATASETS.TEST")
    path = Path(cfg.OUTPUT_DIR, "inference")
    with _inference_folder(path) if comm.is_main_process() else nullcontext() as folder:
        console.log_to(path / LOG)
        # The config names the very images to score.
        results = _score_model(source, datasets, cfg, overrides, all_images=True)
        if folder:
            for name, scores in results.items():
                print(name)
                console.print_scores(scores)
            write_text(folder.draft / _RESULTS, to_json(_as_saved(results), indent=1))
            folder.publish(keep=[LOG])
