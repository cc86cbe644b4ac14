"""What the user sees: our own messages on the screen, and everything in the run's log file."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable
from logging.handlers import MemoryHandler
from pathlib import Path

from detectron2.utils import comm
from PIL import Image
from tabulate import tabulate
from tqdm import tqdm

from ..engine.scoring import Scores

__all__ = ["log_to", "print_scores", "run"]

logger = logging.getLogger("panet_d2")
_early_records = MemoryHandler(10_000, flushLevel=logging.CRITICAL + 1)


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Each process meets its own errors, and the same messages as the others.
        if record.levelno >= logging.ERROR or comm.is_main_process():
            label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
            tqdm.write(label + record.getMessage(), sys.stderr)


def run(command: Callable[[], int | None]) -> int:
    """Run a command with logging set up. A user's mistake becomes one message and status 2."""
    root, screen = logging.getLogger(), _Screen(logging.INFO)
    handlers, level, pixels = root.handlers, root.level, Image.MAX_IMAGE_PIXELS
    root.handlers = [_early_records]
    root.setLevel(logging.INFO)
    outer, logger.handlers = logger.handlers, [screen]
    Image.MAX_IMAGE_PIXELS = None  # Our own, higher limit applies.
    try:
        with warnings.catch_warnings():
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
        root.handlers, logger.handlers, Image.MAX_IMAGE_PIXELS = handlers, outer, pixels
        root.setLevel(level)


def log_to(folder: Path) -> None:
    """Send what has been logged so far, and all that follows, to the folder's ``log.txt``."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"log.txt.rank{comm.get_rank()}" if comm.get_rank() else "log.txt"
    file = logging.FileHandler(folder / name, encoding="utf-8")
    file.setFormatter(logging.Formatter("[%(asctime)s %(name)s %(levelname)s] %(message)s"))
    _early_records.setTarget(file)
    _early_records.flush()
    logging.getLogger().handlers = [file]


def print_scores(scores: Scores) -> None:
    """A row for each figure that has objects behind it, and a column for each task."""
    rows = [
        [key, *(task.get(key) for task in scores.values())]
        for key, value in next(iter(scores.values())).items()
        if not math.isnan(value)
    ]
    print(tabulate(rows, ["", *scores], floatfmt=".1f", missingval="-"))
