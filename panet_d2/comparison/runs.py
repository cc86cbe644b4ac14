"""The training runs behind ``panet compare --data``."""

import functools
import logging
import math
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from ..config import as_config, choose, dump_config, flatten, load_config, parse_config, require
from ..evaluation.data_record import training_edits, validation_edits
from ..files import write_text
from ..messages import Failed, exit_status
from ..modeling.families import family_of
from ..modeling.variants import variants
from ..output_folder import OutputFolder
from ..plan.resolve import Request, resolve
from ..training.run_folder import RunFolder
from ..training.train import run_request

__all__ = ["Runs"]

logger = logging.getLogger(__name__)


class Runs:
    """A run for each variant and seed, with its config beside its folder.

    Runs that an earlier command began must have the same settings, images and labels.
    """

    def __init__(
        self, request: Request, path: Path, seeds: int, *, ablate: bool, fusions: bool
    ) -> None:
        self.path = path
        files = sorted(path.glob("*-seed*.yaml"))
        self._first = next(filter(None, (RunFolder(f.with_suffix("")).card() for f in files)), None)
        first_seed = max(request.load().SEED, 0)
        plan = resolve(request, earlier=self._first)  # Once, so that the variants cannot differ.
        if not (plan.splits and plan.splits.val):
            raise ValueError("There is no validation data to compare on; give --val")
        self._splits, self.validation = plan.splits, next(iter(plan.splits.val.values()))
        cfg, self.device = as_config(plan.cfg), plan.cfg.MODEL.DEVICE
        if not (cfg.TEST.EVAL_PERIOD or family_of(cfg).staged):
            choose(cfg, {"TEST.EVAL_PERIOD": math.ceil(cfg.SOLVER.MAX_ITER / 4)}, "For the curves")
        choose(cfg, {"SOLVER.CHECKPOINTS_KEPT": 1}, "For so many runs")
        require(cfg, {"SOLVER.PATIENCE": 0}, "So that all runs have one length")
        cfg.OUTPUT_DIR = ""
        # A config file cannot tell these from our defaults, such as SPEED.COMPILE False.
        chosen = (key for key in cfg.users_keys() if key.startswith(("SPEED.", "TEST.TILE.")))
        self._settings = {key: cfg.value(key) for key in chosen}
        self._folders: dict[str, list[Path]] = {}
        self._configs: dict[Path, str] = {}
        for name, variant in variants(cfg, ablate=ablate, fusions=fusions).items():
            stem = "-".join(re.findall("[a-z0-9]+", name.lower()))
            for seed in range(first_seed, first_seed + seeds):
                variant.SEED, folder = seed, path / f"{stem}-seed{seed}"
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
            RunFolder(folder).require_free(resume=True, for_command=True)
        with OutputFolder(self.path, "configs") as configs:
            configs.require_free(new)
            for name, text in new.items():
                write_text(configs.draft / name, text)
            configs.publish(keep=set(configs.entries()) - set(new))

    def train(self, jobs: int) -> None:
        """Train those that have not finished."""
        # Seed by seed, so that the pairs of a comparison that is cut short are whole.
        waiting = sorted(
            (folder for folder in self._configs if not (folder / "results.json").is_file()),
            key=lambda folder: int(folder.name.rpartition("seed")[2]),
        )
        logger.info("%d of the %d runs are still to train", len(waiting), len(self._configs))
        work = {
            folder: functools.partial(
                run_request,
                self._request_for(folder),
                resume=folder.exists(),
                split_like=self._first,
            )
            for folder in waiting
        }
        if jobs == 1:
            for number, folder in enumerate(waiting, start=1):
                logger.info("Run %d of %d: %s", number, len(waiting), folder.name)
                work[folder]()
            return
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            started = [pool.submit(_beside_others, run, jobs) for run in work.values()]
            try:
                if status := next(filter(None, (job.result() for job in started)), 0):
                    raise Failed(status)
            finally:
                pool.shutdown(cancel_futures=True)

    def _request_for(self, folder: Path) -> Request:
        settings = self._settings | {"MODEL.DEVICE": self.device, "OUTPUT_DIR": str(folder)}
        return Request(folder.with_suffix(".yaml"), settings, hold_out=False)

    def final_models(self) -> dict[str, list[Path]]:
        """The last weights, since the best ones were chosen on the validation images."""
        self._require_same_data()  # Each run read the data anew.
        return {
            name: [f / "model_final.pth" for f in folders]
            for name, folders in self._folders.items()
        }


def _changed(file: Path, text: str) -> list[str]:
    """The keys in which a config file differs from this config, however each is written."""
    before = dict(flatten(load_config(file)))
    return [key for key, value in flatten(parse_config(text, "config")) if before[key] != value]


def _beside_others(run: Callable[[], object], jobs: int) -> int:
    torch.set_num_threads(max((os.cpu_count() or 1) // jobs, 1))
    return exit_status(run)
