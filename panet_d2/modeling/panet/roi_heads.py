"""Adaptive feature pooling (paper, section 3.2) inside detectron2's stock ROI heads."""

import copy
from collections.abc import Sequence
from typing import Any

import fvcore.nn.weight_init as weight_init
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from torch import Tensor, nn

from ...layers.level_fusion import LevelFusion
from ...layers.pooler import MultiLevelROIPooler
from ...layers.ramp import DEFAULT_STEPS, ramp_steps
from ...layers.seeding import separate_random_stream
from .refining import RefiningROIHeads

__all__ = [
    "BRANCHES",
    "PANetCascadeROIHeads",
    "PANetROIHeads",
    "PANetRefiningROIHeads",
    "add_adaptive_pooling",
]

BRANCHES = ("box", "mask", "keypoint")
_TAKE_ANY_LAYOUT = (FastRCNNConvFCHead, MaskRCNNConvUpsampleHead, nn.ModuleList)


def add_adaptive_pooling(
    roi_heads: nn.Module,
    *,
    branches: Sequence[str] = BRANCHES,
    fusion: str = "max",
    fuse_after_first_layer: bool = True,
    shared: bool = False,
    inclusive_boxes: bool = False,
    reinitialize: bool = False,
    coarse_gain: float = 1.0,
    gate: float = 0.0,
    ramp_steps: int = DEFAULT_STEPS,
) -> None:
    """Make built ROI heads pool from every level. Call it before building an optimizer or DDP.

    Args:
        branches: of "box", "mask" and "keypoint". One that is off or has no pooler is skipped.
        fusion: "max" or "sum".
        fuse_after_first_layer: False fuses the pooled grids instead, the paper's ablation.
        shared: one first layer for all levels, instead of one for each.
        inclusive_boxes: pool boxes one pixel short, as the authors' weights expect.
        reinitialize: draw new weights for each level's layer, instead of copying the head's.
        coarse_gain: how strongly each such new layer starts, beside the finest level's.
        gate: above 0, the learned share by which each level starts apart from a box's own.
        ramp_steps: how long the other levels take to come in, after stock weights are loaded.
    """
    if isinstance(branches, str) or not set(branches) <= set(BRANCHES):
        raise ValueError(f"MODEL.PANET.POOLING.BRANCHES is {branches!r}; list some of {BRANCHES}")
    if not coarse_gain > 0:  # A level that never wins gets no gradient.
        raise ValueError(f"MODEL.PANET.POOLING.COARSE_GAIN is {coarse_gain}; it must be above 0")
    swaps: list[tuple[nn.Module, str, nn.Module]] = []
    for branch in dict.fromkeys(branches):
        pooler = getattr(roi_heads, f"{branch}_pooler", None)
        if pooler is None:
            continue
        if isinstance(pooler, MultiLevelROIPooler):
            raise ValueError(f"The {branch} branch already has adaptive feature pooling")
        head = getattr(roi_heads, f"{branch}_head")
        cascade = isinstance(head, nn.ModuleList)
        all_levels = MultiLevelROIPooler(
            pooler,
            fusion=None if fuse_after_first_layer else fusion,
            stack_in_training=cascade,
            inclusive_boxes=inclusive_boxes,
            gate=gate,
            ramp_steps=ramp_steps,
        )
        swaps.append((roi_heads, f"{branch}_pooler", all_levels.train(pooler.training)))
        if fuse_after_first_layer:
            copies = 1 if shared else len(pooler.level_poolers)
            for stage in head if cascade else [head]:
                swaps += _fuse_first_layer(stage, copies, fusion, reinitialize, coarse_gain)
    # Only now, so that a refusal leaves the heads as they were.
    for parent, name, module in swaps:
        setattr(parent, name, module)
    names = {module: name for name, module in roi_heads.named_modules()}
    for _, _, module in swaps:
        if isinstance(module, MultiLevelROIPooler):
            all_levels = module
        elif isinstance(module, LevelFusion):
            keys = f"{names[module]}.weight", f"{names[module]}.0.weight"
            all_levels.ramp.begin_on_stock_weights(roi_heads, *keys)
            if fusion == "sum":
                module.gain = all_levels.sum_gain
        # Pooled grids are channels-last, and other heads, the keypoint one too, call ``view``.
        fuses = isinstance(module, LevelFusion) or getattr(module, "fusion", None)
        head = getattr(roi_heads, names[all_levels].replace("_pooler", "_head"))
        if fuses and not isinstance(head, _TAKE_ANY_LAYOUT):
            module.register_forward_hook(_as_contiguous)


def _as_contiguous(_: nn.Module, __: tuple, output: Tensor) -> Tensor:
    return output.contiguous()


def _fuse_first_layer(
    head: nn.Module, copies: int, fusion: str, reinitialize: bool, coarse_gain: float
) -> list[tuple[nn.Module, str, nn.Module]]:
    children = list(head.named_children()) if isinstance(head, nn.Sequential) else []
    swaps: list[tuple[nn.Module, str, nn.Module]] = []
    if children and isinstance(children[0][1], nn.Flatten):
        swaps.append((head, children.pop(0)[0], nn.Identity()))
    if not children or not isinstance(children[0][1], nn.Conv2d | nn.Linear):
        raise ValueError(
            f"Adaptive feature pooling needs a sequential head that starts with a conv or fc, "
            f"and {type(head).__name__} is not one; leave its branch out of "
            f"MODEL.PANET.POOLING.BRANCHES, or set MODEL.PANET.POOLING.FUSE_AFTER_FIRST_LAYER False"
        )
    name, first = children[0]
    # The head's own layer stays as level 0, so its plain lists of layers do not go stale.
    layers = [first, *(copy.deepcopy(first) for _ in range(copies - 1))]
    fill = weight_init.c2_xavier_fill if isinstance(first, nn.Linear) else weight_init.c2_msra_fill
    for layer in layers[1:] if reinitialize else []:
        fill(layer)
        # A norm would undo a gain on the layer itself.
        scaled: Any = getattr(layer, "norm", None) or layer
        scaled.weight.data.mul_(coarse_gain)
    return [*swaps, (head, name, LevelFusion(layers, fusion).train(head.training))]


class _AdaptivePooling(StandardROIHeads):
    """Takes the stock arguments, and ``pooling``: those of :func:`add_adaptive_pooling`."""

    # TorchScript then skips the branches that are off. detectron2 tells it so for its class alone.
    __constants__ = ("mask_on", "keypoint_on", "training")

    @configurable
    def __init__(self, *, pooling: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with separate_random_stream():
            add_adaptive_pooling(self, reinitialize=True, **(pooling or {}))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        pooling = {key.lower(): value for key, value in cfg.MODEL.PANET.POOLING.items()}
        pooling["ramp_steps"] = ramp_steps(cfg.MODEL.PANET.RAMP_STEPS, cfg.SOLVER.MAX_ITER)
        return {**super().from_config(cfg, input_shape), "pooling": pooling}


@ROI_HEADS_REGISTRY.register()
class PANetROIHeads(_AdaptivePooling):
    """``StandardROIHeads`` with adaptive feature pooling."""


@ROI_HEADS_REGISTRY.register()
class PANetCascadeROIHeads(_AdaptivePooling, CascadeROIHeads):
    """``CascadeROIHeads`` with adaptive feature pooling in every stage."""


@ROI_HEADS_REGISTRY.register()
class PANetRefiningROIHeads(_AdaptivePooling, RefiningROIHeads):
    """``RefiningROIHeads`` with adaptive feature pooling."""
