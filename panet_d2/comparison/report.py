"""Models side by side on one validation set: accuracy with intervals, errors and cost."""

import re
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from ..bench.timing import describe_machine
from ..config import flatten
from ..data.dataset import Dataset
from ..data.semantic import as_task
from ..evaluation.cityscapes import follows_cityscapes
from ..evaluation.counts import thresholds_for
from ..evaluation.errors import image_errors
from ..evaluation.loop import detect_all
from ..evaluation.matching import counted_detections
from ..evaluation.results import read_results
from ..evaluation.room import make_room
from ..evaluation.scoring import headline, main_metric, score, tasks_of
from ..inference.build import load_model
from ..inference.detections import Detection
from ..inference.onnx_model import is_onnx
from ..modeling.families import Family, family_of
from ..progress import progress_bar
from ..training.run_folder import RunFolder
from ..weights.checkpoint import ModelCard, read_checkpoint
from .inspection import level_shares, measure_costs
from .intervals import difference
from .resampling import Resampled, bootstrap_weights, resampled_scores

__all__ = ["Entry", "Run", "build_report", "common_task", "load_entries"]

_EXAMPLES = 3
# Settings that move AP or its meaning, and are no part of what PANet changes.
_MUST_MATCH = re.compile(
    r"INPUT\.|TEST\.(AUG|DETECTIONS)|DATASETS\.(TRAIN|HOLDOUT)|SOLVER\.(?!CHECKPOINT)"
    r"|MODEL\.(WEIGHTS|BACKBONE\.FREEZE|RESNETS|TIMM|FPN|RPN|ANCHOR|ROI_\w+\.(?!NAME))"
)
_ONE_FAMILY = re.compile(r"MODEL\.(RPN|ANCHOR|ROI_)")


@dataclass
class Run:
    """One trained model's detections, or a results file's."""

    source: str
    detections: list[list[Detection]]
    masks: bool
    cfg: CfgNode | None = None
    training_seconds: float | None = None
    metrics: list[dict[str, float]] = field(default_factory=list)
    level_shares: dict[str, list[float]] | None = None
    family: Family | None = None
    thresholds: list[float] = field(default_factory=list)  # by the dataset's classes
    resampled: dict[str, Resampled] = field(default_factory=dict)  # by task

    def confident(self, image: int) -> list[Detection]:
        """The detections on one image that a user would act on."""
        floors = self.thresholds
        found = self.detections[image]
        return [d for d in found if d["score"] >= (floors[d["class_index"]] if floors else 0.5)]


@dataclass
class Entry:
    """A model, with a run for each seed."""

    name: str
    runs: list[Run]

    def samples(self, task: str, key: str) -> np.ndarray:
        """For each seed: a figure on the whole set, then on each resample."""
        return np.stack([run.resampled[task].scores[key] for run in self.runs])


def load_entries(
    sources: dict[str, list[Path]],
    dataset: Dataset,
    overrides: dict[str, Any],
    cfg: CfgNode | None = None,
) -> list[Entry]:
    """An entry for each name, from its checkpoints, ONNX files or results files."""
    entries = {name: Entry(name, []) for name in sources}
    listed = [(name, path) for name, paths in sources.items() for path in paths]
    for name, path in progress_bar(listed, "loading", unit="run", delay=0):
        entries[name].runs.append(load_run(path, dataset, overrides, cfg))
    return list(entries.values())


def load_run(
    source: Path, dataset: Dataset, overrides: dict[str, Any], cfg: CfgNode | None = None
) -> Run:
    if source.suffix.lower() == ".json":
        detections = read_results(source, dataset)
        masks = all("segmentation" in detection for found in detections for detection in found)
        return Run(str(source), detections, masks)
    if is_onnx(source):
        return _run_of(str(source), *load_model(source, overrides), dataset)
    checkpoint = read_checkpoint(source)
    model, card = load_model(
        checkpoint,
        overrides,
        cfg=None if checkpoint.card else cfg,
        classes=lambda _: dataset.classes,
        adapt=lambda cfg: make_room(cfg, [dataset]),
    )
    run = _run_of(checkpoint.path, model, card, dataset)
    run.cfg, run.training_seconds = card.cfg, (checkpoint.training or {}).get("seconds")
    run.metrics = RunFolder(Path(checkpoint.path).parent).metrics()
    run.level_shares = level_shares(model, card.cfg, dataset.records)
    return run


