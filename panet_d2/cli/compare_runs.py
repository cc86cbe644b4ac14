"""The training runs behind ``panet compare --data``."""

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

from ..config import dump_config, flatten, load_config, parse_config
from ..evaluation.data_record import holdout_of, training_edits, validation_edits
from ..files import write_text
from ..modeling.variants import variants
from ..output_folder import OutputFolder
from ..plan.fit import fit_to_data
from ..plan.recipe import prepare
from ..training.run_folder import RunFolder
from ..weights.checkpoint import ModelCard
from . import console
from .data_flags import data_settings
from .train import require_free, train

__all__ = ["Runs"]

logger = logging.getLogger(__name__)


class Runs:
    """A run for each variant and seed, with its config beside its folder.

    Runs that an earlier command began must have the same settings, images and labels.
    """

    def __init__(self, args: Namespace, path: Path, overrides: dict[str, Any]) -> None:
        self.path = path
        begun = (
            RunFolder(file.with_suffix("")).card() for file in sorted(path.glob("*-seed*.yaml"))
        )
        self._first = next(filter(None, begun), None)
        settings = overrides | data_settings(args, overrides)
        cfg, self._splits = prepare(
            args.config,
            settings,
            args.epochs,
            size=args.size,
            minutes=args.minutes,
            cut=holdout_of(self._first),
        )
        fit_to_data(cfg, self._splits, overrides)  # Once, so that the variants cannot differ in it.
        if not self._splits.val:
            raise ValueError("There is no validation data to compare on; give --val")
        self.validation = next(iter(self._splits.val.values()))
        cfg.TEST.EVAL_PERIOD = cfg.TEST.EVAL_PERIOD or -(-cfg.SOLVER.MAX_ITER // 4)
        cfg.SOLVER.CHECKPOINTS_KEPT, cfg.SOLVER.PATIENCE, cfg.OUTPUT_DIR = 1, 0, ""
        self._folders: dict[str, list[Path]] = {}
        self._configs: dict[Path, str] = {}
        for name, variant in variants(cfg, ablate=args.ablate, fusions=args.fusions).items():
            first_seed, stem = max(variant.SEED, 0), "-".join(re.findall("[a-z0-9]+", name.lower()))
            for variant.SEED in range(first_seed, first_seed + args.seeds):
                folder = path / f"{stem}-seed{variant.SEED}"
                self._folders.setdefault(name, []).append(folder)
                self._configs[folder] = dump_config(variant)
        self._require_same_data()
        self._write_configs()

    def _require_same_data(self) -> None:
        for folder in self._configs:
            card = RunFolder(folder).card()
            if card and card.data:
                edits = training_edits(card.data, self._splits.train)
                if edits := edits + validation_edits(card.data, self._splits.val):
                    raise ValueError(
                        f"{folder} was trained on other data, so the runs would not compare: "
                        f"{'; '.join(edits)}. Restore the data, or choose another folder"
                    )

    def _write_configs(self) -> None:
        new = {}
        for folder, text in self._configs.items():
            file = folder.with_suffix(".yaml")
            changed = _changed(file, text) if file.is_file() else []
            if changed and folder.exists():
                raise ValueError(
                    f"{self.path.parent} holds runs with another {', '.join(changed)}; "
                    "choose another folder"
                )
            if changed or not file.is_file():
                new[file.name] = text
            require_free(RunFolder(folder), resume=True)
        with OutputFolder(self.path, "configs") as configs:
            configs.require_free(new)
            for name, text in new.items():
                write_text(configs.draft / name, text)
            configs.publish(keep=set(configs.entries()) - set(new))

    def train(self, overrides: dict[str, Any], jobs: int) -> int:
        """Train those that have not finished, and return an exit status."""
        # Seed by seed, so that the pairs of a comparison that is cut short are whole.
        waiting = sorted(
            (folder for folder in self._configs if not (folder / "results.json").is_file()),
            key=lambda folder: int(folder.name.rpartition("seed")[2]),
        )
        logger.info("%d of the %d runs are still to train", len(waiting), len(self._configs))
        work = functools.partial(_train_one, overrides=overrides, jobs=jobs, first=self._first)
        if jobs > 1:
            with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
                started = [pool.submit(work, folder) for folder in waiting]
                try:
                    return next(filter(None, (job.result() for job in started)), 0)
                finally:
                    pool.shutdown(cancel_futures=True)
        for number, folder in enumerate(waiting, start=1):
            logger.info("Run %d of %d: %s", number, len(waiting), folder.name)
            if status := work(folder):
                return status
        return 0

    def final_models(self) -> dict[str, list[Path]]:
        """The last weights, since the best ones were chosen on the validation images."""
        self._require_same_data()  # Each run read the data anew.
        return {name: [f / "model_final.pth" for f in own] for name, own in self._folders.items()}


def _changed(file: Path, text: str) -> list[str]:
    """The keys in which a config file differs from this config, however each is written."""
    before = dict(flatten(load_config(file)))
    return [key for key, value in flatten(parse_config(text, "config")) if before[key] != value]


def _train_one(folder: Path, overrides: dict[str, Any], jobs: int, first: ModelCard | None) -> int:
    work = functools.partial(
        train,
        folder.with_suffix(".yaml"),
        overrides | {"OUTPUT_DIR": str(folder)},
        resume=folder.exists(),
        quiet=True,
        split_like=first,
    )
    if jobs > 1:
        torch.set_num_threads(max((os.cpu_count() or 1) // jobs, 1))
    return console.run(work)
