"""Writing an exported model, and reading it back for its check."""

import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from ..compat import optional_import
from ..config import apply_overrides, default_config, dump_config, flatten
from ..data.dataset import Record, evenly_spaced
from ..data.images import read_record_image
from ..inference.onnx_model import OnnxModel
from ..weights.checkpoint import FORMAT_VERSION, ModelCard
from .graph import Exported, graph_input

__all__ = ["Runner", "quantize", "write_onnx", "write_torchscript"]

Runner = Callable[[np.ndarray, float], Sequence[np.ndarray]]  # RGB image and threshold to outputs
_OPSET = 17  # Before 16, ROIAlign is off by half a pixel.
_OUTPUTS = re.compile(r"cls_score|(row|column)_outputs|kernel_output")  # These stay in float32.
_EXAMPLE_SIZE = (203, 317)
_CALIBRATION_IMAGES = 32


def _without_paths(cfg: CfgNode) -> CfgNode:
    """An export goes to other people, and where its data and its run were is not for them."""
    private = {
        key
        for key, value in flatten(cfg)
        if key.startswith(("DATASETS.", "OUTPUT_DIR", "MODEL.WEIGHTS"))
        or (isinstance(value, str) and os.path.isabs(value))
    }
    cfg = cfg.clone()
    apply_overrides(cfg, {key: value for key, value in flatten(default_config()) if key in private})
    return cfg


def _metadata(card: ModelCard) -> dict[str, Any]:
    short, long = card.cfg.INPUT.MIN_SIZE_TEST, card.cfg.INPUT.MAX_SIZE_TEST
    rule = "The model scales the image itself, bilinearly, to short_side, or less if its long side "
    rule += "would pass max_long_side. Results are in the original pixels."
    tile = card.cfg.TEST.TILE  # The caller cuts the tiles, as `panet predict` does.
    count, picked = len(card.cfg.MODEL.PIXEL_MEAN), list(card.cfg.INPUT.CHANNELS)
    channels = "RGB" if count == 3 else "in the order of the image's file"
    if picked:
        channels = f"the image's channels {picked * (count // len(picked))}, counting from 0"
    return {
        "format_version": FORMAT_VERSION,
        "input": f"uint8 (height, width, {count}), {channels}, of any size",
        "resize": {"short_side": short, "max_long_side": long, "rule": rule},
        "tile": {"size": tile.SIZE, "overlap": tile.OVERLAP} if tile.SIZE else None,
        "classes": card.classes,
        "category_ids": card.category_ids,
        "data": card.data,
        "thresholds": card.thresholds,
        "keypoint_names": card.keypoint_names,
        "config": dump_config(_without_paths(card.cfg)),
    }


def _example(card: ModelCard) -> torch.Tensor:
    shape = (*_EXAMPLE_SIZE, len(card.cfg.MODEL.PIXEL_MEAN))
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


@torch.no_grad()
def write_torchscript(graph: Exported, card: ModelCard, path: Path) -> Runner:
    traced = torch.jit.trace(graph.requires_grad_(False), (_example(card),), check_trace=False)
    saved = io.BytesIO()
    torch.jit.save(traced, saved, {"metadata.json": json.dumps(_metadata(card))})
    with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(path, "w") as shared:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):  # Stack traces, with this machine's paths.
                shared.writestr(name, whole.read(name), whole.getinfo(name).compress_type)
    loaded = torch.jit.load(path)

    def run(image: np.ndarray, threshold: float) -> list[np.ndarray]:
        loaded.score_threshold.fill_(threshold)
        return [output.numpy() for output in loaded(torch.from_numpy(image))]

    return run


@torch.no_grad()
def write_onnx(graph: Exported, card: ModelCard, path: Path) -> Runner:
    onnx = optional_import("onnx", "onnx")
    pixels = {"image": (0, 1), "labels": (0, 1), "masks": (1, 2), "logits": (1, 2)}
    thresholded = "scores" in graph.output_names
    axes = {
        name: dict(zip(pixels.get(name, ()), ("height", "width"), strict=False))
        | ({0: "objects"} if thresholded and name != "image" else {})
        for name in ("image", *graph.output_names)
    }
    torch.onnx.export(
        graph,
        (_example(card), graph.score_threshold.clone())[: 1 + thresholded],
        str(path),
        input_names=["image", "threshold"][: 1 + thresholded],
        output_names=graph.output_names,
        dynamic_axes=axes,
        opset_version=_OPSET,
        dynamo=False,  # That exporter fails on detectron2's models.
    )
    model = onnx.load(path)
    if thresholded:  # An input that is also an initialiser may be left out.
        default = onnx.numpy_helper.from_array(graph.score_threshold.numpy(), "threshold")
        model.graph.initializer.append(default)
    onnx.helper.set_model_props(
        model, {key: json.dumps(value) for key, value in _metadata(card).items()}
    )
    onnx.save(model, path)
    return OnnxModel(path).run


def quantize(path: Path, records: Sequence[Record]) -> None:
    """Put the backbone and the 3×3 convolutions in int8, with ranges measured on these images."""
    onnx, quantization = (
        optional_import(name, "onnx") for name in ("onnx", "onnxruntime.quantization")
    )
    model, cfg = onnx.load(path), OnnxModel(path).source_cfg

    def feeds() -> Iterator[dict[str, np.ndarray]]:
        for record in evenly_spaced(records, _CALIBRATION_IMAGES):
            yield {"image": np.ascontiguousarray(graph_input(cfg, read_record_image(record)))}

    class Images(quantization.CalibrationDataReader):  # type: ignore[name-defined]
        remaining = feeds()

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining, None)

    widths = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    # A transformer's sums have outliers that 8 bits cannot hold, so its blocks stay as they are.
    convolutional = not any(
        "/bottom_up/" in n.name and n.op_type == "Softmax" for n in model.graph.node
    )
    nodes = [
        node.name
        for node in model.graph.node
        if (convolutional and "/bottom_up/" in node.name)
        or (
            node.op_type == "Conv"
            and widths.get(node.input[1], [0])[-1] == 3
            and not _OUTPUTS.search(node.name)
        )
    ]
    quantization.quantize_static(
        path,
        path,
        Images(),
        nodes_to_quantize=nodes,
        op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
        per_channel=True,
        reduce_range=True,  # With all 8 bits, sums saturate on CPUs without VNNI.
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
