"""The arguments of the commands that time a model."""

from typing import Any

from .options import MANY, MODEL, verb

__all__ = ["add_commands"]


def add_commands(verbs: Any) -> None:
    add = verb(
        verbs,
        "bench",
        "Time a model beside its peers.",
        "data",
        "masks",
        "json",
        "config",
        "settings",
    ).add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"{MODEL} or a config (default: COCO/panet_R_50_2x)",
    )
    add("--data", **MANY, help="labelled images to run on (default: generated ones)")
    add("--sizes", nargs="+", default=["800x1333", "320x512"], metavar="SHORTxLONG")
    add("--batches", nargs="+", type=int, default=[1, 2], metavar="N")
    add("--modes", nargs="+", default=["inference", "training"], choices=["inference", "training"])
    add("--models", nargs="+", help="some of: ours plain matched detectron2 torchvision tuned")
    add("--runs", type=int, metavar="N", help="batches timed (default: 3 on the CPU, 10 on a GPU)")
