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
from ..inference.detections import model_input, run_model
from ..modeling.families import family_of
from .files import Runner
from .graph import graph_input

__all__ = ["verify"]

_SIZES = ((157, 111), (420, 640))  # Neither is the size that was traced.
# Rounding can tip NMS either way, so a few detections may have no twin.
_LEAST_SHARE, _LEAST_PIXELS = 0.9, 0.99
_THRESHOLDS = (0.05, 0.005, 0.0)


def verify(run: Runner, model: Any, cfg: CfgNode, images: Sequence[np.ndarray] = ()) -> None:
    """Raise unless ``run`` agrees with ``model`` on other sizes, and where nothing is found.

    It lowers the model's threshold until an image gives detections to compare.
    """
    with tempfile.TemporaryDirectory() as folder:
        generated = [
            read_image(generate_shapes(Path(folder), 1, size=size) / "0001.jpg") for size in _SIZES
        ]
    semantic, count = family_of(cfg).semantic, len(cfg.MODEL.PIXEL_MEAN)
    bands = np.arange(max(cfg.INPUT.CHANNELS, default=count - 1) + 1) % 3
    generated = [image.take(bands, 2) for image in generated]
    blank = np.zeros((64, 90, count), np.uint8)
    for bgr in [*generated, *images]:
        agreeing, total = (_pixels if semantic else _objects)(run, model, cfg, bgr)
        if agreeing < (_LEAST_PIXELS if semantic else _LEAST_SHARE) * total:
            raise ValueError(
                f"The export differs from PyTorch on an image of {bgr.shape[1]}×{bgr.shape[0]}: "
                f"only {agreeing} of {total} {'pixels' if semantic else 'detections'} agree. "
                "Nothing was written"
            )
    if not semantic and any(len(output) for output in run(blank, 1.0)):
        raise ValueError("The export finds objects where PyTorch finds none. Nothing was written")


def _pixels(run: Runner, model: Any, cfg: CfgNode, bgr: np.ndarray) -> tuple[int, int]:
    expected = run_model(model, cfg, [model_input(cfg, bgr)])[0]["sem_seg"].argmax(0).numpy()
    labels = run(graph_input(cfg, bgr), 0.0)[0]
    return int((labels == expected).sum()) if labels.shape == expected.shape else 0, expected.size


def _objects(run: Runner, model: Any, cfg: CfgNode, bgr: np.ndarray) -> tuple[int, int]:
    for threshold in _THRESHOLDS:
        for module in (m for m in model.modules() if hasattr(m, "test_score_thresh")):
            module.test_score_thresh = threshold
        expected = run_model(model, cfg, [model_input(cfg, bgr)])[0]["instances"]
        if len(expected) >= 1 / (1 - _LEAST_SHARE):
            break
    boxes, scores, classes, *masks = map(torch.tensor, run(graph_input(cfg, bgr), threshold))
    # A box that is derived from a mask moves by whole pixels.
    slack = 2e-3 * max(bgr.shape) + expected.has("pred_masks")
    twins = (expected.pred_boxes.tensor[:, None] - boxes).abs().amax(2) <= slack
    twins &= (expected.scores[:, None] - scores).abs() <= 5e-3
    twins &= expected.pred_classes[:, None] == classes
    for ours, theirs in twins.nonzero().tolist() if masks else ():
        found, grids = masks[0][theirs], expected.has("mask_grids")
        mask = (expected.mask_grids if grids else expected.pred_masks)[[ours]]
        if grids and found.dtype == torch.bool:
            mask = paste_masks_in_image(mask, boxes[[theirs]], bgr.shape[:2])
        mask, found = mask[0] >= 0.5, found >= 0.5
        twins[ours, theirs] = bool((mask ^ found).sum() <= 0.03 * mask.sum() + 2)
    return int(twins.any(1).sum()), max(len(expected), len(scores))
