"""``panet compare``."""

import logging
import os
from argparse import Namespace
from pathlib import Path

from detectron2.config import CfgNode
from tabulate import tabulate

from ..comparison import tables
from ..comparison.page import render_page
from ..comparison.report import common_task, compare, load_entries
from ..config import load_config, parse_overrides
from ..evaluation.data_record import card_of, images_to_score, same_training_data
from ..files import write_text
from ..output_folder import OutputFolder
from ..text import printable
from ..training.run_folder import to_json
from ..weights.checkpoint import ModelCard
from .compare_runs import Runs
from .data_flags import joined, read_val

__all__ = ["run"]

logger = logging.getLogger(__name__)
_REPORTS = ("report.json", "report.md", "report.html")


def run(args: Namespace) -> int:
    if bool(args.data) == bool(args.models) or (
        args.models and not (args.val and len(args.models) > 1)
    ):
        raise ValueError("Give --data to train the models, or two or more models and --val")
    if len(args.val) > 1:
        raise ValueError("Models are compared on one set; give --val once")
    if min(args.seeds, args.jobs) < 1 or args.resamples < 100:
        raise ValueError("--seeds and --jobs must be at least 1, and --resamples at least 100")
    with OutputFolder(args.output, "compare") as folder:
        folder.require_free(_REPORTS)
        logger.info("Reading %s", ", ".join([*args.data, *args.val]))
        return _compare(args, folder)


def _compare(args: Namespace, folder: OutputFolder) -> int:
    overrides = parse_overrides(args.settings)
    if args.data:
        runs = Runs(args, folder.path / "runs", overrides)
        overrides = {key: overrides[key] for key in ("MODEL.DEVICE",) if key in overrides}
        if status := runs.train(overrides, args.jobs):
            return status
        dataset, sources, cfg = runs.validation, runs.final_models(), None
    else:
        dataset = joined(read_val(args), "val")
        sources = dict(
            zip(_names(args.models), ([Path(model)] for model in args.models), strict=True)
        )
        cfg = load_config(args.config) if args.config else None
    if not dataset.objects():
        raise ValueError(f"{dataset.source} has no objects to score against")
    logger.info("Comparing %d models on %s", len(sources), dataset.source)
    cards = _cards(sources, cfg)
    dataset, caveats = images_to_score(dataset, cards, all_images=args.all_images)
    entries = load_entries(sources, dataset, overrides, cfg)
    dataset = common_task(entries, dataset)
    report = compare(entries, dataset, resamples=args.resamples)
    report["caveats"] += caveats + _other_training_data(cards)
    if args.data and args.jobs > 1:
        report["caveats"].append(
            f"Up to {args.jobs} runs shared the machine, which lengthens their training times."
        )
    logger.info("Writing the report")
    texts = to_json(report), tables.markdown(report), render_page(report, entries, dataset)
    for name, text in zip(_REPORTS, texts, strict=True):
        write_text(folder.draft / name, printable(text))
    folder.publish()
    print(tabulate(tables.summary_table(report), "firstrow", disable_numparse=True))
    print("\n".join(["", *tables.verdicts(report)[:1], *report["caveats"]]))
    logger.info("The full report is %s", folder.path / "report.html")
    return 0


def _cards(sources: dict[str, list[Path]], cfg: CfgNode | None) -> dict[str, ModelCard]:
    """For each model but the results files. ``cfg`` describes other tools' checkpoints."""
    models = {name: own[0] for name, own in sources.items() if own[0].suffix.lower() != ".json"}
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
    return (
        names
        if len(set(names)) == len(names)
        else [f"{name} ({i})" for i, name in enumerate(names, 1)]
    )
