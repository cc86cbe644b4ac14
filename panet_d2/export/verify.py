"""The check that every export must pass: the file against the PyTorch model."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.layers import paste_masks_in_image

from ..data.images import read_image
from ..data.synthetic import generate_shapes
from ..engine.detections import find_instances, model_input
from .files import Runner

__all__ = ["verify"]

_SIZES = ((157, 111), (420, 640))  # Neither is the size that was traced.
# Rounding can tip NMS either way, so a few detections may have no twin.
_LEAST_SHARE = 0.9


def verify(run: Runner, model: Any, cfg: CfgNode, images: Sequence[np.ndarray] = ()) -> None:
    """Raise unless ``run`` agrees with ``model`` on other sizes, and where nothing is found.

    It lowers the model's threshold to 0, so that any image gives detections to compare.
    """
    with tempfile.TemporaryDirectory() as folder:
        generated = [
            read_image(generate_shapes(Path(folder), 1, size=size) / "0001.jpg") for size in _SIZES
        ]
    for module in model.modules():
        if hasattr(module, "test_score_thresh"):
            module.test_score_thresh = 0.0
    for bgr in [*generated, *images]:
        (expected,) = find_instances(model, cfg, [model_input(cfg, bgr)])
        boxes, scores, classes, *masks = (torch.tensor(x) for x in run(bgr[..., ::-1].copy(), 0.0))
        twins = (expected.pred_boxes.tensor[:, None] - boxes).abs().amax(2) <= 2e-3 * max(bgr.shape)
        twins &= (expected.scores[:, None] - scores).abs() <= 5e-3
        twins &= expected.pred_classes[:, None] == classes
        for ours, theirs in twins.nonzero().tolist() if masks else ():
            mask, found = expected.mask_grids[[ours]], masks[0][theirs]
            if found.dtype == torch.bool:
                mask = paste_masks_in_image(mask, boxes[[theirs]], bgr.shape[:2])
            mask, found = mask[0] >= 0.5, found >= 0.5
            twins[ours, theirs] = bool((mask ^ found).sum() <= 0.03 * mask.sum() + 2)
        agreeing, count = int(twins.any(1).sum()), max(len(expected), len(scores))
        if agreeing < _LEAST_SHARE * count:
            raise ValueError(
                f"The export differs from PyTorch on an image of {bgr.shape[1]}×{bgr.shape[0]}: "
                f"only {agreeing} of {count} detections agree. Nothing was written"
            )
    if any(len(output) for output in run(np.zeros((64, 90, 3), np.uint8), 1.0)):
        raise ValueError("The export finds objects where PyTorch finds none. Nothing was written")