def _run_of(source: str, model: Any, card: ModelCard, dataset: Dataset) -> Run:
    found, family = detect_all(model, card, dataset), family_of(card.cfg)
    thresholds = [] if family.semantic else thresholds_for(dataset, card)
    return Run(source, found, card.cfg.MODEL.MASK_ON, family=family, thresholds=thresholds)


def common_task(entries: list[Entry], dataset: Dataset) -> Dataset:
    """The dataset as all of these models see it."""
    kinds = {
        run.family.semantic if run.family else dataset.semantic for e in entries for run in e.runs
    }
    if len(kinds) > 1:
        raise ValueError("Some of these label pixels and others find objects; no score fits both")
    return as_task(dataset, semantic=kinds.pop())


def build_report(
    entries: list[Entry], dataset: Dataset, *, resamples: int = 1000
) -> dict[str, Any]:
    """The whole report, ready for JSON. The first entry is the baseline."""
    runs = [run for entry in entries for run in entry.runs]
    tasks = tasks_of(dataset, all(run.masks for run in runs), False)
    masks = "segm" in tasks
    tasks = ["segm", "bbox", "boundary"] if masks else tasks
    weights = bootstrap_weights(len(dataset.records), resamples)
    cap = max((run.cfg.TEST.DETECTIONS_PER_IMAGE for run in runs if run.cfg), default=0)
    for run, task in progress_bar(list(product(runs, tasks)), "resampling", unit="score", delay=0):
        run.resampled[task] = resampled_scores(dataset, run.detections, task, weights, cap)
    sources = {e.name: (e.runs[0].source, e.runs[0].cfg) for e in entries if e.runs[0].cfg}
    costs = measure_costs(sources, dataset.records) if sources else {}
    models, quality = [], []
    for entry in progress_bar(entries, "errors and intervals", unit="model"):
        errors = [_errors(run, dataset, masks) for run in entry.runs]
        quality.append(np.array([value for _, value in errors[0]]))
        counts = [of_image for run in errors for of_image, _ in run]
        seconds = [run.training_seconds for run in entry.runs if run.training_seconds]
        training = {"training_seconds": float(np.mean(seconds))} if seconds else {}
        models.append(
            {
                "name": entry.name,
                "sources": [run.source for run in entry.runs],
                **_accuracy(entry, entries[0], tasks),
                "errors": {
                    k: sum(of_image[k] for of_image in counts) / len(entry.runs) for k in counts[0]
                },
                "learning": [_learning(run, tasks[0]) for run in entry.runs if run.metrics],
                "level_shares": entry.runs[0].level_shares,
                "cost": costs.get(entry.name, {}) | training,
            }
        )
    device = next((run.cfg.MODEL.DEVICE for run in runs if run.cfg), "cpu")
    return {
        "validation": {
            "source": dataset.source,
            "images": len(dataset.records),
            "objects": len(dataset.objects()),
        },
        "tasks": tasks,
        "seeds": len(entries[0].runs),
        "resamples": resamples,
        "machine": describe_machine(device),
        "caveats": _caveats(entries) + _official_scores(entries, dataset, masks),
        "models": models,
        "examples": _examples(quality[1] - quality[0], dataset),
    }


