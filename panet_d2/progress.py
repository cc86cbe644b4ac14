"""Progress bars."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from detectron2.utils import comm
from tqdm import tqdm

__all__ = ["progress_bar"]


def progress_bar(items: Iterable | None, description: str, **options: Any) -> tqdm:
    """A bar with the time left. It shows when the ``panet_d2`` logger is at INFO or below."""
    shown = comm.is_main_process() and logging.getLogger("panet_d2").isEnabledFor(logging.INFO)
    options = {"unit": "image", "leave": False, "delay": 1, **options}
    # A redirected stream keeps every redraw.
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(
        items, description, disable=not shown, mininterval=interval, maxinterval=30, **options
    )
