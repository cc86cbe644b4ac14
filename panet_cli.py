"""The ``panet`` command's arguments.

This stands outside the package because importing that registers its models, which loads torch,
and ``panet --help`` should not wait for it.
"""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

__all__ = ["main"]

_DATA = "COCO JSON, or a folder of COCO, LabelMe, YOLO, VOC, Cityscapes or semantic labels"
_SETS = f"{_DATA}; may be repeated"
_MANY: dict[str, Any] = {"action": "append", "default": []}
_MODEL = "a checkpoint or a run folder"
_KEY = re.compile(r"[A-Z][A-Z_]+(\.[A-Z][A-Z0-9_]*)+|SEED|OUTPUT_DIR|CUDNN_BENCHMARK|VIS_PERIOD")
_JOINED = re.compile(r"\w+(\.\w+)+=")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="panet", description="PANet instance segmentation.")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")

    def verb(name: str, summary: str, *shared: str) -> argparse.ArgumentParser:
        epilog = "Config settings may follow as KEY VALUE pairs." if "settings" in shared else None
        command = verbs.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.set_defaults(takes_settings="settings" in shared, val=[], val_masks=[])
        if "masks" in shared:
            masks = "folder of label maps: one for every set, or one for each --data"
            command.add_argument("--masks", **_MANY, metavar="DIR", help=masks)
        if "val" in shared:
            masks = "folder of label maps for --val, if it has its own"
            command.add_argument("--val-masks", **_MANY, metavar="DIR", help=masks)
        if "data" in shared:
            command.add_argument(
                "--skip-bad-images",
                action="store_true",
                help="name the missing and unreadable images, and go on without them",
            )
        if "tile" in shared:
            command.add_argument(
                "--tile", type=int, metavar="SIZE", help="work in tiles of this side"
            )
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

    add = verb(
        "check", "Report on a dataset; exit with 2 if it is unusable.", "data", "json"
    ).add_argument
    add("data", metavar="DATA", help=_DATA)
    add("--masks", default="", metavar="DIR", help="folder of label maps")
    add("--sheet", metavar="FILE", help="draw labelled samples into this image")

    labelled = "data", "masks"
    add = verb("train", "Train a model.", *labelled, "val", "recipe", "settings").add_argument
    add("--data", **_MANY, metavar="TRAIN", help=_SETS)
    add("--val", **_MANY, help="validation data (default: the data's own split, or 15%% held out)")
    add("--config", help="a YAML file or a name like quick/panet (default: chosen for you)")
    models = ["panet", "solo", "decoupled_solo", "solov2", "stlnet", "rcnn"]
    add("--model", choices=models, help="without --config: what to fit to the data")
    add("--output", required=True, metavar="RUN", help="the run folder")
    add("--from", dest="start", metavar="MODEL", help="a checkpoint to start from")
    add("--resume", action="store_true", help="continue the run in --output")
    add("--num-gpus", type=int, default=1, metavar="N", help="processes on each machine")
    add("--num-machines", type=int, default=1, metavar="N")
    add("--machine-rank", type=int, default=0, metavar="N", help="this machine's number")
    add("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0")

    add = verb(
        "eval", "Score a model or a results file.", "tile", *labelled, "json", "config", "settings"
    ).add_argument
    add("model", nargs="?", metavar="MODEL", help=_MODEL)
    add("--data", **_MANY, metavar="VAL", help=f"{_SETS} (default: the run's validation images)")
    add("--all-images", action="store_true", help="also score those that the model trained on")
    add("--tta", action="store_true", help="test-time augmentation: scales, flips and voting")
    add("--voc", action="store_true", help="also give Pascal VOC's mAP")
    add("--predictions", metavar="FILE", help="a COCO results file to score instead of a model")

    add = verb(
        "predict", "Find objects in images and videos.", "tile", "config", "settings"
    ).add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER")
    add("--output", required=True, metavar="DIR")
    add("--threshold", type=float, help="lowest score kept (default: 0.5, and 0.05 in results)")
    add("--classes", nargs="+", metavar="NAME", help="keep only these")
    outputs = ["overlays", "results", "dataset", "label-maps", "csv", "texture"]
    add(
        "--save",
        nargs="+",
        choices=outputs,
        help="default: the first two, and a semantic model's label maps",
    )

    add = verb(
        "export",
        "Write a model that runs without detectron2.",
        *labelled,
        "val",
        "config",
        "settings",
    ).add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--format", choices=["onnx", "torchscript"], help="default: by the name of --output")
    add("--output", required=True, metavar="FILE")
    add("--mask-grids", action="store_true", help="give small grids, not full-size masks")
    add("--int8", action="store_true", help="quantise, unless that costs over 0.5 AP")
    add("--data", **_MANY, help="labelled images for the check, and for calibrating --int8")
    add("--val", **_MANY, help="where to measure what --int8 costs (default: --data)")

    add = verb(
        "compare",
        "Does a model beat its baseline on this data?",
        *labelled,
        "val",
        "recipe",
        "settings",
    ).add_argument
    add("models", nargs="*", metavar="MODEL_OR_RESULTS", help="to compare, the baseline first")
    add("--data", **_MANY, metavar="TRAIN", help="train a model and its baseline on this instead")
    add("--val", **_MANY, help=_DATA)
    add("--all-images", action="store_true", help="also score those that a model trained on")
    add("--config", help="what to train (default: chosen for you), or a bare checkpoint's config")
    add("--output", required=True, metavar="DIR", help="run it again to continue after a stop")
    add("--seeds", type=int, default=3, metavar="N")
    add("--ablate", action="store_true", help="also train the paper's steps between the two")
    add("--fusions", action="store_true", help="also train the paper's fusion variants")
    add("--jobs", type=int, default=1, metavar="N", help="runs to train at once")
    add("--resamples", type=int, default=1000, metavar="N")

    add = verb("convert", "Import another tool's checkpoint.", "config", "settings").add_argument
    add(
        "checkpoint", metavar="CHECKPOINT", help="the PANet authors', torchvision's or detectron2's"
    )
    add("--output", required=True, metavar="MODEL.pth")

    add = verb(
        "bench", "Time a model beside its peers.", *labelled, "json", "config", "settings"
    ).add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"{_MODEL} or a config (default: COCO/panet_R_50_2x)",
    )
    add("--data", **_MANY, help="labelled images to run on (default: generated ones)")
    add("--sizes", nargs="+", default=["800x1333", "320x512"], metavar="SHORTxLONG")
    add("--batches", nargs="+", type=int, default=[1, 2], metavar="N")
    add("--modes", nargs="+", default=["inference", "training"], choices=["inference", "training"])
    add("--models", nargs="+", help="some of: ours plain matched detectron2 torchvision tuned")
    add("--runs", type=int, metavar="N", help="batches timed (default: 3 on the CPU, 10 on a GPU)")
    return parser


def _split_settings(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Take out the KEY VALUE pairs, so that they may stand anywhere among the options."""
    rest: list[str] = []
    settings: list[str] = []
    for word in arguments:
        is_key = _KEY.fullmatch(word) and not os.path.exists(word)
        is_joined = _JOINED.match(word) and not os.path.exists(word)
        if is_joined and not len(settings) % 2:
            settings += word.split("=", 1)
        else:
            (settings if is_key or len(settings) % 2 else rest).append(word)
    return rest, settings


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    rest, settings = _split_settings(sys.argv[1:] if arguments is None else arguments)
    args = parser.parse_args(rest)
    if settings and not args.takes_settings:
        parser.error(f"unrecognized arguments: {' '.join(settings)}")
    args.settings = settings
    try:
        from panet_d2.cli import console
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return console.run(lambda: importlib.import_module(f"panet_d2.cli.{args.verb}").run(args))


if __name__ == "__main__":
    sys.exit(main())
