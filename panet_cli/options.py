"""The options that several commands share."""

import argparse
from typing import Any

__all__ = ["DATA", "FORMATS", "MANY", "MODEL", "SETS", "verb"]

DATA = "a labelling tool's export, or a public dataset: its folder, its zip or its annotation file"
FORMATS = ["coco", "coco-rle", "yolo", "labelme", "geojson"]
SETS = f"{DATA}; may be repeated"
MANY: dict[str, Any] = {"action": "append", "default": []}
MODEL = "a checkpoint, a run folder, hf://owner/name, or coco for detectron2's Mask R-CNN"


def verb(verbs: Any, name: str, summary: str, *shared: str) -> argparse.ArgumentParser:
    """Add a command, with those of the shared options that it names."""
    epilog = "Config settings may follow as KEY VALUE pairs." if "settings" in shared else None
    command = verbs.add_parser(name, help=summary, description=summary, epilog=epilog)
    command.set_defaults(takes_settings="settings" in shared)
    if "masks" in shared:
        masks = "folder of label maps: one for every set, or one for each --data"
        command.add_argument("--masks", **MANY, metavar="DIR", help=masks)
    if "val" in shared:
        masks = "folder of label maps for --val, if it has its own"
        command.add_argument("--val-masks", **MANY, metavar="DIR", help=masks)
    if "data" in shared:
        command.add_argument(
            "--skip-bad-images",
            action="store_true",
            help="name the missing and unreadable images, and go on without them",
        )
    if "tile" in shared:
        command.add_argument("--tile", type=int, metavar="SIZE", help="work in tiles of this side")
    if "recipe" in shared:
        add = command.add_argument
        sizes = ["small", "medium", "large"]
        add("--size", choices=sizes, help="without --config: faster, or more accurate")
        add("--epochs", type=float, help="passes over the training data")
        add("--minutes", type=float, help="fit a run's schedule to this much time")
    if "json" in shared:
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
    if "config" in shared:
        command.add_argument("--config", help="only for a checkpoint that another tool wrote")
    return command
