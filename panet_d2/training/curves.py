"""The picture of a run: its losses, its AP over time, and its AP by class."""

from pathlib import Path

from matplotlib.figure import Figure

from ..evaluation.scoring import main_metric
from ..files import atomic_write
from ..text import printable

__all__ = ["plot_curves"]

_MOST_CLASSES = 30


def _is_main_score(key: str) -> bool:
    *_, task, metric = "", *key.split("/")
    return metric == main_metric(task)


def plot_curves(metrics: list[dict[str, float]], path: Path) -> None:
    """``metrics`` has the rows of a run's ``metrics.json``."""
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    losses, scores, classes = figure.subplots(1, 3)
    keys = sorted({key for row in metrics for key in row})
    panels = (
        (losses, "Loss", [key for key in keys if key in ("total_loss", "validation_loss")]),
        (scores, "Validation score", [key for key in keys if _is_main_score(key)]),
    )
    for axes, title, names in panels:
        for name in names:
            points = [(row["iteration"] + 1, row[name]) for row in metrics if name in row]
            label = "/".join(name.split("/")[-2:])
            axes.plot(
                *zip(*points, strict=True), marker="o" if len(points) < 30 else "", label=label
            )
        axes.set(title=title, xlabel="step")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        if names:
            axes.legend()
    prefix = f"{panels[1][2][-1]}-".replace("/mIoU", "/IoU") if panels[1][2] else "AP-"
    latest = {
        key[len(prefix) :]: v for row in metrics for key, v in row.items() if key.startswith(prefix)
    }
    worst = sorted(latest, key=latest.__getitem__)[:_MOST_CLASSES]
    classes.barh(range(len(worst)), [latest[name] for name in worst])
    classes.set_yticks(range(len(worst)), list(map(printable, worst)), parse_math=False)
    title = "Latest score by class" + (
        f" (lowest {len(worst)})" if len(worst) < len(latest) else ""
    )
    classes.set(title=title, xlim=(0, 100))
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)
