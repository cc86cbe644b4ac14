"""``panet eval``."""

from argparse import Namespace
from typing import Any

from tabulate import tabulate

from ..evaluation.evaluate import evaluate
from ..evaluation.report import Evaluation
from ..text import printable, to_json
from .console import print_scores
from .options import keywords

__all__ = ["run"]

_COLUMNS = {
    "threshold": ".2f",
    "objects": "",
    "counted": "",
    "count_error": "+.1f",
    "precision": ".1f",
    "recall": ".1f",
    "F1": ".1f",
}


def run(args: Namespace) -> None:
    result = evaluate(**keywords(args, "json", "counts"))
    several = not isinstance(result, Evaluation)
    sets: dict[str, Any] = result if several else {"": result}
    if args.json:
        shown = {name: one.with_counts() if args.counts else one for name, one in sets.items()}
        print(to_json(shown if several else shown[""]))
        return
    for name, evaluation in sets.items():
        if several:
            print(name)
        print_scores(evaluation)
        if evaluation.counts:
            _print_counts(evaluation.counts, args.counts)


def _print_rows(rows: list[tuple[str, dict[str, Any]]]) -> None:
    cells = [[printable(name), *(row.get(key) for key in _COLUMNS)] for name, row in rows]
    headers = ["", *(key.replace("count_error", "error %") for key in _COLUMNS)]
    formats = ["", *_COLUMNS.values()]
    print(f"\n{tabulate(cells, headers, floatfmt=formats, missingval='-', disable_numparse=[0])}")


def _print_counts(counts: dict[str, Any], in_full: bool) -> None:
    classes = list(counts["classes"].items())
    _print_rows(classes + [("all classes", counts)] * (len(classes) > 1))
    print(f"An image's counts are off by {counts['error_an_image']:.2f} on average.")
    if in_full:
        _print_rows([("all classes", row) for row in counts["by_threshold"]])
        cells = []
        for cell in counts["confusion"]:
            sides = (printable(cell[side] or "(nothing)") for side in ("labelled", "found"))
            cells.append([*sides, cell["count"]])
        print(f"\n{tabulate(cells, ['labelled', 'found', 'count'], disable_numparse=[0, 1])}")
