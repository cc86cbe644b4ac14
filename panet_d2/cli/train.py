"""``panet train``, and the training half of ``train_net.py``."""

import functools
import logging
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.engine import HookBase
from detectron2.utils import comm

from ..config import default_config, load_config, parse_overrides
from ..data.splits import read_splits
from ..engine import recipe
from ..engine.build import settle
from ..engine.distributed import launch
from ..engine.run_folder import RunFolder
from ..engine.trainer import PANetTrainer
from ..report.curves import plot_curves
from . import console

__all__ = ["in_processes", "run", "train"]

logger = logging.getLogger(__name__)
_HOLDOUT = 0.15
_VALIDATIONS = 5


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


def run(args: Namespace) -> int:
    overrides = {"OUTPUT_DIR": args.output, **parse_overrides(args.settings)}
    if args.data:
        overrides |= {"DATASETS.TRAIN": (args.data,), "DATASETS.TEST": ()}
        if not args.val:
            overrides.setdefault("DATASETS.HOLDOUT", _HOLDOUT)
    if args.val:
        overrides["DATASETS.TEST"] = (args.val,)
    if args.masks:
        overrides["DATASETS.MASKS"] = args.masks
    if args.start:
        overrides["MODEL.WEIGHTS"] = args.start
    config, saved = args.config, Path(args.output, "config.yaml")
    if args.resume and not config and saved.is_file():
        config = saved
        if not args.val:
            overrides.pop("DATASETS.TEST", None)
            overrides.pop("DATASETS.HOLDOUT", None)
    work = functools.partial(train, config, overrides, resume=args.resume, epochs=args.epochs)
    return in_processes(work, args, config, overrides)


def in_processes(work: Callable[[], Any], args: Namespace, config: Any, overrides: dict) -> int:
    """Run ``work`` on every process that the arguments ask for."""
    cfg = load_config(config or recipe.base_config("cpu"), overrides)
    return launch(
        functools.partial(console.run, work),
        cuda=cfg.MODEL.DEVICE.startswith("cuda"),
        processes=args.num_gpus,
        machines=args.num_machines,
        machine_rank=args.machine_rank,
        url=args.dist_url,
    )


def _make_paths_absolute(cfg: CfgNode) -> None:
    """So that the saved config works from any folder."""

    def absolute(name: str) -> str:
        return (
            os.path.abspath(name) if name not in DatasetCatalog and os.path.exists(name) else name
        )

    data = cfg.DATASETS
    data.TRAIN, data.TEST = tuple(map(absolute, data.TRAIN)), tuple(map(absolute, data.TEST))
    data.MASKS, cfg.MODEL.WEIGHTS = absolute(data.MASKS), absolute(cfg.MODEL.WEIGHTS)


def train(
    config: str | Path | None,
    overrides: dict[str, Any],
    *,
    resume: bool,
    epochs: float | None = None,
) -> None:
    """Train from a config, or with none, from a recipe chosen for the hardware and the data."""
    device = overrides.get("MODEL.DEVICE", default_config().MODEL.DEVICE)
    name = config or recipe.base_config(device)
    cfg = load_config(name, overrides)
    recipe_batch = load_config(
        name, {k: v for k, v in overrides.items() if k[:1].islower()}
    ).SOLVER.IMS_PER_BATCH
    _make_paths_absolute(cfg)
    if not resume:
        RunFolder(cfg.OUTPUT_DIR).require_unused()
    splits = read_splits(cfg)
    held = sum(len(dataset.records) for dataset in splits.val.values())
    counts = len(splits.train.records), len(splits.train.objects()), len(splits.train.classes), held
    logger.info("Training on %d images, %d objects, %d classes; validating on %d images", *counts)
    if not config:
        logger.info("Model for this hardware (%s): %s", device, name)
        shares = comm.get_world_size() * cfg.SOLVER.ACCUMULATION_STEPS
        batch = {
            "SOLVER.IMS_PER_BATCH": max(recipe_batch * comm.get_world_size() // shares, 1) * shares
        }
        settle(cfg, batch, "For these processes", overrides)
    recipe.follow_batch(cfg, recipe_batch, overrides)
    if not config:
        inherited = (
            recipe.inherit(cfg, splits.train, overrides) if "MODEL.WEIGHTS" in overrides else []
        )
        recipe.choose_recipe(cfg, splits.train, [*overrides, *inherited])
    if epochs is not None:
        recipe.set_epochs(cfg, epochs, splits.train, overrides)
    if not config:
        period = max(-(-cfg.SOLVER.MAX_ITER // _VALIDATIONS), 100)
        settle(cfg, {"TEST.EVAL_PERIOD": period}, "Validation", overrides)

    trainer = PANetTrainer(cfg, splits, explicit=overrides)
    trainer.resume_or_load(resume)
    trainer.register_hooks([_Curves()])
    folder = trainer.folder.path
    console.log_to(folder)
    logging.getLogger("detectron2").info("Model:\n%s\nConfig:\n%s", trainer.model, trainer.cfg)
    logger.info("Settings are saved as %s, and the full log as log.txt", folder / "config.yaml")
    results = trainer.train()
    if comm.is_main_process():
        for title, scores in ({"": results} if "bbox" in results else results).items():
            print(title, end="\n" * bool(title))
            console.print_scores(scores)
        state = trainer.validation.state
        best = state["best_step"] not in (0, trainer.steps_done)
        note = (
            f"; the best was step {state['best_step']}, with AP {state['best']:.1f}" if best else ""
        )
        logger.info("Done after %d steps%s. The model is in %s", trainer.steps_done, note, folder)