def _accuracy(entry: Entry, baseline: Entry, tasks: list[str]) -> dict[str, Any]:
    """The means over the seeds, and how far they are from the baseline's."""
    scores, by_seed, differences = {}, {}, {}
    for task in tasks:
        figures = baseline.runs[0].resampled[task].scores
        sampled = {key: entry.samples(task, key) for key in figures if np.isfinite(figures[key][0])}
        scores[task] = {key: float(samples[:, 0].mean()) for key, samples in sampled.items()}
        by_seed[task] = entry.samples(task, main_metric(task))[:, 0].tolist()
        if entry is not baseline:
            differences[task] = {
                k: difference(sampled[k], baseline.samples(task, k)) for k in sampled
            }
    curves = [run.resampled[tasks[0]].precision for run in entry.runs]
    means = {iou: np.mean([curve[iou] for curve in curves], 0).tolist() for iou in curves[0]}
    return {"scores": scores, "by_seed": by_seed, "differences": differences, "precision": means}


def _errors(run: Run, dataset: Dataset, masks: bool) -> list[tuple[dict[str, float], float]]:
    confident = [run.confident(image) for image in range(len(run.detections))]
    if dataset.benchmark == "lvis":  # A class that an image was not checked for is no mistake.
        confident = counted_detections(dataset, confident, "bbox")
    return [
        image_errors(dataset, record, found, masks)
        for record, found in zip(dataset.records, confident, strict=True)
    ]


def _official_scores(entries: list[Entry], dataset: Dataset, masks: bool) -> list[str]:
    """A note with the benchmark's own figure, where that is not the one that is resampled."""
    if follows_cityscapes(dataset) and (masks or dataset.semantic):
        task, rules = "sem_seg" if dataset.semantic else "segm", "Cityscapes' rules"
    elif dataset.benchmark == "panoptic" and masks:
        task, rules = "panoptic_seg", "panoptic quality"
    else:
        return []
    figures = []
    for entry in progress_bar(entries, "official scores", unit="model"):
        each = [headline(score(dataset, run.detections, [task]))[1] for run in entry.runs]
        figures.append(f"{entry.name} {np.mean(each):.1f}")
    return [f"The tables follow COCO's rules. By {rules}, the scores are: {', '.join(figures)}."]


def _learning(run: Run, task: str) -> dict[str, list]:
    return {
        name: [(row["iteration"] + 1, row[key]) for row in run.metrics if key in row]
        for name, key in (("loss", "total_loss"), ("score", f"{task}/{main_metric(task)}"))
    }


def _examples(gain: np.ndarray, dataset: Dataset) -> dict[str, list[dict[str, Any]]]:
    """The images where the second model's first seed gains and loses the most."""
    order = np.argsort(gain, kind="stable").tolist()
    chosen = {
        "wins": [i for i in order[::-1] if gain[i] > 0],
        "losses": [i for i in order if gain[i] < 0],
    }
    return {
        kind: [
            {
                "index": i,
                "file_name": Path(dataset.records[i]["file_name"]).name,
                "gain": float(100 * gain[i]),
            }
            for i in indices[:_EXAMPLES]
        ]
        for kind, indices in chosen.items()
    }


def _caveats(entries: list[Entry]) -> list[str]:
    notes = []
    if len(entries[0].runs) == 1:
        notes.append(
            "With one run of each model, the intervals cover the choice of images, not the seed."
        )
    first = entries[0].runs[0].cfg
    reference = dict(flatten(first)) if first else {}
    for entry in entries:
        run = entry.runs[0]
        if not run.cfg:
            notes.append(f"{entry.name} is not a checkpoint, so its settings and cost are unknown.")
            continue
        if Path(run.source).name == "model_best.pth" and run.cfg.TEST.EVAL_PERIOD:
            notes.append(
                f"{entry.name} is its run's best checkpoint, and its validation set flatters it."
            )
        notes += [
            f"Unfair: {key} is {value} for {entry.name}, {reference[key]} for {entries[0].name}."
            for key, value in flatten(run.cfg)
            if _MUST_MATCH.match(key) and reference.get(key, value) != value
            if run.family == entries[0].runs[0].family or not _ONE_FAMILY.match(key)
            if run.cfg.MODEL.KEYPOINT_ON or "KEYPOINT_HEAD" not in key
        ]
    return notes
