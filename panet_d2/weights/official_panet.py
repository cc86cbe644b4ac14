"""The three checkpoints that PANet's authors released, under this package's keys."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .timm import convert_resnet

__all__ = [
    "OFFICIAL_SETTINGS",
    "Rules",
    "background_last",
    "convert_official",
    "is_official",
    "official_config",
    "rename",
]

# The authors' conventions for anchors and boxes, which a model trained here does not need.
OFFICIAL_SETTINGS: dict[str, Any] = {
    "MODEL.ANCHOR_GENERATOR.NAME": "PANetRoundedAnchorGenerator",
    "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5,
    "MODEL.PANET.POOLING.INCLUSIVE_BOXES": True,
}
Rules = dict[str, str | Callable[..., str]]

_BODY = "Conv_Body.conv_body."
_BOX, _MASK = "roi_heads.box_head", "roi_heads.mask_head"
# Layers that are stored as a pair: the layer at index 0, and its norm at index 1.
_PAIRS: Rules = {
    r"Conv_Body\.conv_top": "backbone.fpn_lateral5",
    r"Conv_Body\.topdown_lateral_modules\.(\d)\.conv_lateral": lambda i: (
        f"backbone.fpn_lateral{4 - i}"
    ),
    r"Conv_Body\.posthoc_modules\.(\d)": lambda i: f"backbone.fpn_output{5 - i}",
    r"Conv_Body\.panet_buttomup_conv1_modules\.(\d)": r"backbone.pan_path.down.\1",
    r"Conv_Body\.panet_buttomup_conv2_modules\.(\d)": r"backbone.pan_path.smooth.\1",
    r"Box_Head\.conv1_head\.(\d)": rf"{_BOX}.conv1.\1",
    r"Box_Head\.fc1\.(\d)": rf"{_BOX}.fc1.\1",
    r"Box_Head\.fc2": f"{_BOX}.fc2",
    r"Mask_Head\.mask_conv1\.(\d)": rf"{_MASK}.mask_fcn1.\1",
    r"Mask_Head\.mask_conv4": f"{_MASK}.mask_fcn4",
    r"Mask_Head\.mask_conv4_fc": f"{_MASK}.fc_branch.branch_conv1",
    r"Mask_Head\.mask_conv5_fc": f"{_MASK}.fc_branch.branch_conv2",
    r"Mask_Head\.mask_fc": f"{_MASK}.fc_branch.branch_fc",
}
_LAYERS: Rules = {
    r"RPN\.FPN_RPN_conv": "proposal_generator.rpn_head.conv",
    r"RPN\.FPN_RPN_cls_score": "proposal_generator.rpn_head.objectness_logits",
    r"RPN\.FPN_RPN_bbox_pred": "proposal_generator.rpn_head.anchor_deltas",
    # These two lists repeat conv, norm, ReLU.
    r"Box_Head\.convs\.(\d)": lambda i: f"{_BOX}.conv{i // 3 + 2}" + ".norm" * (i % 3),
    r"Mask_Head\.conv_fcn\.(\d)": lambda i: f"{_MASK}.mask_fcn{i // 3 + 2}" + ".norm" * (i % 3),
    r"Box_Head\.fc": f"{_BOX}.fc1",
    r"Box_Outs\.(cls_score|bbox_pred)": r"roi_heads.box_predictor.\1",
    r"Mask_Head\.upconv": f"{_MASK}.deconv",
    r"Mask_Outs\.classify": f"{_MASK}.predictor",
}


def is_official(state: dict[str, Any]) -> bool:
    return any(key.startswith("Conv_Body.panet_buttomup") for key in state)


def official_config(state: dict[str, Any]) -> str:
    """The shipped config of the released model that has these converted keys."""
    if f"{_MASK}.predictor.weight" in state:
        return "COCO/panet_R_50_2x"
    return f"COCO/panet_box{'_2fc' * (f'{_BOX}.fc2.weight' in state)}_R_50_1x"


def rename(layer: str, rules: Rules) -> str | None:
    """A rule is a pattern with a template, or with a function of the pattern's numbers."""
    for pattern, target in rules.items():
        if match := re.fullmatch(pattern, layer):
            return target(*map(int, match.groups())) if callable(target) else match.expand(target)
    return None


def background_last(key: str, tensor: Tensor) -> Tensor:
    """From class 0 as background to detectron2's: last, and with no box or mask of its own."""
    if ".cls_score." in key:
        return tensor.roll(-1, 0)
    return tensor[4:] if ".bbox_pred." in key else tensor[1:] if ".predictor." in key else tensor


def convert_official(state: dict[str, Tensor]) -> dict[str, Tensor]:
    converted, body = {}, {}
    for key, tensor in state.items():
        layer, name = key.rsplit(".", 1)
        if key.startswith(_BODY):
            stage, rest = key.removeprefix(_BODY + "res").split(".", 1)
            body[rest if stage == "1" else f"layer{int(stage) - 1}.{rest}"] = tensor
        elif new := rename(layer, _LAYERS):
            converted[f"{new}.{name}"] = background_last(f"{new}.{name}", tensor)
        elif layer[-2:] in (".0", ".1") and (new := rename(layer[:-2], _PAIRS)):
            converted[f"{new}{'.norm' * int(layer[-1])}.{name}"] = tensor
        else:
            raise ValueError(f"{key} is in none of the three models that PANet's authors released")
    for key, tensor in convert_resnet(body).items():
        key = f"backbone.bottom_up.{key}"
        converted[key] = tensor
        if key.endswith(".norm.weight"):  # A plain scale and shift, so these must do nothing.
            converted[key.replace("weight", "running_mean")] = torch.zeros_like(tensor)
            converted[key.replace("weight", "running_var")] = torch.ones_like(tensor) - 1e-5
    return converted
