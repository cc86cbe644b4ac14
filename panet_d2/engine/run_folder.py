"""The folder that a training run writes to."""

import json
import math
import re
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from ..config import dump_config
from ..files import read_text, write_text
from ..weights.checkpoint import ModelCard, last_checkpoint, write_checkpoint

__all__ = ["RunFolder", "to_json"]


def to_json(value: Any, **options: Any) -> str:
    """Strict JSON: NaN, which marks a score with no objects behind it, becomes null."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [plain(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), **options)


class RunFolder:
    """A kill at any moment leaves ``last_checkpoint`` naming a whole checkpoint, or absent."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.metrics_file = self.path / "metrics.json"
        self._lock = FileLock(self.path / ".lock", blocking=False)

    def last_checkpoint(self) -> Path | None:
        found = last_checkpoint(self.path)
        # A kill can fall between the first checkpoint and the pointer, and a copy can drop it.
        written = [*sorted(self.path.glob("model_[0-9]*.pth")), *self.path.glob("model_final.pth")]
        return found if found and found.is_file() else written[-1] if written else found

    def require_unused(self) -> None:
        if any(self.path.glob("model_*.pth")):
            raise ValueError(
                f"{self.path} already holds a run. Add --resume to continue it, "
                "or choose another folder"
            )

    def open(self, card: ModelCard, steps_done: int) -> None:
        """Claim the folder, and forget what a killed run logged after its last checkpoint."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise ValueError(f"Another process is training in {self.path}") from error
        for partial in self.path.glob(".*.partial"):
            partial.unlink()
        kept = [json.dumps(row) + "\n" for row in self.metrics() if row["iteration"] < steps_done]
        write_text(self.metrics_file, "".join(kept))
        write_text(self.path / "config.yaml", dump_config(card.cfg))

    def close(self) -> None:
        self._lock.release()

    def metrics(self) -> list[dict[str, float]]:
        text = read_text(self.metrics_file) if self.metrics_file.is_file() else ""
        return [json.loads(line) for line in text.splitlines() if line.endswith("}")]

    def save(
        self, weights: dict[str, Tensor], card: ModelCard, training: dict[str, Any], final: bool
    ) -> Path:
        name = "model_final.pth" if final else f"model_{training['steps_done'] - 1:07d}.pth"
        write_checkpoint(self.path / name, weights, card, training)
        write_text(self.path / "last_checkpoint", name)
        periodic = sorted(
            p for p in self.path.iterdir() if re.fullmatch(r"model_\d{7}\.pth", p.name)
        )
        for old in periodic[: max(len(periodic) + final - card.cfg.SOLVER.CHECKPOINTS_KEPT, 0)]:
            if old.name != name:
                old.unlink()
        return self.path / name
