"""``panet export``."""

from argparse import Namespace

from ..exporting.export import export
from .options import keywords

__all__ = ["run"]


def run(args: Namespace) -> None:
    export(**keywords(args))
