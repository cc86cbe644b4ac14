"""``panet bench``."""

import itertools
import re
from argparse import Namespace
from typing import Any

from tabulate import tabulate

from ..bench.contenders import CONTENDERS
from ..bench.report import bench
from ..bench.targets import measure_targets
from ..config import parse_overrides
from ..data.sources import Sources, joined
from ..text import to_json

__all__ = ["run"]

_SET_BY_TARGETS = ("config", "sizes", "batches", "modes", "models")


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d+)[x×]([1-9]\d+)", text)):
        raise ValueError(f"--sizes takes SHORTxLONG, such as 800x1333, not {text}")
    short, long = sorted(map(int, match.groups()))
    return short, long


def run(args: Namespace) -> None:
    sources = Sources(args.data, masks=args.masks, skip_bad_images=args.skip_bad_images)
    report = _report(
        args,
        settings=parse_overrides(args.settings),
        dataset=joined(sources.read_data()) if args.data else None,
        runs=args.runs,
    )
    if args.json:
        print(to_json(report))
    else:
        (_print_targets if args.targets else _print_report)(report)


def _report(args: Namespace, **common: Any) -> dict[str, Any]:
    if not args.targets:
        sizes = [_size(size) for size in args.sizes or ()]
        cases = {"sizes": sizes, "batches": args.batches, "modes": args.modes}
        return bench(args.model, config=args.config, contenders=args.models, **cases, **common)
    if given := [name for name in _SET_BY_TARGETS if getattr(args, name)]:
        raise ValueError(f"--targets chooses its own work, so it takes no --{given[0]}")
    return measure_targets(args.model, **common)


def _machine(report: dict) -> str:
    return "{device}, {threads} threads, torch {torch}".format(**report["machine"])


def _print_targets(report: dict) -> None:
    print(_machine(report))
    for row in report["speed"]:
        print(f"\n{row['what']}: the target is {row['target']} of the fastest peer's time")
        table = [
            {"": timed["model"], "ms": 1000 * timed["seconds"], "of the peer": timed["ratio"]}
            | {"peak MB": round(timed["peak_memory_mb"]), **timed["counts"]}
            for timed in row["models"]
        ]
        print(tabulate(table, "keys", floatfmt=".2f"), *filter(None, [row["note"]]), sep="\n")
    if accuracy := report["accuracy"]:
        line = "{fast:.2f} on the fast path, {plain:.2f} plain; the target is within {target}"
        print(f"\nMask AP: {line.format(**accuracy)}")
    else:
        print("\nMask AP is not compared: give a trained MODEL and its --data")


def _print_report(report: dict) -> None:
    names = dict.fromkeys(row["model"] for row in report["results"])
    print(f"{report['model']} on {report['data']} ({_machine(report)})")
    print(tabulate([(name, CONTENDERS[name]) for name in names], tablefmt="plain"))
    for (mode, size, batch), group in itertools.groupby(
        report["results"], lambda row: (row["mode"], row["size"], row["batch"])
    ):
        rows = list(group)
        stages = list(dict.fromkeys(stage for row in rows[::-1] for stage in row["stages"]))
        table = []
        for row in rows:
            seconds = [*map(row["stages"].get, stages), row["network_seconds"], row["seconds"]]
            times = [None if time is None else 1000 * time for time in seconds]
            relative = f"{row['seconds'] / rows[0]['seconds']:.2f}×"
            memory, counts = row["peak_memory_mb"], row["counts"].values()
            table.append([row["model"], *times, relative, memory, *counts])
        print(f"\n{mode.capitalize()} at {size[0]}×{size[1]}, ms for a batch of {batch}")
        headers = ["", *stages, "network", "total", "relative", "peak MB", *rows[0]["counts"]]
        print(tabulate(table, headers, floatfmt=".0f"))
