"""Writing an exported model, and reading it back for its check."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..compat import optional_import
from ..config import dump_config
from ..data.dataset import Record
from ..data.mapper import read_record_image
from ..engine.onnx_model import OnnxModel
from ..weights.checkpoint import FORMAT_VERSION, ModelCard
from .graph import Exported

__all__ = ["Runner", "quantize", "write_onnx", "write_torchscript"]

Runner = Callable[[np.ndarray, float], Sequence[np.ndarray]]  # RGB image and threshold to outputs
_OPSET = 17  # Before 16, ROIAlign is off by half a pixel.
_OUTPUTS = re.compile(r"cls_score|(row|column)_outputs|kernel_output")  # These stay in float32.
_EXAMPLE = (203, 317, 3)
_CALIBRATION_IMAGES = 32


def _metadata(card: ModelCard) -> dict[str, Any]:
    short, long = card.cfg.INPUT.MIN_SIZE_TEST, card.cfg.INPUT.MAX_SIZE_TEST
    rule = "The model scales the image itself, bilinearly, to short_side, or less if its long side "
    rule += "would pass max_long_side. Results are in the original pixels."
    return {
        "format_version": FORMAT_VERSION,
        "input": "uint8 (height, width, 3), RGB, of any size",
        "resize": {"short_side": short, "max_long_side": long, "rule": rule},
        "classes": card.classes,
        "category_ids": card.category_ids,
        "config": dump_config(card.cfg),
    }


def _example() -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, _EXAMPLE, np.uint8))


@torch.no_grad()
def write_torchscript(graph: Exported, card: ModelCard, path: Path) -> Runner:
    traced = torch.jit.trace(graph, (_example(),), check_trace=False)
    torch.jit.save(traced, path, {"metadata.json": json.dumps(_metadata(card))})
    loaded = torch.jit.load(path)

    @torch.no_grad()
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
        (_example(), graph.score_threshold.clone())[: 1 + thresholded],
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
    model = onnx.load(path)

    def feeds() -> Iterator[dict[str, np.ndarray]]:
        for record in records[:: -(-len(records) // _CALIBRATION_IMAGES)]:
            yield {"image": np.ascontiguousarray(read_record_image(record)[..., ::-1])}

    class Images(quantization.CalibrationDataReader):  # type: ignore[name-defined]
        remaining = feeds()

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining, None)

    widths = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    nodes = [
        node.name
        for node in model.graph.node
        if "/bottom_up/" in node.name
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
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
