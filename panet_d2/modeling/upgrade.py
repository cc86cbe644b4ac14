"""Turning an existing config or model into its PANet version, and back."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from detectron2.utils.registry import locate
from torch import nn

from ..config import add_panet_config
from ..layers.ramp import DEFAULT_STEPS, ramps_in
from ..layers.stand_ins import stock_type
from .backbone.pafpn import PAFPN
from .families import find_family
from .panet.mask_head import PANetMaskHead
from .panet.roi_heads import PANetCascadeROIHeads, PANetROIHeads, add_adaptive_pooling

__all__ = ["PARTS", "upgrade_config", "upgrade_model", "without_panet"]

PARTS = ("neck", "pooling", "mask_head")

_NODES = {"neck": "BACKBONE", "pooling": "ROI_HEADS", "mask_head": "ROI_MASK_HEAD"}
_NAMES = {
    "build_resnet_fpn_backbone": "build_resnet_pafpn_backbone",
    "build_retinanet_resnet_fpn_backbone": "build_retinanet_resnet_pafpn_backbone",
    "build_timm_fpn_backbone": "build_timm_pafpn_backbone",
    "StandardROIHeads": "PANetROIHeads",
    "CascadeROIHeads": "PANetCascadeROIHeads",
    "RefiningROIHeads": "PANetRefiningROIHeads",
    "MaskRCNNConvUpsampleHead": "PANetMaskHead",
}
_ANY_BACKBONE = "build_pafpn_backbone"
_LAZY_PATHS = {
    "neck": ("backbone",),
    "pooling": ("roi_heads",),
    "mask_head": ("roi_heads", "mask_head"),
}
_CLASSES = {
    FPN: PAFPN,
    StandardROIHeads: PANetROIHeads,
    CascadeROIHeads: PANetCascadeROIHeads,
    MaskRCNNConvUpsampleHead: PANetMaskHead,
}


def _choose(parts: Sequence[str] | None, obstacle: Callable[[str], str | None]) -> list[str]:
    """The parts asked for, which must all apply; or with none, those that do."""
    if parts is not None and (isinstance(parts, str) or not set(parts) <= set(PARTS)):
        raise ValueError(f"parts is {parts!r}; list some of {PARTS}")
    obstacles = {part: obstacle(part) for part in (PARTS if parts is None else parts)}
    blocked = [f"{part}: {reason}" for part, reason in obstacles.items() if reason]
    if blocked and (parts is not None or len(blocked) == len(PARTS)):
        raise ValueError(f"PANet cannot be added to this model. {'; '.join(blocked)}")
    return [part for part, reason in obstacles.items() if not reason]


def _too_few_convs(count: int) -> str | None:
    return f"the fc branch leaves after conv 3, and the head has {count}" if count < 3 else None


def upgrade_config[Config](cfg: Config, parts: Sequence[str] | None = None) -> Config:
    """A copy of a YAML config or a LazyConfig, with PANet's parts switched on.

    Args:
        parts: some of "neck", "pooling" and "mask_head". By default, all that apply.
    """
    upgraded = copy.deepcopy(cfg)
    (_upgrade_yaml if isinstance(cfg, CfgNode) else _upgrade_lazy)(upgraded, parts)
    return upgraded


def _upgrade_yaml(cfg: Any, parts: Sequence[str] | None) -> None:
    frozen, model = cfg.is_frozen(), cfg.MODEL
    cfg.defrost()
    add_panet_config(cfg)

    def obstacle(part: str) -> str | None:
        name = model[_NODES[part]].NAME
        if part == "neck":
            return None if model.FPN.IN_FEATURES else f"{name} has no FPN"
        if (family := find_family(cfg)) and not family.roi_heads:
            return f"{model.META_ARCHITECTURE} has no ROI heads"
        if part == "mask_head" and not model.MASK_ON:
            return "MODEL.MASK_ON is off"
        if name not in _NAMES and name not in _NAMES.values():
            return f"{name} is not a stock head; try upgrade_model on the built model"
        if part == "pooling":
            return None if len(model.ROI_HEADS.IN_FEATURES) > 1 else "there is only one level"
        return _too_few_convs(model.ROI_MASK_HEAD.NUM_CONV)

    for part in _choose(parts, obstacle):
        node = model[_NODES[part]]
        if node.NAME in _NAMES:
            node.NAME = _NAMES[node.NAME]
        elif node.NAME not in (*_NAMES.values(), _ANY_BACKBONE):
            model.PANET.BOTTOM_UP.BASE, node.NAME = node.NAME, _ANY_BACKBONE
        if part == "pooling":
            # An adaptive ratio samples large boxes densely on fine levels: 3 to 6 times slower.
            for head in (model.ROI_BOX_HEAD, model.ROI_MASK_HEAD, model.ROI_KEYPOINT_HEAD):
                head.POOLER_SAMPLING_RATIO = head.POOLER_SAMPLING_RATIO or 2
    if frozen:
        cfg.freeze()


def _upgrade_lazy(cfg: Any, parts: Sequence[str] | None) -> None:
    def find(part: str) -> tuple[Any, Any]:
        node = cfg.get("model", cfg)
        for name in _LAZY_PATHS[part]:
            node = node and node.get(name)
        target = node and node.get("_target_")
        return node, locate(target) if isinstance(target, str) else target

    def obstacle(part: str) -> str | None:
        node, target = find(part)
        if target not in _CLASSES and target not in _CLASSES.values():
            return f"model.{'.'.join(_LAZY_PATHS[part])} is {getattr(target, '__name__', 'absent')}"
        return _too_few_convs(len(node.conv_dims) - 1) if part == "mask_head" else None

    for part in _choose(parts, obstacle):
        node, target = find(part)
        node._target_ = _CLASSES.get(target, target)
        for pooler in (node[key] for key in node if key.endswith("_pooler") and node[key]):
            pooler.sampling_ratio = pooler.sampling_ratio or 2


def without_panet(cfg: CfgNode) -> CfgNode:
    """A copy that differs in PANet's three parts alone: the matched baseline."""
    baseline = cfg.clone()
    baseline.defrost()
    stock = {new: old for old, new in _NAMES.items()} | {
        _ANY_BACKBONE: cfg.MODEL.PANET.BOTTOM_UP.BASE
    }
    for node in (baseline.MODEL[name] for name in _NODES.values()):
        node.NAME = stock.get(node.NAME, node.NAME)
    return baseline


