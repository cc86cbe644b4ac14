"""What happens around the training steps: logging, validation and stop signals."""

import logging
import math
import signal
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from torch import Tensor

from ..data.dataset import Dataset
from ..evaluation.loop import evaluate, validation_losses
from ..evaluation.scoring import headline
from ..progress import progress_bar
from ..signals import StopRequests

__all__ = ["LossLog", "StopSignals", "Validation"]

logger = logging.getLogger(__name__)


class LossLog(HookBase):
    """Shows progress and feeds the writers. Losses leave the device only every few steps."""

    def __init__(self, writers: Callable[[], list[EventWriter]]) -> None:
        self._make_writers = writers
        self._writers: list[EventWriter] = []
        self._waiting: list[dict[str, Tensor]] = []

    def before_train(self) -> None:
        self._writers = self._make_writers() if comm.is_main_process() else []
        steps = {"initial": self.trainer.start_iter, "total": self.trainer.max_iter}
        self._bar = progress_bar(None, "training", unit="step", leave=True, smoothing=0.05, **steps)

    def after_step(self) -> None:
        self._waiting += [self.trainer.losses] * bool(self.trainer.losses)
        self._bar.update()

    def write(self, figures: dict[str, float]) -> None:
        """Log the mean losses since the last call, and further figures for this step."""
        if self._waiting:
            means = torch.stack([torch.stack([*step.values()]) for step in self._waiting]).mean(0)
            if comm.get_world_size() > 1:
                dist.all_reduce(means)
            losses = dict(
                zip(self._waiting[0], (means / comm.get_world_size()).tolist(), strict=True)
            )
            self._waiting.clear()
            figures = figures | losses | {"total_loss": sum(losses.values())}
            if not math.isfinite(figures["total_loss"]):
                raise FloatingPointError(f"The losses are {losses}")
            self._bar.set_postfix_str(f"loss {figures['total_loss']:.3f}", refresh=False)
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self.trainer.storage.put_scalars(**finite, smoothing_hint=False)
        for writer in self._writers:
            writer.write()
        # Writers look back 20 values at most, and the storage would keep a million of each.
        for history in self.trainer.storage.histories().values():
            del history.values()[:-100]

    def after_train(self) -> None:
        self._bar.close()
        for writer in self._writers:
            writer.close()


class Validation:
    """Scores the model, keeps ``model_best.pth``, and says when to stop early."""

    def __init__(self, datasets: dict[str, Dataset]) -> None:
        self.datasets = datasets
        self.state: dict[str, Any] = {
            "step": 0,
            "results": {},
            "best": -1.0,
            "best_step": 0,
            "stale": 0,
        }

    def report_start(self, trainer: Any) -> None:
        """Say what the model that training starts from can do already."""
        scores = evaluate(trainer.step.bare_model, trainer.card, next(iter(self.datasets.values())))
        logger.info("Step 0: %s %.1f", *headline(scores))

    def run(self, trainer: Any) -> dict[str, float]:
        """Returns the figures to log."""
        card, cancelled = trainer.card, trainer.signals.received
        with trainer.step.averaged() as model:
            results = {
                n: evaluate(model, card, data, cancelled) for n, data in self.datasets.items()
            }
            losses = validation_losses(model, card, next(iter(self.datasets.values())), cancelled)
        first = next(iter(results.values()))
        name, value = headline(first)
        logger.info("Step %d: %s %.1f", trainer.steps_done, name, value)
        # Like detectron2, a single validation set goes without its name.
        self.state |= {
            "step": trainer.steps_done,
            "results": first if len(results) == 1 else results,
        }
        # A model whose parts are still coming in is neither a candidate nor stalled.
        candidate = not trainer.ramp_steps_left() or trainer.steps_done >= trainer.max_iter
        self.state["stale"] += candidate
        # While the score is still 0, the newest weights are the better bet.
        if candidate and (value > self.state["best"] or self.state["best"] <= 0):
            self.state |= {
                "best": value if value >= 0 else 0.0,
                "best_step": trainer.steps_done,
                "stale": 0,
            }
            if comm.is_main_process():
                trainer.folder.save_best(trainer.step.weights(), card)
        figures = {f"validation/{key}": loss for key, loss in losses.items()}
        figures |= {"validation_loss": sum(losses.values())} if losses else {}
        return figures | flatten_results_dict(self.state["results"])


class StopSignals(StopRequests, HookBase):
    """Makes a signal a request to stop after the step. A second Ctrl-C acts at once."""

    def _note(self, number: int, _: object = None) -> None:
        if self.number == number == signal.SIGINT and comm.get_world_size() == 1:
            raise KeyboardInterrupt
        self.number = number

    def before_train(self) -> None:
        self.__enter__()

    def after_train(self) -> None:
        self.__exit__()
