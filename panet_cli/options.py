"""The options that several commands share."""

from collections.abc import Callable
from typing import Any

__all__ = ["DATA", "FORMATS", "MANY", "MODEL", "SETS", "verb"]

DATA = "a labelling tool's export, or a public dataset: its folder, its zip or its annotation file"
FORMATS = ["coco", "coco-rle", "yolo", "labelme", "geojson"]
SETS = f"{DATA}; may be repeated"
MANY: dict[str, Any] = {"action": "append", "default": []}
MODEL = "a checkpoint, a run folder, hf://owner/name, or coco for detectron2's Mask R-CNN"


def verb(verbs: Any, name: str, summary: str, *shared: str) -> Callable[..., Any]:
    """Add a command with the ``shared`` options that it names. Returns its ``add_argument``."""
    epilog = "Config settings may follow as KEY VALUE pairs." if "settings" in shared else None
    command = verbs.add_parser(name, help=summary, description=summary, epilog=epilog)
    command.set_defaults(takes_settings="settings" in shared)
    add = command.add_argument
    if "masks" in shared:
        masks = "folder of label maps: one for every set, or one for each --data"
        add("--masks", **MANY, metavar="DIR", help=masks)
    if "val" in shared:
        masks = "folder of label maps for --val, if it has its own"
        add("--val-masks", **MANY, metavar="DIR", help=masks)
    if "data" in shared:
        skipping = "name the missing and unreadable images, and go on without them"
        add("--skip-bad-images", action="store_true", help=skipping)
    if "tile" in shared:
        add("--tile", type=int, metavar="SIZE", help="work in tiles of this side")
    if "recipe" in shared:
        sizes = ["small", "medium", "large"]
        add("--size", choices=sizes, help="without --config: faster, or more accurate")
        add("--epochs", type=float, help="passes over the training data")
        add("--minutes", type=float, help="fit a run's schedule to this much time")
    if "json" in shared:
        add("--json", action="store_true", help="print JSON instead of text")
    if "config" in shared:
        add("--config", help="only for a checkpoint that another tool wrote")
    return add
