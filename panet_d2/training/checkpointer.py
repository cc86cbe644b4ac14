"""``trainer.checkpointer``: detectron2's, with atomic files that describe themselves."""

import weakref
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer

from ..weights.unpickling import read_plain_data

__all__ = ["RunCheckpointer"]


class RunCheckpointer(DetectionCheckpointer):
    """Its one checkpointable is the trainer, until a project adds others."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.proxy(trainer)
        super().__init__(trainer.model, trainer.cfg.OUTPUT_DIR, trainer=self._trainer)

    def save(self, name: str, **entries: Any) -> None:
        if not (self.save_dir and self.save_to_disk):
            return
        self._trainer.validation.project_keeps_best |= name == "model_best"
        states = {key: part.state_dict() for key, part in self.checkpointables.items()}
        trainer, training = self._trainer, states.pop("trainer")
        weights = trainer.step.weights()
        trainer.folder.save(f"{name}.pth", weights, trainer.card, training, states | entries)

    def get_checkpoint_file(self) -> str:
        return str(self._trainer.folder.last_checkpoint() or "")

    def has_checkpoint(self) -> bool:
        return bool(self.get_checkpoint_file())

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Load the weights, then the state of these checkpointables (by default, of all).

        Returns:
            The file's other entries.
        """
        trainer = self._trainer
        is_file = bool(path) and Path(path).suffix == ".pth" and Path(path).is_file()
        entries = dict(read_plain_data(str(path))) if is_file else {}
        if "training" in entries:
            entries["trainer"] = entries.pop("training")
        wanted = self.checkpointables if checkpointables is None else checkpointables
        states = {key: entries.pop(key) for key in wanted if key in entries}
        if not trainer.load_weights(str(path or ""), exactly="trainer" in states):
            super().load(path, checkpointables=[])
        for key, state in states.items():
            self.checkpointables[key].load_state_dict(state)
        return {key: value for key, value in entries.items() if key not in ("model", "panet_d2")}
