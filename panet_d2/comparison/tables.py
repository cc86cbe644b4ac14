"""A comparison's tables, as rows of text, and as Markdown."""

import math
import re
from typing import Any

from tabulate import tabulate

from ..evaluation.scoring import main_metric

__all__ = [
    "TASK_NAMES",
    "cost_table",
    "detail_table",
    "error_table",
    "markdown",
    "summary_table",
    "verdicts",
]

TASK_NAMES = {"segm": "mask AP", "bbox": "box AP", "boundary": "boundary AP", "sem_seg": "mIoU"}
Table = list[list[str]]  # The first row is the heading.
_COSTS = {
    "parameters_m": ("Parameters (M)", ".1f"),
    "gflops": ("GFLOPs", ".1f"),
    "latency_ms": ("Latency (ms)", ".0f"),
    "latency_on_stock_modules_ms": ("On stock modules (ms)", ".0f"),
    "peak_memory_mb": ("Peak memory (MB)", ".0f"),
    "training_seconds": ("Training (s)", ".0f"),
}


def _interval(change: dict[str, Any]) -> str:
    bounds = "" if math.isnan(change["low"]) else " [{low:+.1f}, {high:+.1f}]"
    return ("{value:+.1f}" + bounds).format(**change)


def _cell(model: dict[str, Any], task: str, key: str) -> str:
    change = model["differences"].get(task, {}).get(key)
    return f"{model['scores'][task][key]:.1f}" + (f" ({_interval(change)})" if change else "")


def summary_table(report: dict[str, Any]) -> Table:
    tasks = report["tasks"]
    rows = [["Model", *(TASK_NAMES[task] for task in tasks), "Latency (ms)", "Verdict"]]
    for model in report["models"]:
        latency = f"{model['cost']['latency_ms']:.0f}" if "latency_ms" in model["cost"] else "–"
        change = model["differences"].get(tasks[0], {}).get(main_metric(tasks[0]))
        scores = [_cell(model, task, main_metric(task)) for task in tasks]
        rows.append([model["name"], *scores, latency, change["verdict"] if change else "baseline"])
    return rows


def verdicts(report: dict[str, Any]) -> list[str]:
    task, (baseline, *others) = report["tasks"][0], report["models"]
    changes = {model["name"]: model["differences"][task][main_metric(task)] for model in others}
    return [
        f"{name} against {baseline['name']}: {change['verdict']}, {_interval(change)} "
        f"{TASK_NAMES[task]}."
        for name, change in changes.items()
    ]


def detail_table(report: dict[str, Any], task: str) -> Table:
    def judged(model: dict[str, Any], key: str) -> str:
        verdict = model["differences"].get(task, {}).get(key, {}).get("verdict")
        return _cell(model, task, key) + (f" {verdict}" if verdict in ("better", "worse") else "")

    models = report["models"]
    rows = [[key, *(judged(model, key) for model in models)] for key in models[0]["scores"][task]]
    seeds = [", ".join(f"{value:.1f}" for value in model["by_seed"][task]) for model in models]
    return [
        ["", *(model["name"] for model in models)],
        *rows,
        *[["By seed", *seeds]] * (report["seeds"] > 1),
    ]


def cost_table(report: dict[str, Any]) -> Table:
    keys = [key for key in _COSTS if any(key in model["cost"] for model in report["models"])]
    rows = []
    for model in report["models"]:
        cost = model["cost"]
        cells = (format(cost[key], _COSTS[key][1]) if key in cost else "–" for key in keys)
        rows.append([model["name"], *cells])
    return [["Model", *(_COSTS[key][0] for key in keys)], *rows]


def error_table(report: dict[str, Any]) -> Table:
    rows = [
        [m["name"], *(f"{count:.0f}" for count in m["errors"].values())] for m in report["models"]
    ]
    return [["Model", *map(str.capitalize, report["models"][0]["errors"])], *rows]


def markdown(report: dict[str, Any]) -> str:
    def text(words: str) -> str:
        return re.sub(r"([\\`*_<>|&!]|\](?=\())", r"\\\1", " ".join(words.split()))

    tables = [summary_table(report), cost_table(report), detail_table(report, report["tasks"][0])]
    parts = [
        tabulate(
            [list(map(text, row)) for row in table], "firstrow", "github", disable_numparse=True
        )
        for table in tables
    ]
    notes = "\n".join(f"- {text(line)}" for line in verdicts(report) + report["caveats"])
    return "\n\n".join([parts[0], notes, *parts[1:]]) + "\n"
