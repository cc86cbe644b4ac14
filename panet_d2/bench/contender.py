"""What every timed model shares: the clock, the fixed boxes and stand-ins for trained outputs."""

import itertools

import torch
import torchvision
from detectron2.layers import FrozenBatchNorm2d
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from ..data.dataset import Record
from .workload import Case, Stopwatch, fixed_boxes

__all__ = ["IDLE_RATE", "Contender", "disc_like", "keep_in_range"]

IDLE_RATE = 1e-9  # Steps are really taken, but the weights stay put.


def keep_in_range(model: nn.Module, gain: float) -> None:
    """Random weights under frozen BN overflow, and denormal gradients would then skew the times."""
    frozen = FrozenBatchNorm2d | torchvision.ops.FrozenBatchNorm2d
    norms = [module for module in model.modules() if isinstance(module, frozen)]
    for norm in norms:
        norm.weight.fill_(0.8 * (gain if norm is norms[0] else 1))


class Contender:
    def __init__(self, device: str, case: Case) -> None:
        self.device, self.case, self.clock = device, case, Stopwatch(device.startswith("cuda"))
        self.records: list[Record] = []
        self._boxes: dict[tuple, Tensor] = {}

    def __call__(self, records: list[Record]) -> dict[str, float]:
        self.records = records
        self.clock.reset()
        if self.case.training:
            with EventStorage():
                self.train()
            self.clock.lap("optimizer")
        else:
            with torch.no_grad():
                self.infer_folder() if self.case.folder else self.infer()
            self.clock.lap("paste")
        return dict(self.clock.seconds)

    def boxes(self, sizes: list[tuple[int, int]], count: int) -> list[Tensor]:
        """For each image. They are kept on the device, since sending them would count as a wait."""
        boxes = []
        for record, size in zip(itertools.cycle(self.records), sizes):
            if (key := (record["file_name"], *size, count)) not in self._boxes:
                self._boxes[key] = fixed_boxes(record, size, count).to(self.device)
            boxes.append(self._boxes[key])
        self.clock.lap("ignored")
        return boxes

    def lap_after(self, module: nn.Module, stage: str) -> None:
        module.register_forward_hook(lambda *_: self.clock.lap(stage))

    def train(self) -> None:
        raise NotImplementedError

    def infer(self) -> None:
        raise NotImplementedError

    def infer_folder(self) -> None:
        """An image at a time, as the peers' own predictors go."""
        for record in list(self.records):
            self.records = [record]
            self.infer()
            self.clock.lap("paste")


def disc_like(grids: Tensor) -> Tensor:
    steps = torch.linspace(-1, 1, grids.shape[-1], device=grids.device)
    return (10 * (1 - steps**2 - steps[:, None] ** 2)).sigmoid().expand(grids.shape).contiguous()
