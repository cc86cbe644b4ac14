"""Printing what the commands return."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, TextIO

from detectron2.utils import comm
from tabulate import tabulate

from ..messages import exit_status
from ..text import printable

__all__ = ["print_scores", "run"]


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
    with redirect_stdout(_PrintableOutput(sys.stdout)):
        return exit_status(command)


def print_scores(scores: dict[str, Any]) -> None:
    """A row for each figure that has objects behind it, and a column for each task.

    Scores on several sets get a table each.
    """
    if int(os.environ.get("RANK", comm.get_rank())):  # Every process has the same scores.
        return
    if any(isinstance(value, dict) for task in scores.values() for value in task.values()):
        for name, on_one_set in scores.items():
            print(name)
            print_scores(on_one_set)
    elif scores:
        keys = (k for task in scores.values() for k, value in task.items() if not math.isnan(value))
        rows = [[printable(k), *(t.get(k) for t in scores.values())] for k in dict.fromkeys(keys)]
        print(tabulate(rows, ["", *scores], floatfmt=".1f", missingval="-"))
