"""``panet train``."""

from argparse import Namespace
from typing import Any

from tabulate import tabulate

from ..training.train import train
from .console import print_scores
from .options import keywords

__all__ = ["run"]


def run(args: Namespace) -> None:
    result = train(**keywords(args))
    if args.dry_run:
        _print_plan(result)
    else:
        print_scores(result.get("scores", {}))


def _print_plan(plan: dict[str, Any]) -> None:
    images = "{training_images} training and {validation_images} validation images, on {device}"
    start, weights = "Resumes" if plan["resumed"] else "Starts", plan["weights"] or "random weights"
    print(images.format(**plan))
    print(f"Classes: {', '.join(plan['classes'])}\n{start} from: {weights}\n")
    rows = [(key, entry["value"], entry["origin"]) for key, entry in plan["settings"].items()]
    print(tabulate(rows, ["Setting", "Value", "From"], "plain", disable_numparse=True))
