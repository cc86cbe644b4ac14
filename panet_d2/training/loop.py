"""detectron2's training loop, made to stop safely, validate, and keep its folder whole."""

import logging
import math
import signal
import time
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import torch
from detectron2.engine import DefaultTrainer, hooks
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats

from ..data.dataset import Dataset
from ..evaluation.loop import Cancelled
from ..evaluation.scoring import headline
from ..layers.ramp import ramps_in
from ..messages import on_screen
from ..plan.plan import Plan
from ..progress import progress_bar
from ..signals import Interrupted, StopRequests
from ..weights.checkpoint import ModelCard
from .batches import BadImage, TrainingBatches
from .hooks import WRITE_PERIOD, Saving, Scoring, Writing
from .run_folder import RunFolder
from .step import TrainingStep
from .validation import Validation, as_floats, loss_figures, score_sets

__all__ = ["TrainingLoop"]

logger = logging.getLogger(__name__)
_HISTORY = 1000  # Writers look back this far at most, and the storage would keep a million.


class _StoppedEarly(BaseException):
    """Leaves the stock loop, which would log an ``Exception`` as a failure."""


class _StopAfterTheStep(StopRequests):
    """A second Ctrl-C acts at once."""

    def _note(self, number: int, _: object = None) -> None:
        if self.number == number == signal.SIGINT and comm.get_world_size() == 1:
            raise KeyboardInterrupt
        self.number = number


