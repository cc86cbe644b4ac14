"""Side-by-side timing. Each model has a process of its own, and they take turns."""

import functools
import itertools
import logging
import multiprocessing
import platform
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from detectron2.config import CfgNode

from ..compat import quiet_iopath
from ..config import on_gpu
from ..data.dataset import Record
from ..progress import progress_bar
from .contenders import make_contender
from .counting import count_work
from .workload import Case

__all__ = ["benchmark", "describe_machine", "peak_resident_bytes", "time_in_turns"]

Runner = Callable[[list[Record]], dict[str, float]]  # runs a batch; returns seconds by stage

_OUTSIDE_THE_NETWORK = ("read", "paste")
# OpenMP threads spin for 0.2 s after their work, and would slow whichever model is next.
_COOL_DOWN = 0.25
_worker: dict[str, Any] = {}


def describe_machine(device: str) -> dict[str, Any]:
    cpus = Path("/proc/cpuinfo")
    lines = cpus.read_text().splitlines() if cpus.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "")
    return {
        "device": torch.cuda.get_device_name()
        if device.startswith("cuda")
        else name or platform.processor(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _start(make: Callable[[], Runner]) -> None:
    warnings.simplefilter("ignore")
    quiet_iopath()
    logging.disable(logging.INFO)  # A warning may say that a fast path was not taken.
    _worker["before"] = psutil.Process().memory_info().rss
    _worker["run"] = make()


def _run(records: list[Record], cuda: bool) -> tuple[dict[str, float], int]:
    seconds = _worker["run"](records)
    seconds.pop("ignored", None)
    held = torch.cuda.max_memory_allocated() if cuda else peak_resident_bytes() - _worker["before"]
    return seconds, held


def _count(records: list[Record], cuda: bool) -> dict[str, int]:
    return count_work(lambda: _worker["run"](records), cuda=cuda)


def time_in_turns(
    makers: dict[str, Callable[[], Runner]],
    batches: list[list[Record]],
    *,
    cuda: bool,
    done: Callable[[], Any] = bool,
    counted: Callable[[str, dict[str, int]], Any] | None = None,
) -> dict[str, tuple[dict[str, float], int]]:
    """For each runner: the mean seconds of each stage, and the peak bytes, weights included.

    Args:
        counted: is given each runner's name and its :func:`count_work` for one more batch.
    """
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([__name__])
    timings: dict[str, list] = {name: [] for name in makers}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in makers}
        jobs: list[Any] = [pool.submit(_start, makers[name]) for name, pool in pools.items()]
        # cuDNN plans each new shape at length, and a CUDA graph is recorded when it comes again.
        for batch in batches * 2 if cuda else []:
            jobs += [pool.submit(_run, batch, cuda) for pool in pools.values()]
        for job in jobs:
            job.result()
        for pool in pools.values() if cuda else ():  # Compiling and its trials are not the job.
            pool.submit(torch.cuda.reset_peak_memory_stats).result()
        for number, batch in enumerate([batches[0], *batches]):
            for name, pool in pools.items():
                time.sleep(0 if cuda else _COOL_DOWN)
                timing = pool.submit(_run, batch, cuda).result()
                if number:
                    timings[name].append(timing)
                    done()
        for name, pool in pools.items():
            if counted:
                counted(name, pool.submit(_count, batches[0], cuda).result())
    return {
        name: (
            {stage: float(np.mean([t[stage] for t, _ in runs])) for stage in runs[0][0]},
            runs[-1][1],
        )
        for name, runs in timings.items()
    }


def benchmark(
    cfg: CfgNode,
    weights: str,
    records: Sequence[Record],
    *,
    names: Sequence[str],
    cases: Sequence[Case],
    runs: int,
) -> list[dict[str, Any]]:
    """A record for each case and model: mean seconds a batch, by stage, memory and counts."""
    results, cuda = [], on_gpu(cfg)
    with progress_bar(None, "timing", unit="batch", total=len(cases) * len(names) * runs) as bar:
        for case in cases:
            images = itertools.cycle(records)
            batches = [list(itertools.islice(images, case.batch)) for _ in range(runs)]
            makers = {
                name: functools.partial(make_contender, name, cfg, weights, case) for name in names
            }
            counts: dict[str, dict[str, int]] = {}
            try:
                timed = time_in_turns(
                    dict(makers), batches, cuda=cuda, done=bar.update, counted=counts.__setitem__
                )
            except (BrokenProcessPool, torch.OutOfMemoryError) as error:
                raise MemoryError(
                    f"{case} ran out of memory; choose fewer --models or smaller --batches"
                ) from error
            results += [
                {
                    "model": name,
                    "mode": "training" if case.training else "inference",
                    "size": list(case.size),
                    "batch": case.batch,
                    "seconds": sum(stages.values()),
                    "network_seconds": sum(
                        v for k, v in stages.items() if k not in _OUTSIDE_THE_NETWORK
                    ),
                    "stages": stages,
                    "peak_memory_mb": peak / 1e6,
                    "counts": counts[name],
                }
                for name, (stages, peak) in timed.items()
            ]
    return results
