"""The trainer behind ``panet train`` and ``train_net.py``."""

import logging
import secrets
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, instantiate
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.solver import LRMultiplier
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..compat import quiet_iopath
from ..config.lazy import lazy_of
from ..data.loader import training_loader
from ..data.splits import Splits, read_splits
from ..evaluation.data_record import holdout_of, record_data
from ..evaluation.loop import Cancelled
from ..inference.build import build_model, settle
from ..layers.ramp import ramps_in
from ..modeling.families import family_of
from ..plan.fit import check_trainable, fit_to_data
from ..signals import Interrupted
from ..weights.checkpoint import Checkpoint, ModelCard, read_checkpoint
from ..weights.load import load_exactly, load_for_training
from ..weights.settings import input_settings, is_detector, source_settings
from .hooks import LossLog, StopSignals, Validation
from .resuming import changed_settings, data_edits, warn_of_seen_images
from .run_folder import RunFolder, to_json
from .step import TrainingStep, build_optimizer, poly_schedule

__all__ = ["Interrupted", "PANetTrainer"]

logger = logging.getLogger(__name__)
_LOG_PERIOD = 10


class PANetTrainer(DefaultTrainer):
    """A ``DefaultTrainer`` that takes data of any format and does not lose a run.

    Args:
        splits: the data, if it has been read already.
        explicit: config keys that the user set, which are not adapted to the data or the weights.
    """

    def __init__(self, cfg: CfgNode, splits: Splits | None = None, explicit: Collection[str] = ()):
        # The stock constructor cannot wrap a CPU model for several processes.
        TrainerBase.__init__(self)
        cfg = self.auto_scale_workers(cfg, comm.get_world_size()).clone()
        cfg.defrost()
        quiet_iopath()
        check_trainable(cfg)
        if family_of(cfg).staged and type(self) is PANetTrainer:
            raise ValueError("Classic R-CNN trains in stages: use panet_d2.StagedTrainer")
        self.folder = RunFolder(cfg.OUTPUT_DIR)
        last = self.folder.last_checkpoint()
        source = last or cfg.MODEL.WEIGHTS
        self._start: Checkpoint | None = self.read_start(str(source)) if source else None
        started = self._start.card if self._start else None
        earlier = started if last else None
        splits = splits or read_splits(cfg, cut=holdout_of(earlier))
        self.splits = splits.as_task(semantic=family_of(cfg).semantic)
        if self._start:
            # A run that began from a detector took over its structure, and so must its resumption.
            inherits = not last or bool(self._start.training and self._start.training["inherited"])
            suit = source_settings if inherits and not lazy_of(cfg) else input_settings
            settle(cfg, suit(cfg, self._start), "To suit the weights", explicit)
        self._inherited = bool(self._start and inherits and is_detector(self._start))
        fit_to_data(cfg, self.splits, explicit)
        if cfg.SEED < 0:
            cfg.SEED = earlier.cfg.SEED if earlier else comm.all_gather(secrets.randbits(31))[0]
        cfg.freeze()
        train = self.splits.train
        self.cfg, self.max_iter = cfg, cfg.SOLVER.MAX_ITER
        self.card = ModelCard(
            cfg, train.classes, train.class_ids, train.metadata.get("keypoint_names", [])
        )
        self.card.data = record_data(self.splits, started.data if started else None)
        self.data_edits: list[str] = []  # since the checkpoint that the run resumes from
        self.steps_done = self._saved_step = 0
        self.seconds = 0.0  # spent on training steps
        self.losses: dict[str, Tensor] = {}
        self._loaded = False

        torch.manual_seed(cfg.SEED)
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        model = self.build_model(cfg)
        optimizer = self.build_optimizer(cfg, model)
        if comm.get_world_size() > 1:
            model = DistributedDataParallel(model, broadcast_buffers=False)
        self._trainer = self.step = TrainingStep(cfg, model, optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.validation = Validation(self.splits.val)
        self.signals, self.loss_log = StopSignals(), LossLog(self.build_writers)
        self.register_hooks(self.build_hooks())

    def read_start(self, source: str) -> Checkpoint:
        return read_checkpoint(source)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        return build_model(cfg)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        if lazy := lazy_of(cfg):
            return LRMultiplier(optimizer, instantiate(lazy.lr_multiplier), cfg.SOLVER.MAX_ITER)
        if cfg.SOLVER.LR_SCHEDULER_NAME == "WarmupPolyLR":
            return poly_schedule(cfg, optimizer)
        return super().build_lr_scheduler(cfg, optimizer)

    def build_train_loader(self, cfg: CfgNode) -> Any:
        return training_loader(cfg, self.splits.train, self.steps_done)

    def build_hooks(self) -> list[HookBase]:
        return [hooks.IterationTimer(), hooks.LRScheduler(), self.loss_log, self.signals]

    def resume_or_load(self, resume: bool = True) -> None:
        """Continue the run in ``OUTPUT_DIR`` if asked and able; else load ``MODEL.WEIGHTS``."""
        start, self._start, self._loaded = self._start, None, True
        self.folder.require_free(resume)
        if start and self.folder.last_checkpoint():
            self._resume(start)
            return
        if resume:
            logger.warning(
                "%s has no checkpoint to resume, so training starts at step 0", self.folder.path
            )
        if start:
            load_for_training(self.step.bare_model, start, self.card.classes)
            warn_of_seen_images(start, self.splits)
        if steps := self.ramp_steps_left():
            logger.info(
                "The model starts as its source was; PANet's parts come in over %d steps", steps
            )

    def ramp_steps_left(self) -> int:
        return max((round(r.steps * (1 - r.share)) for r in ramps_in(self.model)), default=0)

    def _resume(self, checkpoint: Checkpoint) -> None:
        card, state = checkpoint.card, checkpoint.training
        if not (card and state):
            raise ValueError(
                f"{checkpoint.path} has no training state; start from it with MODEL.WEIGHTS"
            )
        changes = changed_settings(card, self.card)
        self.data_edits = data_edits(card, self.splits)
        load_exactly(self.step.bare_model, checkpoint)
        self.step.load_state_dict(state["step"])
        self.start_iter = self.steps_done = self._saved_step = state["steps_done"]
        self.seconds, self.validation.state = state["seconds"], state["validation"]
        edited = any(edit.startswith("validation") for edit in self.data_edits)
        if edited if card.data else "DATASETS.TEST" in changes:
            logger.warning("Scores on other data do not compare, so the best one is forgotten")
            self.validation = Validation(self.splits.val)
        if self.steps_done < self.max_iter:
            self.scheduler.last_epoch = self.steps_done
            for group, rate in zip(
                self.optimizer.param_groups, self.scheduler.get_lr(), strict=True
            ):
                group["lr"] = rate
        logger.info(
            "Resuming from %s, with %d of %d steps done",
            checkpoint.path,
            self.steps_done,
            self.max_iter,
        )

    @property
    def finished(self) -> bool:
        return (
            self.steps_done >= self.max_iter
            or 0 < self.cfg.SOLVER.PATIENCE <= self.validation.state["stale"]
        )

    def train(self) -> dict[str, Any]:
        """Train to the end, and return the last validation's results."""
        if not self._loaded:
            self.resume_or_load(resume=False)
        comm.synchronize()
        main = comm.is_main_process()
        with self.folder.opened(self.card, self.steps_done) if main else nullcontext():
            self._train()
        return self.validation.state["results"]

    def _train(self) -> None:
        self.data_loader = self.build_train_loader(self.cfg)
        self._batches: Iterator[list] = iter(self.data_loader)
        self.iter = max(self.start_iter - 1, 0)
        with EventStorage(self.iter) as self.storage:
            self.before_train()
            try:
                self._run_steps()
            except FloatingPointError as error:
                raise FloatingPointError(
                    f"Training diverged by step {self.steps_done + 1}. Lower SOLVER.BASE_LR (now "
                    f"{self.cfg.SOLVER.BASE_LR}) or raise SOLVER.WARMUP_ITERS. {error}"
                ) from error
            except (RuntimeError, MemoryError) as error:
                if not isinstance(
                    error, torch.OutOfMemoryError | MemoryError
                ) and "allocate" not in str(error):
                    raise
                raise MemoryError(
                    f"Out of memory at step {self.steps_done + 1}. Raise "
                    "SOLVER.ACCUMULATION_STEPS, or "
                    "lower INPUT.MAX_SIZE_TRAIN, and continue with --resume"
                ) from error
            finally:
                self.after_train()
                del self._batches

    def _run_steps(self) -> None:
        if self._inherited and not self.steps_done and self.splits.val:
            self.validation.report_start(self)
        self._validate_and_save()  # A stop may have cut the last validation short.
        while not self.finished:
            self.iter = self.steps_done
            self.before_step()
            self.run_step()
            self.after_step()
            self._validate_and_save()
        if self.steps_done < self.max_iter:
            logger.info("Stopped early: no gain since step %d", self.validation.state["best_step"])
        if comm.is_main_process() and self.splits.val:
            self.folder.write("results.json", to_json(self.validation.state["results"], indent=1))

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def run_step(self) -> None:
        with self.timed():
            batch = next(self._batches)
            failure = next((item for item in batch if isinstance(item, Exception)), None)
            # Every process must leave at the same step, or the others would wait for it.
            for problem in comm.all_gather(failure or self.signals.number):
                if problem:
                    self._save_and_raise(problem)
            # Seeded by the step, so that resuming needs no generator's state.
            seed = np.random.SeedSequence([self.cfg.SEED, self.steps_done, comm.get_rank()])
            torch.manual_seed(int(seed.generate_state(1)[0]))
            self.losses = self.step(batch, self.steps_done)
        self.steps_done += 1

    def _due(self, period: int) -> bool:
        return self.steps_done > 0 and (
            self.finished or (period > 0 and self.steps_done % period == 0)
        )

    def _validate_and_save(self) -> None:
        validate = (
            self._due(self.cfg.TEST.EVAL_PERIOD) and self.validation.state["step"] < self.steps_done
        )
        figures = {}
        if validate and self.cfg.TEST.PRECISE_BN.ENABLED and get_bn_modules(self.model):
            with EventStorage():
                batches = iter(self.build_train_loader(self.cfg))
                update_bn_stats(self.model, batches, self.cfg.TEST.PRECISE_BN.NUM_ITER)
        if validate and self.splits.val:
            try:
                figures = self.validation.run(self)
            except Cancelled:
                self._save_and_raise(max(comm.all_gather(self.signals.number)))
            except ValueError as error:
                self._save_and_raise(error)
        if figures or (self._due(_LOG_PERIOD) and self.losses):
            self.loss_log.write(figures)
        if figures or (
            self._due(self.cfg.SOLVER.CHECKPOINT_PERIOD) and self._saved_step < self.steps_done
        ):
            self.save()

    def save(self) -> None:
        """Write a checkpoint that the run can resume from."""
        if comm.is_main_process():
            self.folder.save(self.step.weights(), self.card, self.state_dict(), self.finished)
        self._saved_step = self.steps_done

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "seconds": self.seconds,
            "inherited": self._inherited,
            "validation": self.validation.state,
            "step": self.step.state_dict(),
        }

    def _save_and_raise(self, problem: Exception | int) -> None:
        note = "Nothing had been trained yet"
        if self.steps_done:
            self.save()
            comm.synchronize()
            note = f"The run is saved at step {self.steps_done}; continue it with --resume"
        if isinstance(problem, int):
            raise Interrupted(f"Stopped by {signal.Signals(problem).name}. {note}", problem)
        raise ValueError(f"{problem}. {note}") from problem