def _norm_like(norm: nn.Module | None) -> Any:
    if isinstance(norm, nn.GroupNorm):
        return lambda channels: nn.GroupNorm(norm.num_groups, channels)
    options = {"stats_mode": norm._stats_mode} if norm and hasattr(norm, "_stats_mode") else {}
    return norm and (lambda channels: type(norm)(channels, **options))


def upgrade_model(
    model: Any, parts: Sequence[str] | None = None, *, ramp_steps: int = DEFAULT_STEPS
) -> Any:
    """Add PANet's parts to a built model, in place, before its optimizer exists. Returns it.

    The model's outputs do not change: the parts come in over the next ``ramp_steps`` of training.

    Args:
        parts: some of "neck", "pooling" and "mask_head". By default, all that apply.
    """
    heads = getattr(model, "roi_heads", None)
    mask_head = getattr(heads, "mask_head", None)

    def obstacle(part: str) -> str | None:
        if part == "neck":
            neck = stock_type(model.backbone)
            return None if neck is FPN else f"the neck is {neck.__name__}"
        if part == "pooling":
            levels = len(getattr(getattr(heads, "box_pooler", None), "level_poolers", ()))
            return None if levels > 1 else "it has no ROI heads that pool from a pyramid"
        if mask_head is None or stock_type(mask_head) is not MaskRCNNConvUpsampleHead:
            return f"the mask head is {stock_type(mask_head).__name__}"
        return _too_few_convs(len(mask_head.conv_norm_relus))

    chosen, earlier = _choose(parts, obstacle), ramps_in(model)
    if "mask_head" in chosen:  # First, since pooling then changes its first layer.
        model.roi_heads.mask_head = _with_branch(
            mask_head, model.roi_heads.mask_pooler.output_size, ramp_steps
        )
    if "pooling" in chosen:
        add_adaptive_pooling(model.roi_heads, ramp_steps=ramp_steps)
    if "neck" in chosen:
        norm = _norm_like(model.backbone.output_convs[0].norm)
        model.backbone = PAFPN.from_fpn(model.backbone, norm=norm, ramp_steps=ramp_steps)
    for ramp in ramps_in(model):
        if ramp not in earlier:
            ramp.begin()
    model.to(next(model.backbone.parameters()).device).train(model.training)
    if accelerate_again := getattr(model, "accelerate_again", None):  # For the new parts.
        accelerate_again(model)
    return model


def _with_branch(stock: Any, size: tuple[int, int], ramp_steps: int) -> PANetMaskHead:
    convs, width = stock.conv_norm_relus, stock.conv_norm_relus[2].out_channels
    head = PANetMaskHead(
        ShapeSpec(channels=convs[0].in_channels, height=size[0], width=size[1]),
        num_classes=stock.predictor.out_channels,
        conv_dims=[*(conv.out_channels for conv in convs), stock.deconv.out_channels],
        conv_norm=_norm_like(convs[0].norm),
        branch_dims=(width, max(width // 2, 32)),
        ramp_steps=ramp_steps,
        loss_weight=stock.loss_weight,
        vis_period=stock.vis_period,
    )
    for name, layer in stock.named_children():
        setattr(head, name, layer)
    head.conv_norm_relus = convs
    return head
