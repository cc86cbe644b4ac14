"""``panet_d2.export``, which ``panet export`` calls."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..choices import one_of
from ..config import Config, apply_overrides, given_config, parse_overrides, require
from ..data.dataset import Dataset
from ..data.images import read_record_image
from ..data.sources import Paths, Sources, joined, listed
from ..data.tiles import cut_into_tiles
from ..evaluation.loop import evaluate
from ..evaluation.scoring import headline
from ..inference.build import load_model
from ..inference.onnx_model import OnnxModel, is_onnx
from ..messages import on_screen
from ..output_folder import output_file
from . import as_graph
from .files import quantize, write_onnx, write_torchscript
from .verify import verify

__all__ = ["export"]

logger = logging.getLogger(__name__)
_MOST_LOSS = 0.5
# What is traced is the plain model on one image, or on one tile. The file runs on any device.
_PLAIN = {"MODEL.DEVICE": "cpu", "SPEED.ACCELERATE": False, "SPEED.PRECISION": "float32"}


def export(
    model: str | os.PathLike,
    output: str | os.PathLike,
    *,
    format: str | None = None,
    config: str | Path | CfgNode | None = None,
    mask_grids: bool = False,
    int8: bool = False,
    data: Paths = (),
    val: Paths = (),
    masks: Paths = (),
    val_masks: Paths = (),
    skip_bad_images: bool = False,
    settings: Mapping[str, Any] | Sequence[Any] = (),
) -> dict[str, Any]:
    """Write a model that runs without detectron2. The arguments are those of ``panet export``.

    >>> panet_d2.export("run", "model.onnx")

    Returns:
        The file's ``path``, its ``format``, and the names of its ``outputs``.
    """
    source, path = os.fspath(model), Path(output)
    by_name = "onnx" if is_onnx(path) else "torchscript"
    format = one_of("--format", format or by_name, ("onnx", "torchscript"))
    if format != by_name or path.suffix == ".pth" or is_onnx(source):
        raise ValueError(
            "Export a checkpoint to a file that ends in .onnx for ONNX, or .pt for TorchScript"
        )
    if path.exists() and Path(source).exists() and path.samefile(source):
        raise ValueError(f"--output {path} is the model itself")
    if int8 and not (format == "onnx" and listed(data)):
        raise ValueError(
            "--int8 needs --format onnx, and labelled --data to calibrate on and to score"
        )
    if listed(val) and not int8:
        raise ValueError(
            "--val is where the cost of --int8 is measured; add --int8, or leave it out"
        )
    sources = Sources(data, val, masks, val_masks, skip_bad_images)
    with on_screen():
        with output_file(path) as draft:
            sets, held_out = sources.read_data(), sources.read_val()
            dataset = joined(sets) if sets else None
            overrides, cfg = parse_overrides(settings), given_config(config)
            network, card = load_model(source, overrides, cfg=cfg, adapt=_make_plain)
            graph = as_graph(network, card.cfg, mask_grids=mask_grids).eval()
            exported = (write_onnx if format == "onnx" else write_torchscript)(graph, card, draft)
            samples = dataset.records[:2] if dataset else []
            verify(exported, network, card.cfg, [read_record_image(record) for record in samples])
            if dataset and int8:
                _to_int8(draft, dataset, joined(held_out, "val") if held_out else dataset)
        names = ", ".join(graph.output_names)
        logger.info("Wrote %s, which gives %s, and checked it against PyTorch", path, names)
    return {"path": str(path), "format": format, "outputs": graph.output_names}


def _make_plain(cfg: Config) -> None:
    if cfg.is_users("SPEED.PRECISION") and cfg.SPEED.PRECISION not in ("auto", "float32"):
        raise ValueError(
            f"An exported file computes in float32, so SPEED.PRECISION {cfg.SPEED.PRECISION} would "
            "have no effect. Leave it out, or use --int8 for a smaller file"
        )
    apply_overrides(cfg, _PLAIN)
    require(cfg, {"TEST.AUG.ENABLED": False}, "For an exported file")


def _to_int8(path: Path, calibration: Dataset, validation: Dataset) -> None:
    def scored() -> tuple[str, float]:
        model = OnnxModel(path)
        return headline(evaluate(model, model.card, validation.part("val")))

    name, before = scored()
    seen = calibration.part("train")
    if side := OnnxModel(path).card.cfg.TEST.TILE.SIZE:
        seen = cut_into_tiles(seen, side)
    quantize(path, seen.records)
    after = scored()[1]
    summary = f"int8 takes {name} from {before:.2f} to {after:.2f} on {validation.source}"
    if not before - after <= _MOST_LOSS:
        raise ValueError(
            f"{summary}, a loss of over {_MOST_LOSS}. Nothing was written; export without --int8"
        )
    logger.info("%s", summary)
