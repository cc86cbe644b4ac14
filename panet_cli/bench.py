"""The arguments of the commands that time a model."""

from typing import Any

from .options import MANY, MODEL, verb

__all__ = ["add_commands"]


def add_commands(verbs: Any) -> None:
    summary = "Time a model beside its peers."
    add = verb(verbs, "bench", summary, "data", "masks", "json", "config", "settings")
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"{MODEL} or a config (default: COCO/panet_R_50_2x)",
    )
    add("--data", **MANY, help="labelled images to run on (default: generated ones)")
    add("--sizes", nargs="+", metavar="SHORTxLONG", help="(default: 800x1333 320x512)")
    add("--batches", nargs="+", type=int, metavar="N", help="(default: 1 2)")
    add("--modes", nargs="+", choices=["inference", "training"], help="(default: both)")
    add(
        "--models",
        nargs="+",
        help="some of: ours compiled plain matched detectron2 mixed torchvision tuned ultralytics",
    )
    add(
        "--targets",
        action="store_true",
        help="measure this device's speed targets and, with MODEL and --data, the change in AP",
    )
    add("--runs", type=int, metavar="N", help="batches timed (default: 3 on the CPU, 10 on a GPU)")
