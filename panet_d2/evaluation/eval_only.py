"""``train_net.py --eval-only``: scores, and the files that detectron2's evaluators write."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from detectron2.evaluation import verify_results
from detectron2.utils import comm

from ..config import load_config
from ..data.dataset import Dataset
from ..files import write_text
from ..inference.detections import Detection
from ..messages import LOG, is_our_log, on_screen, run_log
from ..output_folder import OutputFolder
from ..text import to_json
from ..weights.checkpoint import last_checkpoint
from .data_record import card_of, validation_sets
from .evaluate import by_set, load_for_sets
from .expected import unexpected_results
from .loop import as_seen_by, detect_all, score_detections

__all__ = ["evaluate_config"]

logger = logging.getLogger(__name__)
_RESULTS = "results.json"


def evaluate_config(config: str, settings: Mapping[str, Any], *, resume: bool) -> dict[str, Any]:
    """Score ``MODEL.WEIGHTS``, or the run's newest checkpoint, on a config's validation data."""
    with on_screen(), run_log() as start_log:
        cfg = load_config(config, settings)
        last = last_checkpoint(Path(cfg.OUTPUT_DIR)) if resume else None
        if not (source := str(last or cfg.MODEL.WEIGHTS)):
            raise ValueError("There is no checkpoint to evaluate: set MODEL.WEIGHTS")
        if not (sets := validation_sets(cfg, None if cfg.DATASETS.TEST else card_of(source))):
            raise ValueError("There is no data to evaluate on: set DATASETS.TEST")
        sets = {name: as_seen_by(cfg, data) for name, data in sets.items()}
        # detectron2 gives several sets one folder, in which each replaces the one before.
        places = {
            name: Path(f"{i}-{Path(name).stem}" if len(sets) > 1 else "")
            for i, name in enumerate(sets)
        }
        entries = [(places[n] / file).parts[0] for n, data in sets.items() for file in _files(data)]
        path, results = Path(cfg.OUTPUT_DIR, "inference"), {}
        with _claimed(path, entries) if comm.is_main_process() else nullcontext() as folder:
            start_log(path / LOG)
            model, card = load_for_sets(source, sets, cfg, {})
            for name, dataset in sets.items():
                detections = detect_all(model, card, dataset)
                if dataset.objects():
                    results[name] = score_detections(card, dataset, detections)
                else:
                    results[name] = {}
                    logger.info("%s has no labels, so its results are written and not scored", name)
                if folder:
                    _write_files(folder.draft / places[name], dataset, detections, results[name])
            if folder:
                write_text(folder.draft / _RESULTS, to_json(by_set(results), indent=1))
                folder.publish(keep=[LOG])
                with unexpected_results(cfg):
                    verify_results(cfg, by_set(results))
        return by_set(results)


@contextmanager
def _claimed(path: Path, entries: list[str]) -> Iterator[OutputFolder]:
    with OutputFolder(path, "eval") as folder:
        log = path / LOG
        # Those in a run folder of format 1 have no record.
        if not folder.entries() and (is_our_log(log) or (log.is_file() and not log.stat().st_size)):
            folder.adopt([LOG, _RESULTS])
        folder.require_free([LOG, _RESULTS, *entries])
        folder.add(LOG)
        yield folder


def _files(dataset: Dataset) -> tuple[str, str]:
    """detectron2's names for the results file, and for the PyTorch file beside it."""
    if dataset.semantic:
        return "sem_seg_predictions.json", "sem_seg_evaluation.pth"
    benchmark = "lvis" if dataset.benchmark == "lvis" else "coco"
    return f"{benchmark}_instances_results.json", "instances_predictions.pth"


def _write_files(
    folder: Path, dataset: Dataset, detections: list[list[Detection]], scores: dict[str, Any]
) -> None:
    ids, rows, by_image = dataset.class_ids, [], []
    for record, found in zip(dataset.records, detections, strict=True):
        image: dict[str, Any] = {"image_id": record["image_id"]}
        if dataset.semantic:
            image = {"file_name": record["file_name"]}
        entries = [{**image, **_coco_fields(detection, dataset.semantic)} for detection in found]
        by_image.append({**image, "instances": entries})  # These keep the model's class numbers.
        rows += [entry | {"category_id": ids[entry["category_id"]]} for entry in entries]
    results_file, torch_file = (folder / name for name in _files(dataset))
    folder.mkdir(exist_ok=True)
    write_text(results_file, to_json(rows))
    torch.save(scores.get("sem_seg", {}) if dataset.semantic else by_image, torch_file)


def _coco_fields(detection: Detection, semantic: bool) -> dict[str, Any]:
    keys = ("segmentation",) if semantic else ("bbox", "score", "segmentation", "keypoints")
    fields = {key: value for key, value in detection.items() if key in keys}
    return {"category_id": detection["class_index"], **fields}
