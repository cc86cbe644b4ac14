"""``panet check``."""

import logging
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from PIL import Image
from tabulate import tabulate

from ..data.check import summarize
from ..data.dataset import Dataset, Finding
from ..data.formats import read_dataset
from ..inference.overlay import sample_sheet
from ..output_folder import output_file
from ..training.run_folder import to_json

__all__ = ["run"]

logger = logging.getLogger(__name__)


def run(args: Namespace) -> int:
    with output_file(Path(args.sheet)) if args.sheet else nullcontext() as draft:
        dataset = _read(args)
        summary = summarize(dataset)
        if args.json:
            print(to_json(summary))
        else:
            _print_summary(summary)
        # Bad images do not stop the others from being drawn.
        sound = all(f.severity != "fault" or f.skippable for f in dataset.findings)
        good = [record for record in dataset.records if not record.get("bad")]
        if draft and sound and good:
            Image.fromarray(sample_sheet(dataset.with_records(good))[..., ::-1]).save(draft)
        elif draft:
            logger.warning("%s was not drawn, since the data has faults", args.sheet)
    return 0 if summary["usable"] else 2


def _read(args: Namespace) -> Dataset:
    try:
        return read_dataset(args.data, args.masks, skip_bad_images=args.skip_bad_images)
    except (ValueError, OSError) as error:
        if not args.json:
            raise
        return Dataset(args.data, [], [], {}, [Finding("fault", "Unreadable", 1, [str(error)])])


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
