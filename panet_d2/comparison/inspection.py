"""What a trained model costs, and which pyramid levels it draws on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling.poolers import assign_boxes_to_levels
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ..bench.timing import time_in_turns
from ..bench.workload import Stopwatch
from ..config import on_gpu
from ..data.dataset import Record, evenly_spaced
from ..data.images import read_record_image
from ..data.inputs import Frame, Input
from ..inference.build import load_model
from ..inference.pipeline import Pipeline
from ..layers.level_fusion import LevelFusion

__all__ = ["level_shares", "measure_costs"]

Source = tuple[str, CfgNode]  # a checkpoint and its config
_TIMED_IMAGES, _COUNTED_IMAGES = 12, 3


def _run(model: nn.Module, cfg: CfgNode, records: Sequence[Record]) -> None:
    pipeline = Pipeline(model, cfg)
    for record in records:
        (result,) = pipeline.run([Frame(Input(), read_record_image(record))], ahead=False)
        if result.frame.error:
            raise result.frame.error


def _predicting(source: Source, fast: bool) -> Callable[[list[Record]], dict[str, float]]:
    model, card = load_model(source[0], {"SPEED.ACCELERATE": fast}, cfg=source[1])
    clock = Stopwatch(on_gpu(card.cfg))

    def run(records: list[Record]) -> dict[str, float]:
        clock.reset()
        _run(model, card.cfg, records)
        clock.lap("all")
        return dict(clock.seconds)

    return run


def measure_costs(
    sources: dict[str, Source], records: Sequence[Record]
) -> dict[str, dict[str, float]]:
    """Parameters, FLOPs, latency and peak memory of predicting these images, one at a time."""
    sample = evenly_spaced(records, _TIMED_IMAGES)
    runners = {
        name: functools.partial(_predicting, source, True) for name, source in sources.items()
    }
    first = next(iter(sources))
    runners[""] = functools.partial(_predicting, sources[first], False)
    cuda = on_gpu(sources[first][1])
    batches = [list(sample[start::3]) for start in range(min(3, len(sample)))]
    timed = time_in_turns(dict(runners), batches, cuda=cuda)
    latency = {
        name: 1000 * stages["all"] * len(batches) / len(sample)
        for name, (stages, _) in timed.items()
    }
    costs = {}
    for name, (path, cfg) in sources.items():
        model, card = load_model(path, {"SPEED.ACCELERATE": False}, cfg=cfg)
        with FlopCounterMode(display=False) as counter:
            _run(model.requires_grad_(False), card.cfg, sample[:_COUNTED_IMAGES])
        costs[name] = {
            "parameters_m": sum(parameter.numel() for parameter in model.parameters()) / 1e6,
            "gflops": counter.get_total_flops() / 1e9 / len(sample[:_COUNTED_IMAGES]),
            "latency_ms": latency[name],
            "peak_memory_mb": timed[name][1] / 1e6,
        }
    costs[first]["latency_on_stock_modules_ms"] = latency[""]
    return costs


def level_shares(
    model: Any, cfg: CfgNode, records: Sequence[Record]
) -> dict[str, list[float]] | None:
    """The paper's Figure 3. For the proposals that FPN would give to each level: the share of the
    box head's max-fused features that each level wins. None for a model without such a fusion."""
    heads = getattr(model, "roi_heads", None)
    fusions = [
        m for m in getattr(heads, "box_head", nn.Identity()).modules() if isinstance(m, LevelFusion)
    ]
    if not fusions or fusions[0].fusion != "max":
        return None
    pooler = model.roi_heads.box_pooler
    levels = len(pooler.level_poolers)
    wins = torch.zeros(levels, levels, dtype=torch.float64)
    calls: list[None] = []

    def count(_: nn.Module, inputs: tuple, pooled: Any) -> None:
        calls.append(None)
        if (len(calls) - 1) % len(fusions):  # Only the first stage of a Cascade.
            return
        outputs = [
            fusions[0].run_level(i, grid).flatten(1) for i, grid in enumerate(pooled.unbind())
        ]
        best, winner = torch.stack(outputs).max(0)
        assigned = assign_boxes_to_levels(inputs[1], *pooler.level_rule)
        # Where every level's ReLU gave 0, none has won.
        cells = (assigned[:, None] * levels + winner)[best > 0]
        wins.add_(cells.bincount(minlength=levels**2).view(levels, levels).cpu())

    with pooler.register_forward_hook(count):
        _run(model, cfg, evenly_spaced(records, _TIMED_IMAGES))
    first = pooler.level_rule[0]
    return {f"P{first + i}": (row / row.sum()).tolist() for i, row in enumerate(wins) if row.any()}
