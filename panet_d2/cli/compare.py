"""``panet compare``."""

import functools
import logging
import multiprocessing
import os
import re
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from ..analysis.compare import Entry, common_task, compare, load_run
from ..analysis.variants import variants
from ..config import dump_config, flatten, load_config, parse_overrides
from ..data.dataset import Dataset
from ..data.splits import read_checked
from ..engine.fit import fit_to_data
from ..engine.recipe import prepare
from ..engine.run_folder import to_json
from ..files import write_text
from ..report import tables
from ..report.page import render_page
from . import console
from .train import data_overrides, train

__all__ = ["run"]

logger = logging.getLogger(__name__)


def run(args: Namespace) -> int:
    if bool(args.data) == bool(args.models) or (
        args.models and not (args.val and len(args.models) > 1)
    ):
        raise ValueError("Give --data to train the models, or two or more models and --val")
    if min(args.seeds, args.jobs) < 1 or args.resamples < 100:
        raise ValueError("--seeds and --jobs must be at least 1, and --resamples at least 100")
    output, overrides = Path(args.output), parse_overrides(args.settings)
    if args.data:
        local = {key: overrides[key] for key in ("MODEL.DEVICE",) if key in overrides}
        dataset, folders = _plan(args, output, overrides)
        if status := _train_all([f for own in folders.values() for f in own], local, args.jobs):
            return status
        # The last weights, since the best ones were chosen on these very images.
        sources = {
            name: [folder / "model_final.pth" for folder in own] for name, own in folders.items()
        }
        overrides, cfg = local, None
    else:
        dataset = read_checked(args.val, args.masks).part("val")
        sources = dict(
            zip(_names(args.models), ([Path(model)] for model in args.models), strict=True)
        )
        cfg = load_config(args.config) if args.config else None
    if not dataset.objects():
        raise ValueError(f"{dataset.source} has no objects to score against")
    entries = [
        Entry(name, [load_run(p, dataset, overrides, cfg) for p in own])
        for name, own in sources.items()
    ]
    dataset = common_task(entries, dataset)
    report = compare(entries, dataset, resamples=args.resamples)
    if args.data and args.jobs > 1:
        report["caveats"].append(
            f"Up to {args.jobs} runs shared the machine, which lengthens their training times."
        )
    output.mkdir(parents=True, exist_ok=True)
    write_text(output / "report.json", to_json(report))
    write_text(output / "report.md", tables.markdown(report))
    write_text(output / "report.html", render_page(report, entries, dataset))
    print(tabulate(tables.summary_table(report), "firstrow", disable_numparse=True))
    print("\n".join(["", *tables.verdicts(report)[:1], *report["caveats"]]))
    logger.info("The full report is %s", output / "report.html")
    return 0


def _names(paths: list[str]) -> list[str]:
    """Each path without the folders that all share; numbered if that leaves two alike."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    names = [path.relative_to(shared).as_posix() for path in whole]
    return (
        names
        if len(set(names)) == len(names)
        else [f"{name} ({i})" for i, name in enumerate(names, 1)]
    )


def _plan(
    args: Namespace, output: Path, overrides: dict[str, Any]
) -> tuple[Dataset, dict[str, list[Path]]]:
    """Write each run's config beside its folder. Returns the validation set and the folders."""
    settings = overrides | data_overrides(args, overrides)
    cfg, splits = prepare(args.config, settings, args.epochs, size=args.size, minutes=args.minutes)
    fit_to_data(cfg, splits, overrides)  # Once, so that the variants cannot differ in it.
    if not splits.val:
        raise ValueError("There is no validation data to compare on; give --val")
    cfg.TEST.EVAL_PERIOD = cfg.TEST.EVAL_PERIOD or -(-cfg.SOLVER.MAX_ITER // 4)
    cfg.SOLVER.CHECKPOINTS_KEPT, cfg.SOLVER.PATIENCE, cfg.OUTPUT_DIR = 1, 0, ""
    folders: dict[str, list[Path]] = {}
    files = {}
    for name, variant in variants(cfg, ablate=args.ablate, fusions=args.fusions).items():
        first_seed = max(variant.SEED, 0)
        for variant.SEED in range(first_seed, first_seed + args.seeds):
            folder = (
                output
                / "runs"
                / f"{'-'.join(re.findall(r'[a-z0-9]+', name.lower()))}-seed{variant.SEED}"
            )
            folders.setdefault(name, []).append(folder)
            file = folder.with_suffix(".yaml")
            files[file] = dump_config(variant)
            if (
                folder.exists()
                and file.is_file()
                and file.read_text(encoding="utf-8") != files[file]
            ):
                before = dict(flatten(load_config(file, {"MODEL.DEVICE": variant.MODEL.DEVICE})))
                changed = ", ".join(key for key, value in flatten(variant) if before[key] != value)
                raise ValueError(
                    f"{output} holds runs with another {changed}; choose another folder"
                )
    (output / "runs").mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        write_text(file, text)
    return next(iter(splits.val.values())), folders


def _train_one(folder: Path, overrides: dict[str, Any], jobs: int) -> int:
    work = functools.partial(
        train,
        folder.with_suffix(".yaml"),
        overrides | {"OUTPUT_DIR": str(folder)},
        resume=folder.exists(),
        quiet=True,
    )
    if jobs > 1:
        torch.set_num_threads(max((os.cpu_count() or 1) // jobs, 1))
    return console.run(work)


def _train_all(folders: list[Path], overrides: dict[str, Any], jobs: int) -> int:
    # Seed by seed, so that the pairs of a comparison that is cut short are whole.
    waiting = sorted(
        (f for f in folders if not (f / "results.json").is_file()),
        key=lambda f: int(f.name.rpartition("seed")[2]),
    )
    logger.info("%d of the %d runs are still to train", len(waiting), len(folders))
    if jobs > 1:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            started = [pool.submit(_train_one, folder, overrides, jobs) for folder in waiting]
            try:
                return next(filter(None, (job.result() for job in started)), 0)
            finally:
                pool.shutdown(cancel_futures=True)
    for number, folder in enumerate(waiting, start=1):
        logger.info("Run %d of %d: %s", number, len(waiting), folder.name)
        if status := _train_one(folder, overrides, 1):
            return status
    return 0
