"""``panet export``."""

import logging
from argparse import Namespace
from pathlib import Path

from ..config import load_config, parse_overrides
from ..data.dataset import Dataset
from ..data.images import read_record_image
from ..evaluation.loop import evaluate
from ..evaluation.scoring import headline
from ..exporting import as_graph
from ..exporting.files import quantize, write_onnx, write_torchscript
from ..exporting.verify import verify
from ..inference.build import load_model
from ..inference.onnx_model import OnnxModel, is_onnx
from ..output_folder import output_file
from .data_flags import joined, read_data, read_val

__all__ = ["run"]

logger = logging.getLogger(__name__)
_MOST_LOSS = 0.5


def run(args: Namespace) -> None:
    output = Path(args.output)
    onnx = args.format == "onnx" if args.format else is_onnx(output)
    if onnx != is_onnx(output) or output.suffix == ".pth" or is_onnx(args.model):
        raise ValueError(
            "Export a checkpoint to a file that ends in .onnx for ONNX, or .pt for TorchScript"
        )
    if output.exists() and Path(args.model).exists() and output.samefile(args.model):
        raise ValueError(f"--output {output} is the model itself")
    if args.int8 and not (onnx and args.data):
        raise ValueError(
            "--int8 needs --format onnx, and labelled --data to calibrate on and to score"
        )
    with output_file(output) as draft:
        names = _export(args, draft)
    logger.info(
        "Wrote %s, which gives %s, and checked it against PyTorch", output, ", ".join(names)
    )


def _export(args: Namespace, path: Path) -> list[str]:
    """Returns the names of the model's outputs."""
    sets, val = read_data(args), read_val(args)
    dataset = joined(sets) if sets else None
    plain = {"MODEL.DEVICE": "cpu", "SPEED.ACCELERATE": False, "SPEED.PRECISION": "float32"}
    whole = {"TEST.AUG.ENABLED": False, "TEST.TILE.SIZE": 0}
    cfg = load_config(args.config) if args.config else None
    model, card = load_model(args.model, parse_overrides(args.settings) | plain | whole, cfg=cfg)
    graph = as_graph(model, card.cfg, mask_grids=args.mask_grids)
    exported = (write_onnx if is_onnx(path) else write_torchscript)(graph, card, path)
    images = [read_record_image(record) for record in dataset.records[:2]] if dataset else []
    verify(exported, model, card.cfg, images)
    if dataset and args.int8:
        _to_int8(path, dataset, joined(val, "val") if val else dataset)
    return graph.output_names


def _to_int8(path: Path, calibration: Dataset, validation: Dataset) -> None:
    def scored() -> tuple[str, float]:
        model = OnnxModel(path)
        return headline(evaluate(model, model.card, validation.part("val")))

    name, before = scored()
    quantize(path, calibration.part("train").records)
    after = scored()[1]
    summary = f"int8 takes {name} from {before:.2f} to {after:.2f} on {validation.source}"
    if not before - after <= _MOST_LOSS:
        raise ValueError(
            f"{summary}, a loss of over {_MOST_LOSS}. Nothing was written; export without --int8"
        )
    logger.info("%s", summary)
