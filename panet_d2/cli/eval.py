"""``panet eval``, and ``train_net.py --eval-only``."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm

from ..config import load_config, parse_overrides
from ..data.dataset import Dataset
from ..data.semantic import as_task
from ..data.splits import match_classes, read_checked, read_splits
from ..engine.build import load_model
from ..engine.evaluation import evaluate
from ..engine.fit import room_for_objects
from ..engine.run_folder import RunFolder, to_json
from ..engine.scoring import Scores, read_results, score, tasks_of
from ..files import write_text
from ..modeling.families import family_of
from . import console

__all__ = ["evaluate_config", "run"]


def run(args: Namespace) -> None:
    if bool(args.model) == bool(args.predictions):
        raise ValueError("Give either a MODEL or --predictions")
    dataset = read_checked(args.data, args.masks).part("val")
    if not dataset.objects():
        raise ValueError(f"{dataset.source} has no objects to score against")
    if args.predictions:
        detections = read_results(Path(args.predictions), dataset)
        found = [detection for listed in detections for detection in listed]
        masks = all("segmentation" in detection for detection in found)
        keypoints = bool(found) and all("keypoints" in detection for detection in found)
        scores = score(dataset, detections, tasks_of(dataset, masks, keypoints), voc=args.voc)
    else:
        overrides = parse_overrides(args.settings) | (
            {"TEST.AUG.ENABLED": True} if args.tta else {}
        )
        overrides |= {"TEST.TILE.SIZE": args.tile} if args.tile else {}
        overrides |= {"TEST.VOC_MAP": True} if args.voc else {}
        cfg = load_config(args.config, overrides) if args.config else None
        scores = _score_model(args.model, dataset, cfg, overrides)
    if args.json:
        print(to_json(scores))
    else:
        console.print_scores(scores)


def _training_classes(cfg: CfgNode) -> list[str]:
    """The names behind the outputs of a checkpoint that carries none."""
    family = family_of(cfg)
    for name in cfg.DATASETS.TRAIN[:1]:
        listed = f"{family.catalog_prefix}_classes"
        if name in DatasetCatalog and (classes := MetadataCatalog.get(name).get(listed)):
            return classes
        return as_task(read_checked(name, cfg.DATASETS.MASKS), semantic=family.semantic).classes
    return []


def _score_model(
    source: str, dataset: Dataset, cfg: CfgNode | None, overrides: dict[str, Any]
) -> Scores:
    model, card = load_model(
        source,
        overrides,
        cfg=cfg,
        classes=lambda cfg: _training_classes(cfg) or dataset.classes,
        adapt=lambda cfg: room_for_objects(cfg, [dataset]),
    )
    dataset = as_task(dataset, semantic=family_of(card.cfg).semantic)
    match_classes(card.classes, dataset, warn=True)
    return evaluate(model, card, dataset)


def evaluate_config(config: str, overrides: dict[str, Any], *, resume: bool) -> None:
    """Score ``MODEL.WEIGHTS``, or the run's newest checkpoint, on a config's validation data."""
    cfg = load_config(config, overrides)
    last = RunFolder(cfg.OUTPUT_DIR).last_checkpoint() if resume else None
    if not (last or cfg.MODEL.WEIGHTS):
        raise ValueError("There is no checkpoint to evaluate: set MODEL.WEIGHTS")
    datasets = {
        name: read_checked(name, cfg.DATASETS.MASKS).part("val") for name in cfg.DATASETS.TEST
    }
    if not (datasets := datasets or (cfg.DATASETS.HOLDOUT and read_splits(cfg).val)):
        raise ValueError("There is no data to evaluate on: set DATASETS.TEST")
    folder = Path(cfg.OUTPUT_DIR, "inference")
    console.log_to(folder)
    source = str(last or cfg.MODEL.WEIGHTS)
    results = {name: _score_model(source, data, cfg, overrides) for name, data in datasets.items()}
    if comm.is_main_process():
        for name, scores in results.items():
            print(name)
            console.print_scores(scores)
        write_text(
            folder / "results.json", to_json(scores if len(results) == 1 else results, indent=1)
        )
