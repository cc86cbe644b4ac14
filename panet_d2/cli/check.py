"""``panet check``."""

from argparse import Namespace

from tabulate import tabulate

from ..checking import check
from ..data.check import summarize
from ..data.dataset import Dataset, Finding
from ..text import to_json
from .options import keywords

__all__ = ["run"]


def run(args: Namespace) -> int:
    try:
        summary = check(**keywords(args, "json"))
    except (ValueError, OSError) as error:
        if not args.json:
            raise
        unreadable = Finding("fault", "Unreadable", 1, [str(error)])
        summary = summarize(Dataset(args.data, [], [], {}, [unreadable]))
    if args.json:
        print(to_json(summary))
    else:
        _print_summary(summary)
    return 0 if summary["usable"] else 2


def _print_summary(summary: dict) -> None:
    splits = ", ".join(f"{count} {name}" for name, count in summary["splits"].items())
    print(f"{summary['source']}\n{summary['images']} images{f' ({splits})' if splits else ''}")
    spreads = {"image_short_side": "Image short side"}
    table = [["class", "instances"], *(r for r in summary["instances_per_class"].items() if r[1])]
    if summary["semantic"]:
        shares = summary["pixel_share_per_class"]
        table = [["class", "pixels"], *((name, f"{share:.1%}") for name, share in shares.items())]
        print(f"Semantic labels, {1 - sum(shares.values()):.1%} of them void")
    else:
        spreads["object_size"] = "Object size"
        print(
            "{instances} instances ({masks} with masks, up to {most_instances_in_an_image} an "
            "image), {crowd_regions} crowd regions".format(**summary)
        )
    for key, title in spreads.items():
        if summary[key]:
            print("{}: {min:g} to {max:g} px, median {median:g}".format(title, **summary[key]))
    if len(table) > 1:
        print(f"\n{tabulate(table, 'firstrow', disable_numparse=[0])}\n")
    for finding in summary["findings"]:
        print(f"{finding['severity']}: {Finding(**finding)}")
    print("The data is usable." if summary["usable"] else "The data is not usable.")
