"""``panet train``, and the training half of ``train_net.py``."""

import functools
import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from ..config import parse_overrides
from ..engine import recipe
from ..engine.distributed import launch
from ..engine.run_folder import RunFolder
from ..engine.staged import StagedTrainer
from ..engine.trainer import PANetTrainer
from ..modeling.families import family_of
from ..report.curves import plot_curves
from . import console

__all__ = ["data_overrides", "in_processes", "run", "train"]

logger = logging.getLogger(__name__)
_HOLDOUT = 0.15


class _Curves(HookBase):
    """Redraws ``curves.png`` after each validation, and at the end."""

    drawn = 0

    def before_step(self) -> None:
        if self.drawn < self.trainer.validation.state["step"]:
            self.after_train()

    def after_train(self) -> None:
        self.drawn = self.trainer.steps_done
        if comm.is_main_process() and (metrics := self.trainer.folder.metrics()):
            plot_curves(metrics, self.trainer.folder.path / "curves.png")


def data_overrides(args: Namespace, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that ``--data``, ``--val`` and ``--masks`` stand for."""
    settings: dict[str, Any] = {}
    if args.data:
        settings["DATASETS.TRAIN"] = (args.data,)
    if args.val:
        settings["DATASETS.TEST"] = (args.val,)
    elif args.data and "DATASETS.TEST" not in given:
        settings |= {
            "DATASETS.TEST": (),
            "DATASETS.HOLDOUT": given.get("DATASETS.HOLDOUT", _HOLDOUT),
        }
    return settings | ({"DATASETS.MASKS": args.masks} if args.masks else {})


def run(args: Namespace) -> int:
    given = parse_overrides(args.settings)
    overrides = given | data_overrides(args, given) | {"OUTPUT_DIR": args.output}
    if args.start:
        overrides["MODEL.WEIGHTS"] = args.start
    config, saved = args.config, Path(args.output, "config.yaml")
    if args.resume and not config and saved.is_file():
        config = saved
        for key in () if args.val else {"DATASETS.TEST", "DATASETS.HOLDOUT"} - set(given):
            overrides.pop(key, None)
    work = functools.partial(
        train,
        config,
        overrides,
        resume=args.resume,
        epochs=args.epochs,
        # The saved config holds what these chose.
        model=None if config == saved else args.model,
        size=None if config == saved else args.size,
        minutes=None if config == saved else args.minutes,
    )
    return in_processes(work, args, config, overrides)


def in_processes(work: Callable[[], Any], args: Namespace, config: Any, overrides: dict) -> int:
    """Run ``work`` on every process that the arguments ask for."""
    cfg = recipe.starting_config(config, overrides)
    return launch(
        functools.partial(console.run, work),
        cuda=cfg.MODEL.DEVICE.startswith("cuda"),
        processes=args.num_gpus,
        machines=args.num_machines,
        machine_rank=args.machine_rank,
        url=args.dist_url,
    )


def train(
    config: str | Path | None,
    overrides: dict[str, Any],
    *,
    resume: bool,
    epochs: float | None = None,
    model: str | None = None,
    size: str | None = None,
    minutes: float | None = None,
    quiet: bool = False,
) -> None:
    """Train from a config, or with none, from a recipe chosen for the hardware and the data."""
    if not resume:  # Before the data is read, which can take a minute.
        RunFolder(recipe.starting_config(config, overrides).OUTPUT_DIR).require_unused()
    cfg, splits = recipe.prepare(config, overrides, epochs, model, size=size, minutes=minutes)
    trainer = (StagedTrainer if family_of(cfg).staged else PANetTrainer)(
        cfg, splits, explicit=overrides
    )
    trainer.resume_or_load(resume)
    trainer.register_hooks([_Curves()])
    folder = trainer.folder.path
    console.log_to(folder)
    logging.getLogger("detectron2").info("Model:\n%s\nConfig:\n%s", trainer.model, trainer.cfg)
    logger.info("Settings are saved as %s, and the full log as log.txt", folder / "config.yaml")
    results = trainer.train()
    if comm.is_main_process() and not quiet:
        for title, scores in ({"": results} if len(splits.val) == 1 else results).items():
            print(title, end="\n" * bool(title))
            console.print_scores(scores)
        state = trainer.validation.state
        best = state["best_step"] not in (0, trainer.steps_done)
        note = (
            f"; the best was step {state['best_step']}, which scored {state['best']:.1f}"
            if best
            else ""
        )
        logger.info("Done after %d steps%s. The model is in %s", trainer.steps_done, note, folder)
