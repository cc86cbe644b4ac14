"""One optimisation step, and the state that carries over to the next."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..fast.precision import autocast, compute_dtype

__all__ = ["TrainingStep"]


class TrainingStep(SimpleTrainer):
    """Forward, backward and update, with mixed precision, accumulation and weight averaging.

    A step never waits for the device: its losses stay there until :meth:`log_losses`.

    Attributes:
        on_backward: called between the backward pass and the update.
    """

    def __init__(
        self, cfg: CfgNode, model: nn.Module, optimizer: Any, data_loader: Iterable = ()
    ) -> None:
        super().__init__(model, (), optimizer)  # v0.6 would start the loader, before any resuming.
        self.cfg, self.data_loader = cfg, data_loader
        self.restart_loader()
        self.bare_model = model.module if isinstance(model, DistributedDataParallel) else model
        self.parameters = {n: p for n, p in self.bare_model.named_parameters() if p.requires_grad}
        half = compute_dtype(cfg, training=True) == torch.float16
        self.grad_scaler = torch.amp.GradScaler(torch.device(cfg.MODEL.DEVICE).type, enabled=half)
        self.average: dict[str, Tensor] = {}
        self.on_backward: Callable[[], None] = lambda: None
        self._unlogged: list[dict[str, Tensor]] = []

    @property
    def _data_loader_iter(self) -> Iterator[list]:
        """Under the stock name, which projects use in a ``run_step`` of their own."""
        if self._batches is None or self._started is not self.data_loader:
            self._data_loader_iter = iter(self.data_loader)
        return self._batches  # type: ignore[return-value]

    @_data_loader_iter.setter
    def _data_loader_iter(self, batches: Iterator[list] | None) -> None:
        self._batches, self._started = batches, self.data_loader

    def restart_loader(self) -> None:
        """End the loader's workers. The next step starts them again."""
        self._data_loader_iter = None

    def run_step(self) -> None:
        started = time.perf_counter()
        batch = next(self._data_loader_iter)
        get_event_storage().put_scalar("data_time", time.perf_counter() - started)
        self._unlogged.append(self(batch, self.iter))

    def __call__(self, batch: Any, steps_done: int) -> dict[str, Tensor]:
        parts = self.cfg.SOLVER.ACCUMULATION_STEPS
        totals: dict[str, Any] = {}
        self.optimizer.zero_grad()
        for part in range(parts):
            unsynced = part < parts - 1 and isinstance(self.model, DistributedDataParallel)
            with self.model.no_sync() if unsynced else nullcontext():
                with autocast(self.cfg, training=True):
                    losses = self.model(batch[part::parts] if parts > 1 else batch)
                losses = {"total_loss": losses} if isinstance(losses, Tensor) else losses
                self.grad_scaler.scale(sum(losses.values()) / parts).backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach().float().sum() / parts
        self.grad_scaler.unscale_(self.optimizer)  # Before any hook or clipping sees the gradients.
        self.on_backward()
        if limit := self.cfg.SOLVER.CLIP_GLOBAL_NORM:  # detectron2's own clips each tensor alone.
            nn.utils.clip_grad_norm_(self.parameters.values(), limit)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        if self.cfg.SOLVER.EMA_DECAY:
            self._update_average(steps_done)
        return totals

    def log_losses(self) -> None:
        """Put the losses since the last call, averaged over the processes, in the storage."""
        steps, self._unlogged = self._unlogged, []
        if not steps:
            return
        joined = torch.stack([loss for step in steps for loss in step.values()])
        if comm.get_world_size() > 1:
            dist.all_reduce(joined)
        values = iter((joined / comm.get_world_size()).tolist())
        for step in steps:
            losses = {name: next(values) for name in step}
            if not math.isfinite(total := sum(losses.values())):
                raise FloatingPointError(f"The losses are {losses}")
            get_event_storage().put_scalars(**losses | {"total_loss": total})

    @torch.no_grad()
    def _update_average(self, steps_done: int) -> None:
        self.average = self.average or {name: p.clone() for name, p in self.parameters.items()}
        # A short memory at first, or a short run would keep its random start.
        decay = min(self.cfg.SOLVER.EMA_DECAY, (1 + steps_done) / (10 + steps_done))
        get_ema_multi_avg_fn(decay)([*self.average.values()], [*self.parameters.values()], None)

    @contextmanager
    def averaged(self) -> Iterator[nn.Module]:
        """The model with its averaged weights, if they are kept."""
        self._swap_average()
        try:
            yield self.bare_model
        finally:
            self._swap_average()

    @torch.no_grad()
    def _swap_average(self) -> None:
        for name, average in self.average.items():
            held = average.clone()
            average.copy_(self.parameters[name])
            self.parameters[name].copy_(held)

    def weights(self) -> dict[str, Tensor]:
        """The weights to predict with."""
        return self.bare_model.state_dict() | self.average

    def by_name(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The state that an optimizer has for each parameter."""
        state = optimizer.state
        return {name: state[p] for name, p in self.bare_model.named_parameters() if p in state}

    def state_dict(self) -> dict[str, Any]:
        # By name, because the two detectron2 versions group and order parameters differently.
        return {
            "optimizer": self.by_name(self.optimizer),
            "scaler": self.grad_scaler.state_dict(),
            "unaveraged": {name: self.parameters[name].detach() for name in self.average},
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it once the model holds :meth:`weights`."""
        parameters = dict(self.bare_model.named_parameters())
        for name, saved in state["optimizer"].items():
            self.optimizer.state[parameters[name]] = {
                key: self._placed(value, parameters[name])
                for key, value in saved.items()
                if value is not None
            }
        if state["scaler"]:
            self.grad_scaler.load_state_dict(state["scaler"])
        for name, unaveraged in state["unaveraged"].items():
            if self.cfg.SOLVER.EMA_DECAY:
                self.average[name] = self.parameters[name].clone()
            self.parameters[name].copy_(unaveraged)

    def _placed(self, value: Any, parameter: Tensor) -> Any:
        """Fused kernels pair elements by address, so state must be laid out as its parameter."""
        if not isinstance(value, Tensor):
            return value
        if value.dim() and value.shape == parameter.shape:
            return torch.empty_like(parameter).copy_(value)
        on_device = value.dim() or self.optimizer.defaults.get("fused") or not parameter.dim()
        return value.to(parameter.device if on_device else "cpu")
