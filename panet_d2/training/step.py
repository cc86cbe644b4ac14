"""One optimisation step, and the state that carries over to the next."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode, instantiate
from detectron2.solver import LRMultiplier, WarmupParamScheduler
from detectron2.solver.build import get_default_optimizer_params, maybe_add_gradient_clipping
from fvcore.common.param_scheduler import PolynomialDecayParamScheduler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..choices import one_of
from ..config.lazy import lazy_of
from ..fast.precision import autocast
from .muon import Muon

__all__ = ["TrainingStep", "build_optimizer", "poly_schedule"]


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    if lazy := lazy_of(cfg):
        recipe = copy.deepcopy(lazy.optimizer)
        recipe.params.model = model
        return instantiate(recipe)
    one_of("SOLVER.OPTIMIZER", solver.OPTIMIZER, ("SGD", "AdamW", "Muon"))
    factors = _pretrained_rate_factors(cfg, model)
    hidden = _hidden_matrices(model) - set(factors) if solver.OPTIMIZER == "Muon" else set()
    groups: dict[tuple, list] = defaultdict(list)
    for group in get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    ):
        # v0.6 makes a group of every tensor, which defeats the fused kernels.
        for parameter in group["params"]:
            rate = group.get("lr", solver.BASE_LR) * factors.get(parameter, 1)
            decay = group.get("weight_decay", solver.WEIGHT_DECAY)
            groups[rate, decay, parameter in hidden].append(parameter)
    merged = [
        {"params": parameters, "lr": rate, "weight_decay": decay, "orthogonal": orthogonal}
        for (rate, decay, orthogonal), parameters in groups.items()
    ]
    fused = True if cfg.SPEED.ACCELERATE else None
    optimizer: torch.optim.Optimizer
    if solver.OPTIMIZER == "SGD":
        optimizer = torch.optim.SGD(
            merged, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, fused=fused
        )
    elif solver.OPTIMIZER == "AdamW":
        optimizer = torch.optim.AdamW(merged, fused=fused)
    else:
        optimizer = Muon(merged, momentum=solver.MOMENTUM, fused=fused)
    return maybe_add_gradient_clipping(cfg, optimizer)


def _pretrained_rate_factors(cfg: CfgNode, model: nn.Module) -> dict[nn.Parameter, float]:
    """The backbone learns more slowly than new layers, and each layer than the one above it."""
    if not cfg.MODEL.WEIGHTS:
        return {}
    backbone: Any = getattr(model, "backbone", model)
    backbone = getattr(backbone, "bottom_up", backbone)
    if hasattr(backbone, "pretrained_layers"):
        layers = backbone.pretrained_layers()
    else:
        layers = [list(child.parameters()) for child in backbone.children()]
        layers = [list(backbone.parameters(recurse=False)), *filter(None, layers)]
    return {
        parameter: cfg.SOLVER.BACKBONE_LR_FACTOR * cfg.SOLVER.LAYER_LR_DECAY**below_top
        for below_top, layer in enumerate(reversed(layers))
        for parameter in layer
    }


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights that Muon suits: not thin output layers, nor those too large for its cost."""
    weights: Iterator[Any] = (
        m.weight for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)
    )
    return {w for w in weights if 32 <= min(len(w), w[0].numel()) <= 512}


def poly_schedule(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> LRMultiplier:
    """DeepLab's ``WarmupPolyLR``, in the form that a resumed or lengthened run can follow."""
    solver = cfg.SOLVER
    decay = PolynomialDecayParamScheduler(1.0, solver.POLY_LR_POWER)
    warm_up = min(solver.WARMUP_ITERS / solver.MAX_ITER, 0.99)
    if warm_up:
        decay = WarmupParamScheduler(decay, solver.WARMUP_FACTOR, warm_up, solver.WARMUP_METHOD)
    return LRMultiplier(optimizer, decay, solver.MAX_ITER)


class TrainingStep:
    """Forward, backward and update, with mixed precision, accumulation and weight averaging.

    It takes the place of detectron2's ``SimpleTrainer``, and never waits for the device.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.cfg, self.model, self.optimizer = cfg, model.train(), optimizer
        self.data_loader: Any = None
        self.bare_model = model.module if isinstance(model, DistributedDataParallel) else model
        self.parameters = {n: p for n, p in self.bare_model.named_parameters() if p.requires_grad}
        precision = autocast(cfg, training=True)
        half = precision._enabled and precision.fast_dtype == torch.float16
        self.scaler = torch.amp.GradScaler(precision.device, enabled=half)
        self.average: dict[str, Tensor] = {}

    def __call__(self, batch: list[dict[str, Any]], steps_done: int) -> dict[str, Tensor]:
        parts, totals = self.cfg.SOLVER.ACCUMULATION_STEPS, {}  # type: ignore[var-annotated]
        self.optimizer.zero_grad()
        for part in range(parts):
            local = part < parts - 1 and isinstance(self.model, DistributedDataParallel)
            with self.model.no_sync() if local else nullcontext():  # type: ignore[operator]
                with autocast(self.cfg, training=True):
                    losses = self.model(batch[part::parts])
                self.scaler.scale(sum(losses.values()) / parts).backward()
            totals = {
                name: totals.get(name, 0) + loss.detach() / parts for name, loss in losses.items()
            }
        self.scaler.unscale_(self.optimizer)  # Before any clipping.
        if limit := self.cfg.SOLVER.CLIP_GLOBAL_NORM:  # detectron2's own clips each tensor alone.
            nn.utils.clip_grad_norm_(self.parameters.values(), limit)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.cfg.SOLVER.EMA_DECAY:
            self._update_average(steps_done)
        return totals

    @torch.no_grad()
    def _update_average(self, steps_done: int) -> None:
        self.average = self.average or {name: p.clone() for name, p in self.parameters.items()}
        # A short memory at first, or a short run would keep its random start.
        decay = min(self.cfg.SOLVER.EMA_DECAY, (1 + steps_done) / (10 + steps_done))
        torch._foreach_lerp_(list(self.average.values()), [*self.parameters.values()], 1 - decay)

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

    def state_dict(self) -> dict[str, Any]:
        # By name, because the two detectron2 versions group and order parameters differently.
        state = self.optimizer.state
        return {
            "optimizer": {name: state[p] for name, p in self.parameters.items() if p in state},
            "scaler": self.scaler.state_dict(),
            "unaveraged": {name: self.parameters[name].detach() for name in self.average},
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it once the model holds :meth:`weights`."""
        for name, saved in state["optimizer"].items():
            parameter = self.parameters[name]
            # Fused kernels pair elements by address, so state must be laid out as its parameter.
            self.optimizer.state[parameter] = {
                key: torch.empty_like(parameter).copy_(value)
                if value.dim()
                else value.to(parameter.device if self.optimizer.defaults.get("fused") else "cpu")
                for key, value in saved.items()
                if value is not None
            }
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for name, unaveraged in state["unaveraged"].items():
            if self.cfg.SOLVER.EMA_DECAY:
                self.average[name] = self.parameters[name].clone()
            self.parameters[name].copy_(unaveraged)
