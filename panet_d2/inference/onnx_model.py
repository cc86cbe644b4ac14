"""An exported ONNX file, behind the interface of a detectron2 model."""

import json
import logging
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import nn

from ..compat import optional_import
from ..config import parse_config
from ..modeling.families import family_of
from ..weights.checkpoint import ModelCard

__all__ = ["OnnxModel", "is_onnx"]

logger = logging.getLogger(__name__)
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def is_onnx(source: object) -> bool:
    return isinstance(source, str | Path) and str(source).lower().endswith(".onnx")


def _sessions(path: str, device: str | None) -> tuple[Any, Any]:
    """A session on the CPU, and one on the GPU if that is wanted and can be had."""
    runtime = optional_import("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    # Threads that spin between images would starve the reading and the writing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        on_cpu = runtime.InferenceSession(path, options, [_CPU])
    except Exception as error:  # The runtime's errors share no narrower base.
        raise ValueError(f"{path} is not a model that `panet export` wrote: {error}") from error
    if device == "cpu" or (device is None and _CUDA not in runtime.get_available_providers()):
        return on_cpu, None
    try:
        wanted = torch.device(device or "cuda")
        # The default search times every algorithm again for each new size of image.
        settings = {
            "device_id": wanted.index or 0,
            "cudnn_conv_algo_search": "HEURISTIC",
            "use_tf32": 0,
        }
        on_gpu = runtime.InferenceSession(path, options, [(_CUDA, settings), _CPU])
        if wanted.type != "cuda" or _CUDA not in on_gpu.get_providers():
            raise RuntimeError("it needs onnxruntime-gpu and an NVIDIA GPU")
    except Exception as error:
        if device:
            raise ValueError(f"ONNX Runtime cannot use MODEL.DEVICE {device}: {error}") from error
        logger.warning("ONNX Runtime uses the CPU, since its CUDA provider failed: %s", error)
        return on_cpu, None
    return on_cpu, on_gpu


class OnnxModel(nn.Module):
    """Runs on ONNX Runtime. The file resizes images itself, so its card's config does not.

    Args:
        device: "cpu" or a CUDA device. By default, a GPU if the runtime has one.
    """

    def __init__(self, path: str | Path, device: str | None = None) -> None:
        super().__init__()
        self.session, self._on_gpu = _sessions(str(path), device)
        try:
            about = self.session.get_modelmeta().custom_metadata_map
            config, classes, ids = (
                json.loads(about[key]) for key in ("config", "classes", "category_ids")
            )
            data = json.loads(about.get("data", "null"))
            thresholds = json.loads(about.get("thresholds", "[]"))
        except (KeyError, ValueError) as error:
            raise ValueError(f"{path} is not a model that `panet export` wrote: {error}") from error
        self.source_cfg = parse_config(config, f"The config in {path}")
        self.card = ModelCard(
            self.source_cfg.clone(), classes, ids, data=data, thresholds=thresholds
        )
        cfg = self.card.cfg
        self.threshold_key = family_of(cfg).threshold_key
        cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.FORMAT, cfg.MODEL.DEVICE = 0, "RGB", "cpu"

    def run(self, rgb: np.ndarray, threshold: float) -> list[np.ndarray]:
        optional = {"threshold": np.array(threshold, np.float32)} if self.threshold_key else {}
        inputs = {"image": rgb, **optional}
        if self._on_gpu:
            try:
                return self._on_gpu.run(None, inputs)
            except Exception as error:
                outputs = self.session.run(None, inputs)  # If this fails, the image is at fault.
                logger.warning("ONNX Runtime goes on with the CPU, since on the GPU: %s", error)
                self._on_gpu = None
                return outputs
        return self.session.run(None, inputs)

    def forward(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        outputs: list[dict[str, Any]] = []
        for item in inputs:
            rgb = item["image"].permute(1, 2, 0).contiguous().numpy()
            if not self.threshold_key:
                outputs.append({"sem_seg": torch.from_numpy(self.run(rgb, 0)[1])})
                continue
            found = self.run(rgb, attrgetter(self.threshold_key)(self.card.cfg))
            boxes, scores, classes, *masks = map(torch.from_numpy, found)
            instances = Instances(
                rgb.shape[:2], pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes
            )
            for mask in masks:
                instances.set("pred_masks" if mask.dtype == torch.bool else "mask_grids", mask)
            outputs.append({"instances": instances})
        return outputs
