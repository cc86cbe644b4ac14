"""The arguments of the commands that check and convert data and other tools' files."""

from typing import Any

from .options import DATA, verb

__all__ = ["add_commands"]


def add_commands(verbs: Any) -> None:
    add = verb(
        verbs, "check", "Report on a dataset; exit with 2 if it is unusable.", "data", "json"
    ).add_argument
    add("data", metavar="DATA", help=DATA)
    add("--masks", default="", metavar="DIR", help="folder of label maps")
    add("--sheet", metavar="FILE", help="draw labelled samples into this image")

    add = verb(
        verbs, "convert", "Import another tool's checkpoint.", "config", "settings"
    ).add_argument
    add(
        "checkpoint", metavar="CHECKPOINT", help="the PANet authors', torchvision's or detectron2's"
    )
    add("--output", required=True, metavar="MODEL.pth")
