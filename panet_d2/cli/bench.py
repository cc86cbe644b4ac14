"""``panet bench``."""

import itertools
import re
import tempfile
from argparse import Namespace
from pathlib import Path

from tabulate import tabulate

from ..bench.contenders import CONTENDERS
from ..bench.timing import benchmark, describe_machine
from ..bench.workload import Case
from ..config import apply_overrides, load_config, parse_overrides
from ..data.dataset import Record
from ..data.images import read_record_image
from ..data.splits import read_checked
from ..data.synthetic import generate_shapes
from ..inference.detections import detect, model_input
from ..inference.onnx_model import OnnxModel, is_onnx
from ..modeling.families import family_of
from ..training.run_folder import to_json
from ..weights.checkpoint import read_checkpoint
from ..weights.settings import describe
from .data_flags import joined, read_data

__all__ = ["run"]


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d+)[x×]([1-9]\d+)", text)):
        raise ValueError(f"--sizes takes SHORTxLONG, such as 800x1333, not {text}")
    short, long = sorted(map(int, match.groups()))
    return short, long


def run(args: Namespace) -> None:
    source, weights = args.config or args.model or "COCO/panet_R_50_2x", ""
    if (
        args.model
        and Path(args.model).exists()
        and Path(args.model).suffix not in (".yaml", ".yml")
    ):
        weights = args.model
    exported = OnnxModel(weights) if is_onnx(weights) else None
    card = describe(read_checkpoint(weights)) if weights and not (args.config or exported) else None
    if source == weights and not (card or exported):
        raise ValueError(f"{weights} carries no config; give its --config")
    cfg = exported.source_cfg if exported else card.cfg if card else load_config(source)
    apply_overrides(cfg, parse_overrides(args.settings))
    # Only another instance segmentor is a peer of Mask R-CNN.
    names = (
        args.models or list(CONTENDERS)[: None if family_of(cfg).name in ("R-CNN", "SOLO") else 2]
    )
    if unknown := set(names) - set(CONTENDERS):
        raise ValueError(f"--models has {sorted(unknown)}; choose from {list(CONTENDERS)}")
    runs = args.runs or (3 if cfg.MODEL.DEVICE == "cpu" else 10)
    if min(runs, *args.batches) < 1:
        raise ValueError("--runs and --batches must be at least 1")
    cases = [
        Case(mode == "training", _size(size), batch)
        for mode, size, batch in itertools.product(args.modes, args.sizes, args.batches)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        if args.data:
            dataset = joined(read_data(args))
        else:
            dataset = read_checked(str(generate_shapes(Path(scratch), 8, size=(427, 640), most=12)))
        records = [
            record
            for record in dataset.records
            if any(not a["iscrowd"] for a in record["annotations"])
            and all("segmentation" in a for a in record["annotations"])
        ]
        if not records:
            raise ValueError(f"{dataset.source} has no image whose objects have masks")
        if exported:
            cases = _as_exported(exported, records[: runs * max(args.batches)], args.batches)
            cfg.MODEL.DEVICE = "cpu"
        results = benchmark(cfg, weights, records, names=names, cases=cases, runs=runs)
    report = {
        "model": source,
        "data": " and ".join(args.data) or "generated shapes",
        "machine": describe_machine(cfg.MODEL.DEVICE),
        "work": {"proposals": cases[0].proposals, "detections": cases[0].detections, "runs": runs},
        "results": results,
    }
    if args.json:
        print(to_json(report))
    else:
        _print_report(report, names)


def _as_exported(model: OnnxModel, records: list[Record], batches: list[int]) -> list[Case]:
    """An ONNX file's work cannot be fixed, so the others get its size, proposals and detections."""
    cfg, own = model.source_cfg, model.card.cfg
    found = [len(detect(model, own, [model_input(own, read_record_image(r))])[0]) for r in records]
    size, count = (
        (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST),
        max(round(sum(found) / len(found)), 1),
    )
    return [Case(False, size, batch, cfg.MODEL.RPN.POST_NMS_TOPK_TEST, count) for batch in batches]


def _print_report(report: dict, names: list[str]) -> None:
    print(
        "{model} on {data}".format(**report),
        "({device}, {threads} threads, torch {torch})".format(**report["machine"]),
    )
    print(tabulate([(name, CONTENDERS[name]) for name in names], tablefmt="plain"))
    for (mode, size, batch), group in itertools.groupby(
        report["results"], lambda row: (row["mode"], row["size"], row["batch"])
    ):
        rows = list(group)
        stages = list(dict.fromkeys(stage for row in rows[::-1] for stage in row["stages"]))
        table = [
            [
                row["model"],
                *(
                    1000 * row["stages"][stage] if stage in row["stages"] else None
                    for stage in stages
                ),
                1000 * row["network_seconds"],
                1000 * row["seconds"],
                f"{row['seconds'] / rows[0]['seconds']:.2f}×",
                row["peak_memory_mb"],
            ]
            for row in rows
        ]
        print(f"\n{mode.capitalize()} at {size[0]}×{size[1]}, ms for a batch of {batch}")
        print(
            tabulate(
                table, ["", *stages, "network", "total", "relative", "peak MB"], floatfmt=".0f"
            )
        )
