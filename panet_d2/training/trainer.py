"""The trainer behind the commands, and a base class in the place of ``DefaultTrainer``."""

import dataclasses
import inspect
import logging
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase, TrainerBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from detectron2.utils.logger import setup_logger
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compat import quiet_iopath
from ..data.dataset import Dataset
from ..evaluation.data_record import validation_sets
from ..evaluation.evaluate import training_classes
from ..inference.build import build_model, card_for, other_packages
from ..messages import on_screen
from ..modeling.families import find_family
from ..plan.fit import follow_amp_switch
from ..plan.plan import Plan, read_start
from ..plan.project import plan_for_trainer, project_config, readable_splits
from ..plan.resuming import changed_settings, data_edits, warn_of_seen_images
from ..weights.load import load_exactly, load_for_training
from .batches import TrainingBatches
from .checkpointer import RunCheckpointer
from .hooks import Rate, Saving, Scoring, Writing
from .loop import TrainingLoop
from .optimizer import build_lr_scheduler, build_optimizer
from .run_folder import RunFolder
from .state import load_state, state_of
from .step import TrainingStep
from .validation import Validation, score_sets

__all__ = ["PANetTrainer"]

logger = logging.getLogger(__name__)


class PANetTrainer(TrainingLoop):
    """A ``DefaultTrainer`` that is faster, takes data of any format, and does not lose a run.

    Every method that a project overrides on the stock class can be overridden here.

    Args:
        cfg: a config, or the plan that a command has resolved.
    """

    def __init__(self, cfg: CfgNode | Plan) -> None:
        # The stock constructor cannot wrap a CPU model for several processes.
        TrainerBase.__init__(self)
        quiet_iopath()
        if isinstance(cfg, Plan):
            self.plan, self.cfg, self.for_command = cfg, cfg.cfg, True
        else:
            if not logging.getLogger("detectron2").isEnabledFor(logging.INFO):
                setup_logger()
            self.cfg = self.auto_scale_workers(cfg, comm.get_world_size())
            last = RunFolder(cfg.OUTPUT_DIR).last_checkpoint()
            last = last if last and last.is_file() else None
            with on_screen():
                own_loader = self.overrides("build_train_loader")
                self.plan = plan_for_trainer(self.cfg, last, own_loader=own_loader)
        self._check_plan()
        settled, splits = self.plan.cfg, self.plan.splits
        self.card, self.max_iter = dataclasses.replace(self.plan.card), settled.SOLVER.MAX_ITER
        self.folder = RunFolder(settled.OUTPUT_DIR)
        self.datasets = splits.val if splits else self._readable_test_sets()
        self.validation, self.data_edits = Validation(), list[str]()

        if settled.SEED >= 0:
            torch.manual_seed(settled.SEED + comm.get_rank())
        if settled.CUDNN_BENCHMARK:
            torch.backends.cudnn.benchmark = True
        model = self.build_model(self.cfg)
        optimizer = self.build_optimizer(self.cfg, model)
        if splits and not self.overrides("build_train_loader"):
            loader: Iterable = TrainingBatches(settled, splits.learnt_from)
        else:
            loader = self.build_train_loader(self.cfg)
        if comm.get_world_size() > 1:
            model = DistributedDataParallel(model, broadcast_buffers=False)
        self._trainer = self.step = TrainingStep(settled, model, optimizer, loader)
        # A project's build_model may have loaded weights, which train() must then leave alone.
        self._as_built = None if self.overrides("build_model") else _fingerprint(model)
        self.scheduler = self.build_lr_scheduler(self.cfg, optimizer)
        self.checkpointer = RunCheckpointer(self)
        self.register_hooks(self.build_hooks())

    def _check_plan(self) -> None:
        if (family := find_family(self.plan.cfg)) and family.staged:
            raise ValueError(f"A {family.name} model trains in stages: use panet_d2.StagedTrainer")
        datasets = self.plan.cfg.DATASETS
        own_scoring = self.overrides("build_evaluator", "build_test_loader")
        if own_scoring and datasets.HOLDOUT and not datasets.TEST:
            raise ValueError(
                "Your evaluator and test loader get the sets of DATASETS.TEST, so nothing would "
                "score DATASETS.HOLDOUT. Name a test set, or set DATASETS.HOLDOUT 0"
            )

    def register_hooks(self, hooks: list[HookBase | None]) -> None:
        self._require_plan()
        super().register_hooks(hooks)

    def _require_plan(self) -> None:
        if not hasattr(self, "plan"):
            raise TypeError(
                f"{type(self).__name__}.__init__ must call super().__init__(cfg), which "
                "PANetTrainer needs. Build your own parts in build_model, build_optimizer and so on"
            )

    def _readable_test_sets(self) -> dict[str, Dataset]:
        """For a project with its own loader and no evaluator."""
        if self.scores_itself():
            return {}
        try:
            return validation_sets(self.plan.cfg, None)
        except ValueError as error:
            logger.warning("There will be no validation without a build_evaluator. %s", error)
            return {}

    @classmethod
    def overrides(cls, *methods: str) -> bool:
        """Whether a subclass has its own version of any of these."""
        find = inspect.getattr_static
        return any(find(cls, name) is not find(PANetTrainer, name) for name in methods)

    def scores_itself(self) -> bool:
        overridden = self.overrides("test", "build_evaluator", "build_test_loader")
        return overridden or not find_family(self.plan.cfg)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        model = build_model(cfg, name_unused=True)
        logging.getLogger("detectron2").info("Model:\n%s", model)
        return model

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(project_config(cfg), model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        return build_lr_scheduler(project_config(cfg), optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable:
        complete = project_config(cfg)
        splits = readable_splits(complete, RunFolder(cfg.OUTPUT_DIR).card())
        if not splits:
            return super().build_train_loader(cfg)
        if complete.SEED < 0:
            complete.SEED = int(comm.shared_random_seed())
        return TrainingBatches(complete, splits.learnt_from)

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        """As on the stock class. With no evaluator, it gives the scores of ``panet eval``."""
        overridden = evaluators is not None or cls.overrides("build_evaluator", "build_test_loader")
        if overridden or not find_family(cfg):
            return super().test(cfg, model, evaluators)
        complete = project_config(cfg)
        follow_amp_switch(complete)
        with on_screen():
            datasets = validation_sets(complete, RunFolder(cfg.OUTPUT_DIR).card())
            card = card_for(complete, training_classes(complete))
            return score_sets(model, card, datasets)[0] if datasets else {}

    def build_hooks(self) -> list[HookBase | None]:
        self._require_plan()
        return [
            hooks.IterationTimer(),
            Rate(),
            Scoring(self.cfg.TEST.EVAL_PERIOD, self.cfg.SOLVER.CHECKPOINT_PERIOD),
            Saving(self.checkpointer, self.cfg.SOLVER.CHECKPOINT_PERIOD),
            Writing(),
        ]

    def build_writers(self) -> list[EventWriter]:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        return super().build_writers()

    def resume_or_load(self, resume: bool = True) -> None:
        """Continue the run in ``OUTPUT_DIR`` if asked and able; else load ``MODEL.WEIGHTS``."""
        with on_screen():
            if resume and (last := self.folder.last_checkpoint()):
                self._resume(str(last))
                return
            if resume:
                message = "%s has no checkpoint to resume, so training starts at step 0"
                logger.warning(message, self.folder.path)
            self.checkpointer.load(self.cfg.MODEL.WEIGHTS, checkpointables=[])
            if steps := self.ramp_steps_left():
                message = "The model starts as its source was; PANet's parts come in over %d steps"
                logger.info(message, steps)

    def _resume(self, path: str) -> None:
        earlier, splits = self.plan.start.run_card, self.plan.splits
        changes = changed_settings(earlier, self.card) if earlier else []
        self.data_edits = data_edits(earlier, splits) if earlier and splits else []
        self.checkpointer.load(path)
        if not self.resumed:
            raise ValueError(f"{path} has no training state; start from it with MODEL.WEIGHTS")
        if earlier and earlier.data:
            other_data = any(edit.startswith("validation") for edit in self.data_edits)
        else:
            other_data = "DATASETS.TEST" in changes
        if other_data:
            logger.warning("Scores on other data do not compare, so the best one is forgotten")
            self.validation = Validation(project_keeps_best=self.validation.project_keeps_best)
        logger.info(
            "Resuming from %s, with %d of %d steps done", path, self.steps_done, self.max_iter
        )

    def load_weights(self, name: str, *, exactly: bool) -> bool:
        """Returns False for a model that we do not know, which detectron2 must load."""
        self._as_built, checkpoint = None, self.plan.start.release()
        if not (checkpoint and checkpoint.path == name):
            checkpoint = read_start(self.plan.cfg, name)
        if not checkpoint:
            return not name
        model = self.step.bare_model
        if exactly:
            load_exactly(model, checkpoint)
            return True
        try:
            load_for_training(model, checkpoint, self.card)
        except ValueError as error:
            # No pretrained file can hold the layers that a project has added to a backbone.
            if self.for_command or not other_packages(getattr(model, "backbone", model)):
                raise
            logger.warning("%s\nThe backbone is your own, so what fits is loaded", error)
            return False
        if self.plan.splits:
            warn_of_seen_images(checkpoint, self.plan.splits)
        return True

    def train(self) -> dict[str, Any]:
        """Train to the end, and return the last validation's results."""
        # Without this, a forgotten call would train from random weights.
        if self._as_built == _fingerprint(self.model):
            self.resume_or_load(resume=False)
        return super().train()

    def state_dict(self) -> dict[str, Any]:
        return state_of(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        load_state(self, state_dict)
        self.resumed, self._as_built = True, None


@torch.no_grad()
def _fingerprint(model: nn.Module) -> str:
    """Changes if a project loads weights by itself."""
    return repr([float(parameter.sum()) for parameter in model.parameters()])
