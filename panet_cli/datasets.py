"""The arguments of the commands that check, convert and label data and other tools' files."""

from typing import Any

from .options import DATA, FORMATS, verb

__all__ = ["add_commands"]

_FORMAT = "of the new dataset (default: coco, with polygons)"


def add_commands(verbs: Any) -> None:
    add = verb(
        verbs, "check", "Report on a dataset; exit with 2 if it is unusable.", "data", "json"
    )
    add("data", metavar="DATA", help=DATA)
    add("--masks", default="", metavar="DIR", help="folder of label maps")
    add("--sheet", metavar="FILE", help="draw labelled samples into this image")

    summary = "Write a dataset in another format, or import another tool's checkpoint."
    add = verb(verbs, "convert", summary, "data", "config", "settings")
    checkpoint = "a checkpoint of the PANet authors, torchvision or detectron2"
    add("source", metavar="SOURCE", help=f"a dataset; or {checkpoint}")
    add("--output", required=True, help="a folder for a dataset, or MODEL.pth for a checkpoint")
    add("--format", choices=FORMATS, help=_FORMAT)
    add("--masks", default="", metavar="DIR", help="folder of label maps")

    add = verb(verbs, "label", "Make masks from a dataset's boxes, with SAM 2.1.", "data")
    add("data", metavar="DATA", help=DATA)
    add("--output", required=True, metavar="DIR", help="folder for the new dataset")
    add("--format", choices=FORMATS, default="coco", help=_FORMAT)
    add("--model", help="a SAM 2 model's hub name or folder (default: facebook/sam2.1-hiera-tiny)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--replace", action="store_true", help="make new masks for objects that have one too")
