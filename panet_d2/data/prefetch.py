"""Work done ahead on threads, so that a model never waits for a file."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from detectron2.utils import comm

__all__ = ["BYTES_AHEAD", "map_ahead", "usable_cores"]


BYTES_AHEAD = 1 << 28  # of pixels, in each stage that reads ahead or holds images back
_END: Any = object()


def usable_cores() -> int:
    """This process's share of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # The processes of each machine are not always known, so this assumes at most eight.
    return max((cores or 1) // min(comm.get_world_size(), 8), 1)


def map_ahead[Item, Result](
    work: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    size: Callable[[Result], int],
) -> Iterator[Result]:
    """``map(work, items)``, in order, on threads. With no threads, nothing is done ahead.

    The items are drawn on a thread too, since drawing one may decode a frame of a video.

    Args:
        size: a result's bytes. The larger the results are, the fewer are made ahead.
    """
    if not threads:
        yield from map(work, items)
        return
    remaining = iter(items)
    drawing, working = ThreadPoolExecutor(1), ThreadPoolExecutor(threads)

    def start_next() -> Future[Result] | None:
        item = next(remaining, _END)
        return None if item is _END else working.submit(work, item)

    coming = deque([drawing.submit(start_next)])
    try:
        while started := coming.popleft().result():
            result = started.result()
            wanted = min(BYTES_AHEAD // (size(result) + 1), 2 * threads)
            while len(coming) < max(wanted, 1):
                coming.append(drawing.submit(start_next))
            yield result
    finally:
        drawing.shutdown(cancel_futures=True)
        working.shutdown(cancel_futures=True)
