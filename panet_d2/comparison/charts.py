"""A comparison's charts."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .tables import TASK_NAMES

__all__ = ["draw_charts"]


def _panels(count: int) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(5.2 * count, 3.8), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, panels


def _legend(axes: Any, lines: dict[str, Any]) -> None:
    # Given outright, since matplotlib would drop a label that starts with an underscore.
    axes.legend(list(lines.values()), list(lines), frameon=False, fontsize=8)


def _tradeoff(models: list[dict], task: str) -> Figure | None:
    figure, (axes,) = _panels(1)
    points = {}
    for number, model in enumerate(models):
        if latency := model["cost"].get("latency_ms"):
            seeds = model["by_seed"][task]
            axes.plot([latency] * len(seeds), seeds, "_", color=f"C{number}")
            (points[model["name"]],) = axes.plot(latency, np.mean(seeds), "o", color=f"C{number}")
    axes.set(xlabel="latency (ms an image)", ylabel=f"{TASK_NAMES[task]} (dashes: seeds)")
    axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    axes.margins(y=0.25)
    _legend(axes, points)
    return figure if points else None


def _learning(models: list[dict], task: str) -> Figure | None:
    figure, panels = _panels(2)
    lines = {}
    labels = {"loss": "training loss", "score": f"validation {TASK_NAMES[task]}"}
    for axes, (key, label) in zip(panels, labels.items(), strict=True):
        for number, model in enumerate(models):
            style = {"color": f"C{number}", "alpha": 0.7, "linewidth": 1}
            style["marker"] = "." if key == "score" else ""
            for points in (run[key] for run in model["learning"] if run[key]):
                (lines[model["name"]],) = axes.plot(*np.transpose(points), **style)
        axes.set(xlabel="step", ylabel=label)
    _legend(panels[0], lines)
    return figure if lines else None


def _precision(models: list[dict], _: str) -> Figure | None:
    if not models[0]["precision"]:
        return None
    figure, panels = _panels(2)
    for axes, iou in zip(panels, models[0]["precision"], strict=True):
        lines = {
            m["name"]: axes.plot(np.linspace(0, 1, 101), m["precision"][iou])[0] for m in models
        }
        axes.set(
            title=f"IoU {iou}", xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02)
        )
    _legend(panels[0], lines)
    return figure


def _levels(models: list[dict], _: str) -> Figure | None:
    model = next((model for model in models if model["level_shares"]), None)
    if not model:
        return None
    figure, (axes,) = _panels(1)
    lines = {}
    for level, shares in model["level_shares"].items():
        (lines[f"regions of {level}'s size"],) = axes.plot(
            range(1, len(shares) + 1), 100 * np.array(shares), "o-"
        )
    axes.set(title=model["name"], xlabel="level, from fine to coarse", ylabel="features won (%)")
    axes.set_xticks(range(1, len(shares) + 1))
    axes.set_ylim(bottom=0)
    _legend(axes, lines)
    return figure


def draw_charts(report: dict[str, Any]) -> dict[str, bytes]:
    """PNG files by name. A chart with no data behind it is left out."""
    makers = {
        "tradeoff": _tradeoff,
        "learning": _learning,
        "precision": _precision,
        "levels": _levels,
    }
    charts = {}
    with matplotlib.rc_context({"text.parse_math": False}):
        for name, make in makers.items():
            if figure := make(report["models"], report["tasks"][0]):
                figure.savefig(file := io.BytesIO(), format="png", dpi=150)
                charts[name] = file.getvalue()
    return charts
