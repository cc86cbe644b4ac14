"""``panet eval``."""

from argparse import Namespace

from ..evaluation.evaluate import evaluate
from ..text import to_json
from .console import print_scores
from .options import keywords

__all__ = ["run"]


def run(args: Namespace) -> None:
    scores = evaluate(**keywords(args, "json"))
    if args.json:
        print(to_json(scores))
    else:
        print_scores(scores)
