"""``panet compare``."""

from argparse import Namespace

from tabulate import tabulate

from ..comparison import tables
from ..comparison.compare import compare
from .options import keywords

__all__ = ["run"]


def run(args: Namespace) -> None:
    report = compare(**keywords(args))
    print(tabulate(tables.summary_table(report), "firstrow", disable_numparse=True))
    print("\n".join(["", *tables.verdicts(report)[:1], *report["caveats"]]))
