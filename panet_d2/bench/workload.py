"""The work that every benchmarked model is given, and the clock that splits it into stages."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import Record, objects_in

__all__ = ["Case", "Stopwatch", "fixed_boxes"]


@dataclass(frozen=True)
class Case:
    training: bool
    size: tuple[int, int]  # the short side, and the limit on the long one
    batch: int
    proposals: int = 1000
    detections: int = 100
    folder: bool = False  # A batch is then a folder of files, which each model runs its own way.


def fixed_boxes(record: Record, size: tuple[int, int], count: int) -> Tensor:
    """Seeded boxes on an image resized to ``size``, since random weights detect nothing.

    Every third lies close on a labelled object, so that training finds its full share of positives.
    """
    random = np.random.default_rng(count)
    extent = np.array(size[::-1], float)
    sides = (
        extent.min()
        * 2 ** random.uniform(-5, -0.5, (count, 1))
        * 2 ** random.uniform(-0.5, 0.5, (count, 2))
    )
    corner = random.random((count, 2)) * (extent - sides)
    boxes = np.hstack([corner, corner + sides])
    if labelled := [a["bbox"] for a in objects_in(record)]:
        scale = np.tile(extent / (record["width"], record["height"]), 2)
        near = np.resize(labelled, boxes[::3].shape) * scale
        jitter = random.uniform(-0.07, 0.07, near.shape)
        boxes[::3] = near + np.tile(near[:, 2:] - near[:, :2], 2) * jitter
    return torch.from_numpy(boxes.clip(0, np.tile(extent, 2))).float()


class Stopwatch:
    """On a GPU its laps are events in the device's queue, so that timing adds no wait."""

    def __init__(self, cuda: bool) -> None:
        self._cuda = cuda
        self.reset()

    def reset(self) -> None:
        self._laps: list[tuple[str, Any]] = []
        self.lap("start")

    def lap(self, stage: str) -> None:
        """Charge the time since the last lap to ``stage``."""
        if self._cuda:
            self._laps.append((stage, torch.cuda.Event(enable_timing=True)))
            self._laps[-1][1].record()
        else:
            self._laps.append((stage, time.perf_counter()))

    @property
    def seconds(self) -> dict[str, float]:
        if self._cuda:
            self._laps[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (_, start), (stage, end) in itertools.pairwise(self._laps):
            seconds[stage] += start.elapsed_time(end) / 1000 if self._cuda else end - start
        return seconds
