"""The ``panet`` command's arguments.

This stands outside the package because importing that registers its models, which loads torch,
and ``panet --help`` should not wait for it.
"""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

from . import bench, datasets, predicting, training

__all__ = ["__version__", "main"]

__version__ = "0.2.0"

_KEY = re.compile(r"[A-Z][A-Z_]+(\.[A-Z][A-Z0-9_]*)+|SEED|OUTPUT_DIR|CUDNN_BENCHMARK|VIS_PERIOD")
_JOINED = re.compile(r"\w+(\.\w+)+=")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="panet", description="PANet instance segmentation.")
    parser.add_argument("--version", action="version", version=f"panet {__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")

    for group in (datasets, training, predicting, bench):
        group.add_commands(verbs)
    return parser


def _split_settings(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Take out the KEY VALUE pairs, so that they may stand anywhere among the options."""
    rest: list[str] = []
    settings: list[str] = []
    for word in arguments:
        is_key = _KEY.fullmatch(word) and not os.path.exists(word)
        is_joined = _JOINED.match(word) and not os.path.exists(word)
        if is_joined and not len(settings) % 2:
            settings += word.split("=", 1)
        else:
            (settings if is_key or len(settings) % 2 else rest).append(word)
    return rest, settings


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    rest, settings = _split_settings(sys.argv[1:] if arguments is None else arguments)
    args = parser.parse_args(rest)
    if settings and not args.takes_settings:
        parser.error(f"unrecognized arguments: {' '.join(settings)}")
    if args.takes_settings:
        args.settings = settings
    try:
        from panet_d2.cli import console
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return console.run(lambda: importlib.import_module(f"panet_d2.cli.{args.verb}").run(args))
