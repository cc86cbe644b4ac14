"""The folder that a training run writes to."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..config import dump_config
from ..files import read_text, write_text
from ..messages import LOG, is_our_log
from ..output_folder import OutputFolder
from ..text import to_json
from ..weights.checkpoint import ModelCard, last_checkpoint, read_checkpoint, write_checkpoint

__all__ = ["RunFolder"]

logger = logging.getLogger(__name__)
_CONFIG, _METRICS, _CURVES, _BEST = "config.yaml", "metrics.json", "curves.png", "model_best.pth"
_RESULTS, _WRITTEN = "results.json", ("last_checkpoint", "model_final.pth")
# What a command also needs for itself. A project that trains in Python may have its own.
_OF_A_COMMAND = (_CONFIG, LOG, _METRICS, _BEST, _RESULTS, _CURVES)
_PERIODIC = re.compile(r"model_(\d{7})\.pth")
_ANY = re.compile(
    "|".join([*_WRITTEN, *(set(_OF_A_COMMAND) - {_CONFIG}), _PERIODIC.pattern, r"features-\d+"])
)


class RunFolder:
    """A kill at any moment leaves ``last_checkpoint`` naming a whole checkpoint, or absent."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._is_open = False
        self.output = OutputFolder(self.path, "train")
        self._seen = self._newest()

    def _newest(self) -> tuple[Path, int] | None:
        last = self.last_checkpoint()
        return (last, last.stat().st_mtime_ns) if last and last.is_file() else None

    def card(self) -> ModelCard | None:
        """That of the newest checkpoint, if there is one."""
        last = self.last_checkpoint()
        return read_checkpoint(last).card if last else None

    def last_checkpoint(self) -> Path | None:
        found = last_checkpoint(self.path)
        # A kill can fall between the first checkpoint and the pointer, and a copy can drop it.
        written = [*sorted(self.path.glob("model_[0-9]*.pth")), *self.path.glob("model_final.pth")]
        if written and not (found and found.is_file()):
            return written[-1]
        return found

    def _unrecorded(self, resume: bool) -> list[str]:
        """The files of a run with no record: format 1, a copy without ``.panet``, or stock."""
        if resume and self._seen:
            found = not self.output.owns(self._seen[0].name)
        else:
            found = not self.output.entries() and is_our_log(self.path / LOG)
        if not found:
            return []
        if self._seen and not self.card():  # detectron2 would go on writing to just these.
            return ["last_checkpoint", "model_final.pth", _METRICS, LOG]
        names = [path.name for path in self.path.iterdir() if _ANY.fullmatch(path.name)]
        config = self.path / _CONFIG
        return names + [_CONFIG] * (config.is_file() and b"\nVERSION: " in config.read_bytes())

    def require_free(self, resume: bool, *, for_command: bool = False) -> None:
        """Refuse if anything is in the way of a run."""
        if not resume and any(self.path.glob("model_*.pth")):
            advice = "Add --resume" if for_command else "Call resume_or_load(resume=True)"
            raise ValueError(
                f"{self.path} already holds a run. {advice} to continue it, "
                "or choose another folder"
            )
        names = {*_WRITTEN, *(_OF_A_COMMAND if for_command else ())}
        if resume and (self._seen or _CONFIG in self.output.entries()):
            names -= {_CONFIG, _BEST}  # If they are the user's, they are left as they are.
        last = self._seen[0].name if self._seen else ""
        periodic = (p.name for p in self.path.glob("model_*") if _PERIODIC.fullmatch(p.name))
        names |= {name for name in periodic if name > last}
        self.output.require_free(sorted(names - set(self._unrecorded(resume))))

    @contextmanager
    def opened(self, card: ModelCard, steps_done: int) -> Iterator[None]:
        """Claim the folder, and forget what a killed run logged after its last checkpoint."""
        with self.output:
            if self._newest() != self._seen:
                raise ValueError(f"Another process has just trained in {self.path}")
            self.require_free(resume=True)
            self.output.adopt(self._unrecorded(resume=True))
            for partial in self.path.glob(".*.partial"):
                if _ANY.match(partial.name, 1):
                    partial.unlink()
            if self._may_write(_METRICS):
                self._cut_metrics(steps_done)
            if self._may_write(_CONFIG):
                self._write(_CONFIG, dump_config(card.cfg))
                self._seal(_CONFIG)
                logger.info("Settings are saved as %s", self.path / _CONFIG)
            self._is_open = True
            try:
                yield
            finally:
                self._is_open, self._seen = False, self._newest()
                with suppress(OSError):  # On a full disk, the files stay recorded by name.
                    # People edit last_checkpoint to go on from an earlier step.
                    self.output.seal(still_growing=[LOG, _METRICS, "last_checkpoint"])

    def _may_write(self, name: str) -> bool:
        path = self.path / name
        if not path.exists() or self.output.owns(name) or not path.stat().st_size:
            self.output.adopt([name])
            return True
        logger.info("%s is yours, so it is not replaced", path)
        return False

    def _seal(self, name: str) -> None:
        """From now on, the file is somebody else's if it changes."""
        self.output.seal(still_growing=set(self.output.entries()) - {name})

    def _cut_metrics(self, steps_done: int) -> None:
        """In place, since a project's writer may have the file open already."""
        path, kept = self.path / _METRICS, 0
        path.touch()
        for line in path.read_bytes().splitlines(keepends=True):
            if not line.endswith(b"}\n") or json.loads(line)["iteration"] >= steps_done:
                break
            kept += len(line)
        os.truncate(path, kept)

    def _write(self, name: str, text: str) -> None:
        write_text(self.output.add(name), text)

    def write_results(self, results: dict[str, Any]) -> None:
        if self._may_write(_RESULTS):
            self._write(_RESULTS, to_json(results, indent=1))

    def metrics(self) -> list[dict[str, float]]:
        path = self.path / _METRICS
        lines = read_text(path).splitlines() if path.is_file() else []
        return [json.loads(line) for line in lines if line.endswith("}")]

    def draw_curves(self) -> None:
        if (metrics := self.metrics()) and self._may_write(_CURVES):
            from .curves import plot_curves  # Predicting must not pay for matplotlib.

            plot_curves(metrics, self.path / _CURVES)

    def save(
        self,
        name: str,
        weights: dict[str, Tensor],
        card: ModelCard,
        training: dict[str, Any],
        others: dict[str, Any],
    ) -> None:
        """Write a checkpoint that the run can resume from, and drop the oldest of our own."""
        with nullcontext() if self._is_open else self.output:
            if not (name in _WRITTEN or _PERIODIC.fullmatch(name)):
                self.output.adopt([name])  # A project asks for this very name.
            write_checkpoint(self.output.add(name), weights, card, training, others)
            self._write("last_checkpoint", name)
            self._seen = self._newest()
            if kept := card.cfg.SOLVER.CHECKPOINTS_KEPT:
                older = [n for n in self.output.entries() if _PERIODIC.fullmatch(n) and n != name]
                for old in older[: max(len(older) + 1 - kept, 0)]:
                    self.output.remove(old)

    def save_best(self, weights: dict[str, Tensor], card: ModelCard) -> None:
        if self._may_write(_BEST):
            write_checkpoint(self.path / _BEST, weights, card)
            self._seal(_BEST)
