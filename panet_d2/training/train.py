"""``panet_d2.train``, which ``panet train`` and ``train_net.py`` call."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm

from ..config import on_gpu, parse_overrides, with_options
from ..data.sources import Paths, Sources
from ..evaluation.expected import unexpected_results
from ..fast import compile_if_it_pays
from ..inference.build import build_model
from ..messages import LOG, on_screen, run_log
from ..modeling.families import family_of
from ..plan.resolve import Request, resolve
from ..plan.schedule import TimeBudget
from ..weights.checkpoint import ModelCard, read_checkpoint
from .costs import measure_costs
from .distributed import launch
from .run_folder import RunFolder
from .staged import StagedTrainer
from .trainer import PANetTrainer

__all__ = ["run_request", "time_budget", "train"]

logger = logging.getLogger(__name__)


def train(
    data: Paths = (),
    val: Paths = (),
    *,
    output: str | os.PathLike | None = None,
    config: str | Path | CfgNode | None = None,
    model: str | None = None,
    size: str | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    start: str | os.PathLike | None = None,
    resume: bool = False,
    masks: Paths = (),
    val_masks: Paths = (),
    skip_bad_images: bool = False,
    settings: Mapping[str, Any] | Sequence[Any] = (),
    hold_out: bool = True,
    dry_run: bool = False,
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
) -> dict[str, Any]:
    """Train a model. The arguments are the options of ``panet train``; ``start`` is ``--from``.

    >>> run = panet_d2.train("my_data", output="run", size="small")
    >>> run["scores"]["segm"]["AP"]

    Args:
        output: the run folder. A config may name it instead, as ``OUTPUT_DIR``.
        settings: config keys and their values.
        hold_out: if no validation data is named, keep some of ``data`` for it.

    Returns:
        ``output``, ``steps``, the last validation's ``scores``, and ``best_step`` with its
        ``best_score``. With ``dry_run``, the plan: each setting, and where it came from.
    """
    options = Sources(data, val, masks, val_masks, skip_bad_images).settings()
    options |= {"OUTPUT_DIR": os.fspath(output)} if output else {}
    options |= {"MODEL.WEIGHTS": os.fspath(start)} if start else {}
    given = with_options(parse_overrides(settings), options)
    if not (config or "OUTPUT_DIR" in given or dry_run):
        raise ValueError("Name the folder for the run with --output")
    with on_screen():
        saved = Path(given.get("OUTPUT_DIR", ""), "config.yaml")
        if resume and not config and saved.is_file():
            logger.info("The run goes on with the model and the schedule in %s", saved)
            config, model, size, minutes, hold_out = saved, None, None, None, False
        budget = time_budget(minutes)
        hold_out = hold_out and "DATASETS.TRAIN" in given
        request = Request(config, given, model, size, epochs, budget, hold_out)
        cfg = request.load()
        folder = RunFolder(cfg.OUTPUT_DIR)
        if dry_run:
            plan = resolve(request, folder.last_checkpoint() if resume else None)
            build_model(plan.cfg, name_unused=True)
            return plan.describe()
        work = functools.partial(run_request, request, resume=resume)
        cuda, places = on_gpu(cfg), (num_gpus, num_machines, machine_rank)
        if summary := launch(work, cuda, *places, dist_url):
            return summary
        last = folder.last_checkpoint()  # On another machine than the first, there may be none.
        return _summary(folder, read_checkpoint(last).training or {}) if last else {}


def time_budget(minutes: float | None) -> TimeBudget | None:
    return None if minutes is None else TimeBudget(minutes, measure_costs)


class _StartLog(HookBase):
    """Starts ``log.txt``, once the folder is this run's."""

    def __init__(self, start: Callable[[Path], None]) -> None:
        self.start = start

    def before_train(self) -> None:
        folder = self.trainer.folder
        if comm.is_main_process():
            folder.output.add(LOG)
        self.start(folder.path / LOG)
        logging.getLogger("detectron2").info("Config:\n%s", self.trainer.cfg)
        logger.info("The full log is %s", folder.path / LOG)


def run_request(
    request: Request, *, resume: bool, split_like: ModelCard | None = None
) -> dict[str, Any]:
    """Resolve the plan and run it, in this process.

    Args:
        split_like: another run, whose holdout a new one should have too.
    """
    with on_screen(), run_log() as start_log:
        folder = RunFolder(request.load().OUTPUT_DIR)
        folder.require_free(resume, for_command=True)  # Before the data is read, which is slow.
        plan = resolve(request, folder.last_checkpoint() if resume else None, split_like)
        trainer = (StagedTrainer if family_of(plan.cfg).staged else PANetTrainer)(plan)
        trainer.resume_or_load(resume)
        # Not a setting of the plan, or every prediction from the checkpoint would compile too.
        steps = trainer.max_iter - trainer.start_iter
        compile_if_it_pays(trainer.step.bare_model, plan.cfg, steps=steps)
        trainer.register_hooks([_StartLog(start_log)])
        with unexpected_results(plan.cfg):
            trainer.train()
        summary = _summary(folder, trainer.state_dict())
        steps, best_step, note = summary["steps"], summary["best_step"], ""
        if best_step not in (0, steps):
            note = f"; the best was step {best_step}, which scored {summary['best_score']:.1f}"
        logger.info("Done after %d steps%s. The model is in %s", steps, note, folder.path)
        return summary


def _summary(folder: RunFolder, state: dict[str, Any]) -> dict[str, Any]:
    validation = state["validation"]
    return {
        "output": str(folder.path),
        "steps": state["steps_done"],
        "scores": validation["results"],
        "best_step": validation["best_step"],
        "best_score": validation["best"] if validation["best_step"] else None,
    }
