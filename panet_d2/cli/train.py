"""``panet train``, and the training half of ``train_net.py``."""

import functools
import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from ..config import load_config, parse_overrides
from ..evaluation.data_record import holdout_of
from ..modeling.families import family_of
from ..plan import recipe
from ..training.curves import plot_curves
from ..training.distributed import launch
from ..training.run_folder import LOG, RunFolder
from ..training.staged import StagedTrainer
from ..training.trainer import PANetTrainer
from ..weights.checkpoint import ModelCard
from . import console
from .data_flags import HOLDOUT, data_settings

__all__ = ["in_processes", "require_free", "run", "train"]

logger = logging.getLogger(__name__)
_CURVES = "curves.png"


class _Curves(HookBase):
    """Redraws ``curves.png`` after each validation, and at the end."""

    drawn = 0

    def before_step(self) -> None:
        if self.drawn < self.trainer.validation.state["step"]:
            self.after_train()

    def after_train(self) -> None:
        self.drawn = self.trainer.steps_done
        if comm.is_main_process() and (metrics := self.trainer.folder.metrics()):
            plot_curves(metrics, self.trainer.folder.output.add(_CURVES))


class _LogFile(HookBase):
    """Starts ``log.txt``, once the folder is this run's."""

    def before_train(self) -> None:
        trainer = self.trainer
        if comm.is_main_process():
            trainer.folder.output.add(LOG)
        console.log_to(trainer.folder.path / LOG)
        logging.getLogger("detectron2").info("Model:\n%s\nConfig:\n%s", trainer.model, trainer.cfg)
        logger.info("The full log is %s", trainer.folder.path / LOG)


def run(args: Namespace) -> int:
    given, saved = parse_overrides(args.settings), Path(args.output, "config.yaml")
    holdout = HOLDOUT
    if args.resume and saved.is_file() and RunFolder(args.output).last_checkpoint():
        holdout = load_config(saved, known_keys_only=True).DATASETS.HOLDOUT
    overrides = given | data_settings(args, given, holdout) | {"OUTPUT_DIR": args.output}
    if args.start:
        overrides["MODEL.WEIGHTS"] = args.start
    config = args.config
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


def require_free(folder: RunFolder, resume: bool) -> None:
    folder.require_free(resume, ["config.yaml", LOG, _CURVES])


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
    split_like: ModelCard | None = None,
) -> None:
    """Train from a config, or with none, from a recipe chosen for the hardware and the data.

    Args:
        split_like: another run, whose holdout a new one should have too.
    """
    folder = RunFolder(recipe.starting_config(config, overrides).OUTPUT_DIR)
    require_free(folder, resume)  # Before the data is read, which can take a minute.
    cut = holdout_of(folder.card() or split_like)
    cfg, splits = recipe.prepare(
        config, overrides, epochs, model, size=size, minutes=minutes, cut=cut
    )
    trainer = (StagedTrainer if family_of(cfg).staged else PANetTrainer)(
        cfg, splits, explicit=overrides
    )
    trainer.resume_or_load(resume)
    trainer.register_hooks([_LogFile(), _Curves()])
    results = trainer.train()
    if comm.is_main_process() and not quiet:
        console.print_each({"": results} if len(splits.val) == 1 else results)
        state = trainer.validation.state
        best = state["best_step"] not in (0, trainer.steps_done)
        note = (
            f"; the best was step {state['best_step']}, which scored {state['best']:.1f}"
            if best
            else ""
        )
        logger.info(
            "Done after %d steps%s. The model is in %s", trainer.steps_done, note, folder.path
        )