class TrainingLoop(DefaultTrainer):
    """The running half of :class:`PANetTrainer`, which builds all that is declared here."""

    plan: Plan
    card: ModelCard
    folder: RunFolder
    step: TrainingStep
    datasets: dict[str, Dataset]  # for validation
    validation: Validation
    iter: int
    start_iter: int
    _last_eval_results: dict[str, Any]
    steps_done = 0
    seconds = 0.0  # spent on training steps
    resumed = False
    for_command = False  # No program will read the storage afterwards.

    def scores_itself(self) -> bool:
        """Whether validation is a matter for the project's own ``test``."""
        raise NotImplementedError

    def has_hook(self, kind: type) -> bool:
        return any(isinstance(hook, kind) for hook in self._hooks)

    def ramp_steps_left(self) -> int:
        return max((round(r.steps * (1 - r.share)) for r in ramps_in(self.model)), default=0)

    @property
    def finished(self) -> bool:
        stalled = 0 < self.plan.cfg.SOLVER.PATIENCE <= self.validation.stale
        return self.steps_done >= self.max_iter or stalled

    def is_due(self, period: int) -> bool:
        """Whether the step just done is the last one, or one of every ``period``."""
        periodic = period > 0 and self.steps_done % period == 0
        return self.steps_done > 0 and (self.finished or periodic)

    def has_just_validated(self) -> bool:
        return self.validation.step == self.steps_done and bool(self.validation.results)

    def train(self) -> dict[str, Any]:
        self.plan.start.release()
        self.resumed |= self.start_iter > 0  # A project may resume in a way of its own.
        self.folder.require_free(self.resumed)
        comm.synchronize()
        self.steps_done, main = self.start_iter, comm.is_main_process()
        self.signals = _StopAfterTheStep()
        claim = self.folder.opened(self.card, self.steps_done) if main else nullcontext()
        with on_screen(), claim, self.signals:
            try:
                super().train()
            except _StoppedEarly:
                logger.info("Stopped early: no gain since step %d", self.validation.best_step)
            except BadImage as error:
                self.stop_with(error)
            except FloatingPointError as error:
                raise FloatingPointError(
                    f"Training diverged by step {self.steps_done + 1}. Lower SOLVER.BASE_LR (now "
                    f"{self.cfg.SOLVER.BASE_LR}) or raise SOLVER.WARMUP_ITERS. {error}"
                ) from error
            except (RuntimeError, MemoryError) as error:
                is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
                if not (is_memory or "allocate" in str(error)):
                    raise
                raise MemoryError(
                    f"Out of memory at step {self.steps_done + 1}. Raise "
                    "SOLVER.ACCUMULATION_STEPS, or lower INPUT.MAX_SIZE_TRAIN, and continue "
                    "with --resume"
                ) from error
            finally:
                self.step.on_backward = lambda: None
                if isinstance(self.data_loader, TrainingBatches):
                    self.step.restart_loader()
                if self.steps_done and not self.finished:  # Another call goes on from here.
                    self.start_iter, self.resumed = self.steps_done, True
        return self._last_eval_results

    def before_train(self) -> None:
        steps = {"initial": self.start_iter, "total": self.max_iter}
        self._bar = progress_bar(None, "training", unit="step", leave=True, smoothing=0.05, **steps)
        if isinstance(self.data_loader, TrainingBatches):
            self.data_loader.first = self.start_iter
        self.step.on_backward = self.after_backward
        # A project's hooks may read the losses after any step. Ours can wait, and so spare a GPU.
        others = (type(hook) for hook in self._hooks if not isinstance(hook, hooks.IterationTimer))
        watched = any(not kind.__module__.startswith("panet_d2.") for kind in others)
        self._log_period = 1 if watched or self.cfg.MODEL.DEVICE == "cpu" else WRITE_PERIOD
        self._last_eval_results = self.validation.results
        super().before_train()
        ours_to_score = self.datasets and self.plan.splits and not self.scores_itself()
        if self.plan.start.inherits and not self.steps_done and ours_to_score:
            with torch.random.fork_rng(devices=[]):
                start = score_sets(self.step.bare_model, self.card, self.datasets)[0]
            logger.info("Step 0: %s %.1f", *headline(start))
        if self.resumed:
            self._catch_up()

    def _catch_up(self) -> None:
        """A stop may have cut the last step's validation short."""
        self.storage.iter, validated = self.steps_done - 1, self.validation.step
        for hook in self._hooks:
            caught_up = self.validation.step > validated
            if isinstance(hook, Scoring) or (caught_up and isinstance(hook, Saving)):
                hook.after_step()
            elif caught_up and isinstance(hook, Writing):
                hook.write_scores()

    def before_step(self) -> None:
        # Every process must leave at the same step, or the others would wait for it.
        if number := max(comm.all_gather(self.signals.number)):
            self.stop_with(number)
        if self.finished:
            raise _StoppedEarly
        super().before_step()
        self._step_began = time.perf_counter()

    def after_backward(self) -> None:
        for hook in (*self._hooks, *self.step._hooks):
            getattr(hook, "after_backward", lambda: None)()  # v0.6's hooks have none.

    def after_step(self) -> None:
        self.seconds += time.perf_counter() - self._step_began
        self.steps_done = self.iter + 1
        periods = self._log_period, self.cfg.TEST.EVAL_PERIOD, self.cfg.SOLVER.CHECKPOINT_PERIOD
        if any(map(self.is_due, periods)):
            self.step.log_losses()
        super().after_step()
        self._bar.update()
        if self.is_due(WRITE_PERIOD) and "total_loss" in self.storage.histories():
            loss = self.storage.history("total_loss").median(WRITE_PERIOD)
            self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if self.is_due(WRITE_PERIOD) and self.for_command:
            for history in self.storage.histories().values():
                del history.values()[:-_HISTORY]
        if self.has_just_validated() and not self.finished and comm.is_main_process():
            self.folder.draw_curves()

    def after_train(self) -> None:
        self._bar.close()
        super().after_train()
        if comm.is_main_process():
            with suppress(OSError):  # It must not hide the error that ended the run.
                self.folder.draw_curves()
            if self.finished and self.validation.results:
                self.folder.write_results(self.validation.results)

    def validate_and_keep_best(self) -> None:
        """Score the model as it is now, and keep it as ``model_best.pth`` if it is the best."""
        if self.cfg.TEST.PRECISE_BN.ENABLED and get_bn_modules(self.model):
            self._update_norm_statistics()
        try:
            with self.step.averaged():
                results, figures = self._scores()
        except Cancelled:
            self.stop_with(max(comm.all_gather(self.signals.number)))
        except ValueError as error:
            self.stop_with(error)
        except Exception:  # As on the stock class, a faulty evaluator costs no training.
            self.save_run()
            # An EvalHook would take the run for finished, and wait for the other processes.
            self.iter = min(self.iter, self.max_iter - 2)
            raise
        if self.plan.cfg.SOLVER.PATIENCE and not headline(results)[0]:
            self.stop_with(ValueError("SOLVER.PATIENCE needs a validation with AP, mIoU or PQ"))
        # A model whose parts are still coming in is no candidate, unless the run ends with it.
        candidate = not self.ramp_steps_left() or self.steps_done >= self.max_iter
        is_best = self.validation.record(self.steps_done, results, candidate=candidate)
        self._last_eval_results = results
        figures |= flatten_results_dict(results)
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self.storage.put_scalars(**finite, smoothing_hint=False)
        is_projects = self.validation.project_keeps_best or self.has_hook(hooks.BestCheckpointer)
        if is_best and comm.is_main_process() and not is_projects:
            self.folder.save_best(self.step.weights(), self.card)

    def _scores(self) -> tuple[dict[str, Any], dict[str, float]]:
        """The results, the same on every process, and further figures to log."""
        if self.scores_itself():
            return as_floats(comm.all_gather(self.test(self.cfg, self.model))[0] or {}), {}
        if not self.datasets:
            return {}, {}
        model, card, cancelled = self.step.bare_model, self.card, self.signals.received
        with torch.random.fork_rng(devices=[]):  # Training must not depend on its validations.
            try:
                results, card.thresholds = score_sets(model, card, self.datasets, cancelled)
            except (ValueError, RuntimeError) as error:
                if self.plan.splits:
                    raise
                # A project's own mapper may give the model an input that ours cannot.
                logger.warning("There will be no validation without a build_evaluator. %s", error)
                self.datasets = {}
                return {}, {}
            if not self.plan.splits:  # The targets of a project's own mapper may be others.
                return results, {}
            return results, loss_figures(model, card, self.plan.splits.for_losses, cancelled)

    def _update_norm_statistics(self) -> None:
        loader = self.data_loader
        if isinstance(loader, TrainingBatches):
            loader = TrainingBatches(loader.cfg, loader.dataset, self.steps_done)
        else:
            loader = self.build_train_loader(self.cfg)
        with EventStorage():
            update_bn_stats(self.model, iter(loader), self.cfg.TEST.PRECISE_BN.NUM_ITER)

    def save_run(self) -> None:
        """Write a checkpoint that the run can resume from."""
        iteration = self.steps_done - 1
        name = "model_final" if self.finished else f"model_{iteration:07d}"
        self.checkpointer.save(name, iteration=iteration)

    def stop_with(self, problem: Exception | int) -> NoReturn:
        """Save the run, then raise an error, or for a signal's number, :class:`Interrupted`."""
        note = "Nothing had been trained yet"
        if self.steps_done > self.start_iter:
            self.save_run()
            comm.synchronize()
        if self.steps_done:
            note = f"The run is saved at step {self.steps_done}; continue it with --resume"
        if isinstance(problem, int):
            raise Interrupted(f"Stopped by {signal.Signals(problem).name}. {note}", problem)
        raise ValueError(f"{problem}. {note}") from problem
