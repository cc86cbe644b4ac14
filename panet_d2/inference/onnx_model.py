"""An exported ONNX file, behind the interface of a detectron2 model."""

import json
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


def is_onnx(source: object) -> bool:
    return isinstance(source, str | Path) and str(source).lower().endswith(".onnx")


class OnnxModel(nn.Module):
    """Runs on ONNX Runtime. The file resizes images itself, so its card's config does not."""

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        runtime = optional_import("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        # Threads that spin between images would starve the reading and the writing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers = [
            name for name in runtime.get_available_providers() if name[:3] in ("CPU", "CUD")
        ]
        try:
            self.session = runtime.InferenceSession(str(path), options, providers)
            about = self.session.get_modelmeta().custom_metadata_map
            config, classes, ids = (
                json.loads(about[key]) for key in ("config", "classes", "category_ids")
            )
            data = json.loads(about.get("data", "null"))
        except Exception as error:  # The runtime's errors share no narrower base.
            raise ValueError(f"{path} is not a model that `panet export` wrote: {error}") from error
        self.source_cfg = parse_config(config, f"The config in {path}")
        self.card = ModelCard(self.source_cfg.clone(), classes, ids, data=data)
        cfg = self.card.cfg
        self.threshold_key = family_of(cfg).threshold_key
        cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.FORMAT, cfg.MODEL.DEVICE = 0, "RGB", "cpu"

    def run(self, rgb: np.ndarray, threshold: float) -> list[np.ndarray]:
        optional = {"threshold": np.array(threshold, np.float32)} if self.threshold_key else {}
        return self.session.run(None, {"image": rgb, **optional})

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
