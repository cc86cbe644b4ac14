"""What the user sees: our own messages on the screen, and everything in the run's log file."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any, TextIO

from detectron2.utils import comm
from tabulate import tabulate
from tqdm import tqdm

from ..evaluation.scoring import Scores
from ..text import printable

__all__ = ["log_to", "print_each", "print_scores", "run"]

logger = logging.getLogger("panet_d2")
_early_records = MemoryHandler(10_000, flushLevel=logging.CRITICAL + 1)


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Each process meets its own errors, and the same messages as the others.
        if record.levelno >= logging.ERROR or comm.is_main_process():
            label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
            tqdm.write(label + printable(record.getMessage()), sys.stderr)


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _PrintableOutput:
    """A stream in front of another, so that no command need escape what it prints."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def run(command: Callable[[], int | None]) -> int:
    """Run a command with logging set up. A user's mistake becomes one message and status 2."""
    root, screen = logging.getLogger(), _Screen(logging.INFO)
    handlers, level = root.handlers, root.level
    root.handlers = [_early_records]
    root.setLevel(logging.INFO)
    outer, logger.handlers = logger.handlers, [screen]
    try:
        with warnings.catch_warnings(), redirect_stdout(_PrintableOutput(sys.stdout)):
            warnings.showwarning = lambda message, *_: root.warning("%s", message)
            return command() or 0
    except KeyboardInterrupt as stop:
        logger.warning("%s", str(stop) or "Stopped")
        return 128 + getattr(stop, "number", 2)
    except (ValueError, OSError, FloatingPointError, MemoryError, ImportError) as error:
        if os.environ.get("PANET_DEBUG"):
            raise
        logger.error("%s", error, exc_info=True)  # The traceback reaches the log file alone.
        return 2
    finally:
        if _early_records.target:
            _early_records.flush()
            _early_records.target.close()
            _early_records.setTarget(None)
        _early_records.buffer.clear()
        root.handlers, logger.handlers = handlers, outer
        root.setLevel(level)


def log_to(path: Path) -> None:
    """Append what has been logged so far, and all that follows, to this file."""
    rank = comm.get_rank()
    path.parent.mkdir(parents=True, exist_ok=True)
    file = logging.FileHandler(f"{path}.rank{rank}" if rank else path, encoding="utf-8")
    file.setFormatter(_LogFormat("[%(asctime)s %(name)s %(levelname)s] %(message)s"))
    _early_records.setTarget(file)
    _early_records.flush()
    logging.getLogger().handlers = [file]


def print_scores(scores: Scores) -> None:
    """A row for each figure that has objects behind it, and a column for each task."""
    keys = (key for task in scores.values() for key, value in task.items() if not math.isnan(value))
    rows = [[printable(k), *(task.get(k) for task in scores.values())] for k in dict.fromkeys(keys)]
    print(tabulate(rows, ["", *scores], floatfmt=".1f", missingval="-"))


def print_each(results: dict[str, Scores]) -> None:
    """The scores on each set, under its name if there are several."""
    for name, scores in results.items():
        if len(results) > 1:
            print(name)
        print_scores(scores)
