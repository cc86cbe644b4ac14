"""``panet check``."""

from argparse import Namespace
from pathlib import Path

from PIL import Image
from tabulate import tabulate

from ..data.check import summarize
from ..data.dataset import Dataset, Finding
from ..data.formats import read_dataset
from ..engine.run_folder import to_json
from ..report.overlay import sample_sheet

__all__ = ["run"]


def run(args: Namespace) -> int:
    try:
        dataset = read_dataset(args.data, args.masks)
    except (ValueError, OSError) as error:
        if not args.json:
            raise
        dataset = Dataset(args.data, [], [], {}, [Finding("fault", "Unreadable", 1, [str(error)])])
    summary = summarize(dataset)
    if args.json:
        print(to_json(summary))
    else:
        _print_summary(summary)
    if args.sheet and summary["usable"]:
        sheet = Path(args.sheet)
        if any(sheet.absolute() == Path(record["file_name"]) for record in dataset.records):
            raise ValueError(f"--sheet {sheet} is one of the dataset's images")
        sheet.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample_sheet(dataset)[..., ::-1]).save(sheet)
    return 0 if summary["usable"] else 2


def _print_summary(summary: dict) -> None:
    splits = ", ".join(f"{count} {name}" for name, count in summary["splits"].items())
    print(
        f"{summary['source']}\n{summary['images']} images{f' ({splits})' if splits else ''}, "
        f"{summary['instances']} instances ({summary['masks']} with masks, up to "
        f"{summary['most_instances_in_an_image']} an image), "
        f"{summary['crowd_regions']} crowd regions"
    )
    for key, title in (("image_short_side", "Image short side"), ("object_size", "Object size")):
        if summary[key]:
            print("{}: {min:g} to {max:g} px, median {median:g}".format(title, **summary[key]))
    used = [row for row in summary["instances_per_class"].items() if row[1]]
    if used:
        print(f"\n{tabulate(used, ['class', 'instances'], disable_numparse=[0])}\n")
    for finding in summary["findings"]:
        print(f"{finding['severity']}: {Finding(**finding)}")
    print("The data is usable." if summary["usable"] else "The data is not usable.")
