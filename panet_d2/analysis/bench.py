"""Side-by-side timing. Each model has a process of its own, and they take turns."""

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

from ..data.dataset import Record
from ..progress import progress_bar
from .contenders import make_contender
from .workload import Case

__all__ = ["benchmark", "describe_machine", "peak_resident_bytes"]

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


def _start(name: str, cfg: CfgNode, weights: str, case: Case) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    _worker["before"] = psutil.Process().memory_info().rss
    _worker["run"] = make_contender(name, cfg, weights, case)


def _run(records: list[Record]) -> tuple[dict[str, float], int]:
    """The stages' seconds, and the peak memory so far, weights included."""
    seconds = _worker["run"](records)
    seconds.pop("ignored", None)
    if _worker["run"].device.startswith("cuda"):
        return seconds, torch.cuda.max_memory_allocated()
    return seconds, peak_resident_bytes() - _worker["before"]


def benchmark(
    cfg: CfgNode,
    weights: str,
    records: Sequence[Record],
    *,
    names: Sequence[str],
    cases: Sequence[Case],
    runs: int,
) -> list[dict[str, Any]]:
    """A record for each case and model: mean seconds a batch, by stage, and peak memory."""
    results = []
    with progress_bar(None, "timing", unit="batch", total=len(cases) * len(names) * runs) as bar:
        for case in cases:
            batches = [
                [records[(run * case.batch + i) % len(records)] for i in range(case.batch)]
                for run in range(runs)
            ]
            try:
                results += _time_case(cfg, weights, names, case, batches, bar.update)
            except (BrokenProcessPool, torch.OutOfMemoryError) as error:
                raise MemoryError(
                    f"{case} ran out of memory; choose fewer --models or smaller --batches"
                ) from error
    return results


def _time_case(
    cfg: CfgNode,
    weights: str,
    names: Sequence[str],
    case: Case,
    batches: list[list[Record]],
    done: Callable[[], Any],
) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([__name__])
    cuda = cfg.MODEL.DEVICE.startswith("cuda")
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        jobs: list[Any] = [
            pool.submit(_start, name, cfg, weights, case) for name, pool in pools.items()
        ]
        # cuDNN plans each new shape at length, which a real job does only once.
        jobs += [
            pool.submit(_run, batch)
            for batch in (batches if cuda else [])
            for pool in pools.values()
        ]
        for job in jobs:
            job.result()
        timings: dict[str, list] = {name: [] for name in names}
        for number, batch in enumerate([batches[0], *batches]):
            for name, pool in pools.items():
                time.sleep(0 if cuda else _COOL_DOWN)
                timing = pool.submit(_run, batch).result()
                if number:
                    timings[name].append(timing)
                    done()
    results = []
    for name, timed in timings.items():
        stages = {
            stage: float(np.mean([seconds[stage] for seconds, _ in timed])) for stage in timed[0][0]
        }
        results.append(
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
                "peak_memory_mb": timed[-1][1] / 1e6,
            }
        )
    return results
