"""The arguments of the commands that run a trained model."""

from typing import Any

from .options import FORMATS, MANY, MODEL, SETS, verb

__all__ = ["add_commands"]


def add_commands(verbs: Any) -> None:
    summary = "Score a model or a results file."
    add = verb(verbs, "eval", summary, "tile", "data", "masks", "json", "config", "settings")
    add("model", nargs="?", metavar="MODEL", help=MODEL)
    add("--data", **MANY, metavar="VAL", help=f"{SETS} (default: the run's validation images)")
    add("--all-images", action="store_true", help="also score those that the model trained on")
    add("--tta", action="store_true", help="test-time augmentation: scales, flips and voting")
    add("--voc", action="store_true", help="also give Pascal VOC's mAP")
    add("--threshold", type=float, help="count from this score (default: as chosen on validation)")
    add("--counts", action="store_true", help="also give F1 by threshold, and the confusion matrix")
    add("--output", metavar="DIR", help="write the figures, and a page with the worst images")
    add("--predictions", metavar="FILE", help="a COCO results file to score instead of a model")

    add = verb(verbs, "predict", "Find objects in images and videos.", "tile", "config", "settings")
    add("model", metavar="MODEL", help=MODEL)
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER")
    add("--output", required=True, metavar="DIR")
    add("--threshold", type=float, help="lowest score kept (default: as chosen on validation)")
    add("--classes", nargs="+", metavar="NAME", help="keep only these")
    outputs = ["overlays", "results", "counts", "tracks", "dataset", "label-maps", "csv", "texture"]
    add(
        "--save",
        nargs="+",
        choices=outputs,
        help="default: the first two, a semantic model's label maps, and with --track, tracks",
    )
    add("--format", choices=FORMATS, help="save a dataset, with its labels in this format")
    add("--track", action="store_true", help="follow objects through videos, stacks and folders")
