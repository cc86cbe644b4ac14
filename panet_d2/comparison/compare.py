"""``panet_d2.compare``, which ``panet compare`` calls."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config import Config, given_config, parse_overrides, with_options
from ..data.sources import Paths, Sources, joined, listed
from ..evaluation.data_record import card_of, images_to_score, same_training_data
from ..files import write_text
from ..messages import on_screen
from ..output_folder import OutputFolder
from ..plan.resolve import Request
from ..text import printable, to_json
from ..training.train import time_budget
from ..weights.checkpoint import ModelCard
from . import tables
from .page import render_page
from .report import build_report, common_task, load_entries
from .runs import Runs

__all__ = ["compare"]

logger = logging.getLogger(__name__)
_REPORTS = ("report.json", "report.md", "report.html")


def compare(
    models: Paths = (),
    *,
    output: str | os.PathLike,
    data: Paths = (),
    val: Paths = (),
    config: str | Path | CfgNode | None = None,
    size: str | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    seeds: int = 3,
    ablate: bool = False,
    fusions: bool = False,
    jobs: int = 1,
    resamples: int = 1000,
    all_images: bool = False,
    masks: Paths = (),
    val_masks: Paths = (),
    skip_bad_images: bool = False,
    settings: Mapping[str, Any] | Sequence[Any] = (),
) -> dict[str, Any]:
    """Compare trained ``models``, or train a model and its baseline on ``data`` and compare those.

    The arguments are the options of ``panet compare``.

    >>> report = panet_d2.compare(["baseline", "run"], val="my_val", output="report")

    Returns:
        What ``report.json`` in ``output`` holds.
    """
    models, overrides = listed(models), parse_overrides(settings)
    if bool(listed(data)) == bool(models) or (models and not (listed(val) and len(models) > 1)):
        raise ValueError("Give --data to train the models, or two or more models and --val")
    if models and (size or epochs or minutes or ablate or fusions):
        raise ValueError("--size, --epochs, --minutes, --ablate and --fusions go with --data")
    if len(listed(val)) > 1:
        raise ValueError("Models are compared on one set; give --val once")
    if min(seeds, jobs) < 1 or resamples < 100:
        raise ValueError("--seeds and --jobs must be at least 1, and --resamples at least 100")
    sources, cfg = Sources(data, val, masks, val_masks, skip_bad_images), None
    with on_screen(), OutputFolder(Path(output), "compare") as folder:
        folder.require_free(_REPORTS)
        logger.info("Reading %s", ", ".join([*listed(data), *listed(val)]))
        if models:
            dataset, cfg = joined(sources.read_val(), "val"), given_config(config)
            files = {
                name: [Path(model)] for name, model in zip(_names(models), models, strict=True)
            }
        else:
            given = with_options(overrides, sources.settings())
            request = Request(config, given, None, size, epochs, time_budget(minutes))
            runs = Runs(request, folder.path / "runs", seeds, ablate=ablate, fusions=fusions)
            overrides = {"MODEL.DEVICE": runs.device}
            runs.train(jobs)
            dataset, files = runs.validation, runs.final_models()
        if not dataset.objects():
            raise ValueError(f"{dataset.source} has no objects to score against")
        logger.info("Comparing %d models on %s", len(files), dataset.source)
        cards = _cards(files, cfg)
        dataset, caveats = images_to_score(dataset, cards, all_images=all_images)
        if not models and jobs > 1:
            caveats.append(
                f"Up to {jobs} runs shared the machine, which lengthens their training times."
            )
        entries = load_entries(files, dataset, overrides, cfg)
        dataset = common_task(entries, dataset)
        report = build_report(entries, dataset, resamples=resamples)
        report["caveats"] += caveats + _other_training_data(cards)
        logger.info("Writing the report")
        texts = to_json(report), tables.markdown(report), render_page(report, entries, dataset)
        for name, text in zip(_REPORTS, texts, strict=True):
            write_text(folder.draft / name, printable(text))
        folder.publish()
        logger.info("The full report is %s", folder.path / "report.html")
    return report


def _cards(sources: dict[str, list[Path]], cfg: Config | None) -> dict[str, ModelCard]:
    """For each model but the results files. ``cfg`` describes other tools' checkpoints."""
    models = {
        name: paths[0] for name, paths in sources.items() if paths[0].suffix.lower() != ".json"
    }
    cards = {
        name: card_of(path) or (cfg and ModelCard(cfg, [], [])) for name, path in models.items()
    }
    return {name: card for name, card in cards.items() if card}


def _other_training_data(cards: dict[str, ModelCard]) -> list[str]:
    records = [(name, card.data) for name, card in cards.items() if card.data]
    return [
        f"Unfair: {name} and {records[0][0]} were trained on different images or labels."
        for name, data in records[1:]
        if not same_training_data(data, records[0][1])
    ]


def _names(paths: list[str]) -> list[str]:
    """Each path without the folders that all share; numbered if that leaves two alike."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    names = [printable(path.relative_to(shared).as_posix()) for path in whole]
    if len(set(names)) == len(names):
        return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]
