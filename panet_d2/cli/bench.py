"""``panet bench``."""

import itertools
import re
from argparse import Namespace

from tabulate import tabulate

from ..bench.contenders import CONTENDERS
from ..bench.report import bench
from ..config import parse_overrides
from ..training.run_folder import to_json
from .data_flags import joined, read_data

__all__ = ["run"]


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d+)[x×]([1-9]\d+)", text)):
        raise ValueError(f"--sizes takes SHORTxLONG, such as 800x1333, not {text}")
    short, long = sorted(map(int, match.groups()))
    return short, long


def run(args: Namespace) -> None:
    report = bench(
        args.model,
        config=args.config,
        settings=parse_overrides(args.settings),
        dataset=joined(read_data(args)) if args.data else None,
        sizes=[_size(size) for size in args.sizes],
        batches=args.batches,
        modes=args.modes,
        contenders=args.models,
        runs=args.runs,
    )
    if args.json:
        print(to_json(report))
    else:
        _print_report(report)


def _print_report(report: dict) -> None:
    names = dict.fromkeys(row["model"] for row in report["results"])
    print(
        "{model} on {data}".format(**report),
        "({device}, {threads} threads, torch {torch})".format(**report["machine"]),
    )
    print(tabulate([(name, CONTENDERS[name]) for name in names], tablefmt="plain"))
    for (mode, size, batch), group in itertools.groupby(
        report["results"], lambda row: (row["mode"], row["size"], row["batch"])
    ):
        rows = list(group)
        stages = list(dict.fromkeys(stage for row in rows[::-1] for stage in row["stages"]))
        table = [
            [
                row["model"],
                *(
                    1000 * row["stages"][stage] if stage in row["stages"] else None
                    for stage in stages
                ),
                1000 * row["network_seconds"],
                1000 * row["seconds"],
                f"{row['seconds'] / rows[0]['seconds']:.2f}×",
                row["peak_memory_mb"],
            ]
            for row in rows
        ]
        print(f"\n{mode.capitalize()} at {size[0]}×{size[1]}, ms for a batch of {batch}")
        print(
            tabulate(
                table, ["", *stages, "network", "total", "relative", "peak MB"], floatfmt=".0f"
            )
        )
