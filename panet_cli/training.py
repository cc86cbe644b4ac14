"""The arguments of the commands that train, export and compare models."""

from typing import Any

from .options import DATA, MANY, MODEL, SETS, verb

__all__ = ["add_commands"]


def add_commands(verbs: Any) -> None:
    add = verb(verbs, "train", "Train a model.", "data", "masks", "val", "recipe", "settings")
    add("--data", **MANY, metavar="TRAIN", help=SETS)
    add("--val", **MANY, help="validation data (default: the data's own split, or 15%% held out)")
    add("--config", help="a YAML file or a name like quick/panet (default: chosen for you)")
    models = "panet, solo, decoupled_solo, solov2, stlnet or rcnn"
    add("--model", help=f"without --config, what to fit to the data: {models}")
    add("--output", metavar="RUN", help="the run folder")
    add("--dry-run", action="store_true", help="print each setting and its source, and stop")
    add("--from", dest="start", metavar="MODEL", help="a checkpoint to start from")
    add("--resume", action="store_true", help="continue the run in --output")
    add("--num-gpus", type=int, default=1, metavar="N", help="processes on each machine")
    add("--num-machines", type=int, default=1, metavar="N")
    add("--machine-rank", type=int, default=0, metavar="N", help="this machine's number")
    add("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0")

    summary = "Write a model that runs without detectron2."
    add = verb(verbs, "export", summary, "data", "masks", "val", "config", "settings")
    add("model", metavar="MODEL", help=MODEL)
    add("--format", choices=["onnx", "torchscript"], help="default: by the name of --output")
    add("--output", required=True, metavar="FILE")
    add("--mask-grids", action="store_true", help="give small grids, not full-size masks")
    add("--int8", action="store_true", help="quantise, unless that costs over 0.5 AP")
    add("--data", **MANY, help="labelled images for the check, and for calibrating --int8")
    add("--val", **MANY, help="where to measure what --int8 costs (default: --data)")

    summary = "Does a model beat its baseline on this data?"
    add = verb(verbs, "compare", summary, "data", "masks", "val", "recipe", "settings")
    add("models", nargs="*", metavar="MODEL_OR_RESULTS", help="to compare, the baseline first")
    add("--data", **MANY, metavar="TRAIN", help="train a model and its baseline on this instead")
    add("--val", **MANY, help=DATA)
    add("--all-images", action="store_true", help="also score those that a model trained on")
    add("--config", help="what to train (default: chosen for you), or a bare checkpoint's config")
    add("--output", required=True, metavar="DIR", help="run it again to continue after a stop")
    add("--seeds", type=int, default=3, metavar="N")
    add("--ablate", action="store_true", help="also train the paper's steps between the two")
    add("--fusions", action="store_true", help="also train the paper's fusion variants")
    add("--jobs", type=int, default=1, metavar="N", help="runs to train at once")
    add("--resamples", type=int, default=1000, metavar="N")
