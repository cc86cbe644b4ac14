"""The default hooks. Each is a subclass of the one that ``DefaultTrainer`` has in its place."""

from typing import Any

from detectron2.engine import hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter

__all__ = ["WRITE_PERIOD", "Rate", "Saving", "Scoring", "Writing"]

WRITE_PERIOD = 20


class Rate(hooks.LRScheduler):
    """It saves no state: a resumed run replays its schedule, and so follows a changed one."""

    def state_dict(self) -> dict[str, Any]:
        return {}


class Scoring(hooks.EvalHook):
    """Validates after the last step too, so that the last checkpoint has the scores."""

    def __init__(self, period: int, checkpoint_period: int) -> None:
        super().__init__(period, None)
        self.period, self.checkpoint_period = period, checkpoint_period

    def after_step(self) -> None:
        trainer = self.trainer
        if not (trainer.is_due(self.period) and trainer.validation.step < trainer.steps_done):
            return
        has_data = trainer.datasets or trainer.scores_itself()
        if has_data and trainer.has_hook(Saving) and trainer.is_due(self.checkpoint_period):
            trainer.save_run()  # Scoring can take so much memory that the process is killed.
        trainer.validate_and_keep_best()

    def after_train(self) -> None:
        pass


class Saving(hooks.PeriodicCheckpointer):
    """Every process runs it, and the first one writes."""

    def after_step(self) -> None:
        trainer = self.trainer
        # Where old checkpoints stay, one for each validation could fill the disk.
        old_ones_go = trainer.plan.cfg.SOLVER.CHECKPOINTS_KEPT > 0
        if trainer.is_due(self.period) or (old_ones_go and trainer.has_just_validated()):
            trainer.save_run()


class Writing(hooks.PeriodicWriter):
    """Opens the trainer's writers only once the run has claimed its folder."""

    def __init__(self) -> None:
        self.writers: list[EventWriter] = []
        super().__init__(self.writers, WRITE_PERIOD)

    def before_train(self) -> None:
        self.writers[:] = self.trainer.build_writers() if comm.is_main_process() else []

    def after_step(self) -> None:
        super().after_step()
        if self.trainer.has_just_validated():
            self.write_scores()

    def write_scores(self) -> None:
        """The next validation must not replace the scores before they are in ``metrics.json``."""
        for writer in self.writers:
            if isinstance(writer, JSONWriter):
                writer.write()
