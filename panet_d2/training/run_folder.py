"""The folder that a training run writes to."""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..config import dump_config
from ..files import read_text, write_text
from ..output_folder import OutputFolder
from ..weights.checkpoint import ModelCard, last_checkpoint, read_checkpoint, write_checkpoint

__all__ = ["LOG", "RunFolder", "is_our_log", "to_json"]

logger = logging.getLogger(__name__)
LOG = "log.txt"
_CONFIG = "config.yaml"
_WRITTEN = ("metrics.json", "results.json", "last_checkpoint", "model_best.pth", "model_final.pth")
_PERIODIC = re.compile(r"model_(\d{7})\.pth")
_ANY = re.compile("|".join([*_WRITTEN, _PERIODIC.pattern, LOG, "curves.png", r"features-\d+"]))


def is_our_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb"\[[-\d]{10} [:,\d]{12} [\w.]+ [A-Z]+\] ", file.read(200)))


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
        return found if found and found.is_file() else written[-1] if written else found

    def require_unused(self) -> None:
        if any(self.path.glob("model_*.pth")):
            raise ValueError(
                f"{self.path} already holds a run. Add --resume to continue it, "
                "or choose another folder"
            )

    def _unrecorded(self, resume: bool) -> list[str]:
        """The files of a run that has no record: one of format 1, or a copy without ``.panet``."""
        if resume and self._seen:
            found = not self.output.owns(self._seen[0].name)
        else:
            found = not self.output.entries() and is_our_log(self.path / LOG)
        if not found:
            return []
        names = [path.name for path in self.path.iterdir() if _ANY.fullmatch(path.name)]
        config = self.path / _CONFIG
        return names + [_CONFIG] * (config.is_file() and b"\nVERSION: " in config.read_bytes())

    def require_free(self, resume: bool, others: Sequence[str] = ()) -> None:
        """Refuse if anything is in the way of a run, or of ``others`` that it will write."""
        if not resume:
            self.require_unused()
        names = {*_WRITTEN, *others}
        if resume and (self._seen or _CONFIG in self.output.entries()):
            names.discard(_CONFIG)  # People edit it to change a run. It is then left as it is.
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
            rows = (row for row in self.metrics() if row["iteration"] < steps_done)
            self.write(self.metrics_file.name, "".join(json.dumps(row) + "\n" for row in rows))
            self._write_config(card)
            try:
                yield
            finally:
                self._seen = self._newest()
                with suppress(OSError):  # On a full disk, the files stay recorded by name.
                    self.output.seal(still_growing=[LOG])

    def _write_config(self, card: ModelCard) -> None:
        path = self.path / _CONFIG
        # detectron2's default_setup writes one too.
        if path.exists() and not self.output.owns(_CONFIG):
            logger.info("%s is yours, and stays as it is; checkpoints hold the settings", path)
            return
        self.write(_CONFIG, dump_config(card.cfg))
        self.output.seal(still_growing=[e for e in self.output.entries() if e != _CONFIG])
        logger.info("Settings are saved as %s", path)

    def write(self, name: str, text: str) -> None:
        write_text(self.output.add(name), text)

    def metrics(self) -> list[dict[str, float]]:
        text = read_text(self.metrics_file) if self.metrics_file.is_file() else ""
        return [json.loads(line) for line in text.splitlines() if line.endswith("}")]

    def save(
        self, weights: dict[str, Tensor], card: ModelCard, training: dict[str, Any], final: bool
    ) -> Path:
        name = "model_final.pth" if final else f"model_{training['steps_done'] - 1:07d}.pth"
        write_checkpoint(self.output.add(name), weights, card, training)
        self.write("last_checkpoint", name)
        periodic = list(filter(_PERIODIC.fullmatch, self.output.entries()))
        for old in periodic[: max(len(periodic) + final - card.cfg.SOLVER.CHECKPOINTS_KEPT, 0)]:
            if old != name:
                self.output.remove(old)
        return self.path / name

    def save_best(self, weights: dict[str, Tensor], card: ModelCard) -> None:
        write_checkpoint(self.output.add("model_best.pth"), weights, card)
