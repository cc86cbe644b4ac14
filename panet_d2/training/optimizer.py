"""The optimizer and the schedule of its rate, from a YAML config or a LazyConfig."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from detectron2 import solver as stock
from detectron2.config import instantiate
from detectron2.solver import LRMultiplier, WarmupParamScheduler
from detectron2.solver.build import get_default_optimizer_params, maybe_add_gradient_clipping
from fvcore.common.param_scheduler import PolynomialDecayParamScheduler
from torch import nn

from ..choices import one_of
from ..config import Config
from ..config.lazy import lazy_of
from .muon import Muon

__all__ = ["build_lr_scheduler", "build_optimizer"]


def build_optimizer(cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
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


def _pretrained_rate_factors(cfg: Config, model: nn.Module) -> dict[nn.Parameter, float]:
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


def build_lr_scheduler(cfg: Config, optimizer: torch.optim.Optimizer) -> Any:
    solver = cfg.SOLVER
    if lazy := lazy_of(cfg):
        return LRMultiplier(optimizer, instantiate(lazy.lr_multiplier), solver.MAX_ITER)
    if solver.LR_SCHEDULER_NAME != "WarmupPolyLR":
        return stock.build_lr_scheduler(cfg, optimizer)
    # DeepLab's schedule, in the form that a lengthened run can follow.
    decay = PolynomialDecayParamScheduler(1.0, solver.POLY_LR_POWER)
    warm_up = min(solver.WARMUP_ITERS / solver.MAX_ITER, 0.99)
    if warm_up:
        decay = WarmupParamScheduler(decay, solver.WARMUP_FACTOR, warm_up, solver.WARMUP_METHOD)
    return LRMultiplier(optimizer, decay, solver.MAX_ITER)
