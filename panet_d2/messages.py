"""Where messages go: ours to the screen, and detectron2's too to a run's log file."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from detectron2.utils import comm
from tqdm import tqdm

from .text import printable

__all__ = ["LOG", "Failed", "exit_status", "is_our_log", "on_screen", "run_log"]

logger = logging.getLogger("panet_d2")
LOG = "log.txt"
_LIBRARIES = ("detectron2", "fvcore", "py.warnings")


class Failed(RuntimeError):
    """Another process failed, and has said why."""

    def __init__(self, status: int) -> None:
        super().__init__(f"A process ended with the exit status {status}; its message is above")
        self.status = status


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Each process meets its own errors, and the same messages as the others.
        if record.levelno >= logging.ERROR or comm.is_main_process():
            label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
            tqdm.write(label + printable(record.getMessage()), sys.stderr)


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def _handled(name: str, handler: logging.Handler, *, alone: bool) -> Iterator[None]:
    """``alone``: the logger passes everything from INFO up, and nothing on to the root logger."""
    source = logging.getLogger(name)
    level, propagate = source.level, source.propagate
    source.addHandler(handler)
    if alone:
        source.setLevel(logging.INFO)
        source.propagate = False
    try:
        yield
    finally:
        source.removeHandler(handler)
        source.setLevel(level)
        source.propagate = propagate


@contextmanager
def on_screen() -> Iterator[None]:
    """Show our messages and progress bars, unless the program has set the logger's level itself."""
    with ExitStack() as stack:
        if logger.level == logging.NOTSET:
            stack.enter_context(_handled(logger.name, _Screen(logging.INFO), alone=True))
        yield


@contextmanager
def run_log() -> Iterator[Callable[[Path], None]]:
    """Gives a function that starts a log file, with all that has been logged in this block."""
    held = MemoryHandler(10_000, flushLevel=logging.CRITICAL + 1)
    with ExitStack() as stack:

        def start(path: Path) -> None:
            rank = comm.get_rank()
            path.parent.mkdir(parents=True, exist_ok=True)
            file = logging.FileHandler(f"{path}.rank{rank}" if rank else path, encoding="utf-8")
            file.setFormatter(_LogFormat("[%(asctime)s %(name)s %(levelname)s] %(message)s"))
            stack.callback(file.close)
            held.setTarget(file)
            held.capacity = 0
            held.flush()

        stack.enter_context(_handled(logger.name, held, alone=False))
        for name in _LIBRARIES:
            stack.enter_context(_handled(name, held, alone=not logging.getLogger(name).handlers))
        try:
            yield start
        except BaseException as error:
            logging.getLogger("detectron2").info("Ended by %r", error, exc_info=True)
            raise


def exit_status(command: Callable[[], object]) -> int:
    """Run a command. A user's mistake becomes one message and the status 2."""
    with ExitStack() as stack:
        stack.enter_context(on_screen())
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda text, *_: logging.getLogger("py.warnings").warning("%s", text)
        # With a handler on the root logger, other libraries' messages stay off the screen.
        stack.enter_context(_handled("", logging.NullHandler(), alone=False))
        try:
            status = command()
            return status if isinstance(status, int) else 0
        except Failed as failure:
            return failure.status
        except KeyboardInterrupt as stop:
            logger.warning("%s", str(stop) or "Stopped")
            return 128 + getattr(stop, "number", 2)
        except (ValueError, OSError, FloatingPointError, MemoryError, ImportError) as error:
            if os.environ.get("PANET_DEBUG"):
                raise
            logger.error("%s", error)
            return 2


def is_our_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb"\[[-\d]{10} [:,\d]{12} [\w.]+ [A-Z]+\] ", file.read(200)))
