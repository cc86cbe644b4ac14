"""Trained R-CNNs from elsewhere: torchvision's keys, and the config that weights imply."""

import re
from typing import Any

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from torch import Tensor

from .official_panet import Rules, background_last, rename
from .timm import convert_resnet, hub_settings

__all__ = [
    "COCO_CLASSES",
    "TORCHVISION_SETTINGS",
    "ZOO_SETTINGS",
    "convert_torchvision",
    "implied_settings",
    "is_torchvision_detector",
]

COCO_CLASSES = {entry["id"]: entry["name"] for entry in COCO_CATEGORIES if entry["isthing"]}

# What the weights cannot tell.
ZOO_SETTINGS: dict[str, Any] = {
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.5, 1.0, 2.0]],
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignV2",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "ROIAlignV2",
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0,
    "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 0,
}
TORCHVISION_SETTINGS = ZOO_SETTINGS | hub_settings(None)
for _head in ("ROI_BOX_HEAD", "ROI_MASK_HEAD"):
    TORCHVISION_SETTINGS[f"MODEL.{_head}.POOLER_TYPE"] = "ROIAlign"
    TORCHVISION_SETTINGS[f"MODEL.{_head}.POOLER_SAMPLING_RATIO"] = 2

# The optional ".0" and the second spelling of the mask convs are for files of older torchvisions.
_LAYERS: Rules = {
    r"backbone\.fpn\.inner_blocks\.(\d)(?:\.0)?": lambda i: f"backbone.fpn_lateral{i + 2}",
    r"backbone\.fpn\.layer_blocks\.(\d)(?:\.0)?": lambda i: f"backbone.fpn_output{i + 2}",
    r"rpn\.head\.conv(\.0\.0)?": "proposal_generator.rpn_head.conv",
    r"rpn\.head\.cls_logits": "proposal_generator.rpn_head.objectness_logits",
    r"rpn\.head\.bbox_pred": "proposal_generator.rpn_head.anchor_deltas",
    r"roi_heads\.box_head\.fc([67])": lambda i: f"roi_heads.box_head.fc{i - 5}",
    r"roi_heads\.box_predictor\.\w+|roi_heads\.mask_head\.mask_fcn\d": r"\g<0>",
    r"roi_heads\.mask_head\.(\d)\.0": lambda i: f"roi_heads.mask_head.mask_fcn{i + 1}",
    r"roi_heads\.mask_predictor\.conv5_mask": "roi_heads.mask_head.deconv",
    r"roi_heads\.mask_predictor\.mask_fcn_logits": "roi_heads.mask_head.predictor",
}


def is_torchvision_detector(state: dict[str, Any]) -> bool:
    return "backbone.body.conv1.weight" in state and "rpn.head.cls_logits.weight" in state


def convert_torchvision(state: dict[str, Tensor], arguments: Any = None) -> dict[str, Tensor]:
    """``maskrcnn_resnet50_fpn``'s state dict. Its 91 COCO ids become the 80 classes in use.

    Args:
        arguments: those that torchvision's reference script saves beside the weights.
    """
    body = {k.removeprefix("backbone.body."): v for k, v in state.items() if "backbone.body." in k}
    converted = {
        f"backbone.bottom_up.{key}": tensor for key, tensor in convert_resnet(body).items()
    }
    coco = len(state["roi_heads.box_predictor.cls_score.bias"]) == 91
    released = arguments is None or any(
        getattr(arguments, name, None) for name in ("weights", "pretrained")
    )
    if coco and released and "bn1.num_batches_tracked" not in body:
        # torchvision runs its COCO weights with an epsilon of 0, and detectron2 adds 1e-5.
        converted |= {k: v - 1e-5 for k, v in converted.items() if k.endswith("running_var")}
    for key, tensor in state.items():
        layer, name = key.rsplit(".", 1)
        if not key.startswith("backbone.body."):
            if not (new := rename(layer, _LAYERS)):
                raise ValueError(f"{key} is not in torchvision's maskrcnn_resnet50_fpn")
            if coco and "_predictor." in key and "conv5" not in key:
                tensor = tensor.unflatten(0, (91, -1))[[0, *COCO_CLASSES]].flatten(0, 1)
            converted[f"{new}.{name}"] = background_last(f"{new}.{name}", tensor)
    return converted


def implied_settings(weights: dict[str, Tensor]) -> dict[str, Any]:
    """The depths, widths and norms of an R-CNN with FPN, from its keys and shapes."""
    # A Cascade's first stage stands for all three, and a first layer's first copy for every level.
    shapes = {
        re.sub(r"(_head|box_predictor|fcn1|fc1|head\.conv1)\.0\.", r"\1.", k): v.shape
        for k, v in weights.items()
    }

    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern + r"\.weight", key)) for key in shapes)

    def norm(layer: str) -> str:
        return (
            "BN"
            if f"{layer}.norm.running_mean" in shapes
            else "GN" * (f"{layer}.norm.weight" in shapes)
        )

    body, box, mask = "backbone.bottom_up", "roi_heads.box_head", "roi_heads.mask_head"
    found: dict[str, Any] = {}
    if f"{body}.res2.0.conv1.weight" in shapes:
        blocks = count(rf"{body}\.res4\.\d+\.conv1")
        bottleneck = f"{body}.res2.0.conv3.weight" in shapes
        depths = {6: 50, 23: 101, 36: 152} if bottleneck else {2: 18, 6: 34}
        found["RESNETS.DEPTH"] = depths.get(blocks, 50)
        found["RESNETS.STEM_OUT_CHANNELS"] = shapes[f"{body}.stem.conv1.weight"][0]
        found["RESNETS.RES2_OUT_CHANNELS"] = shapes[f"{body}.res2.0.conv{2 + bottleneck}.weight"][0]
        found["RESNETS.NORM"] = norm(f"{body}.stem.conv1").replace("BN", "FrozenBN")
        width, group_width = shapes[f"{body}.res2.0.conv2.weight"][:2]
        found |= {
            "RESNETS.NUM_GROUPS": width // group_width,
            "RESNETS.WIDTH_PER_GROUP": group_width,
        }
    if "backbone.fpn_output3.weight" in shapes:
        found["FPN.OUT_CHANNELS"] = shapes["backbone.fpn_output3.weight"][0]
        found["FPN.NORM"] = norm("backbone.fpn_output3")
    if convs := count(r"proposal_generator\.rpn_head\.conv(\.conv\d)?"):
        found["RPN.CONV_DIMS"] = [-1] * convs
    if f"{box}.fc1.weight" in shapes:
        found["ROI_BOX_HEAD.NUM_CONV"] = count(rf"{box}\.conv\d")
        found["ROI_BOX_HEAD.NUM_FC"] = count(rf"{box}\.fc\d")
        found["ROI_BOX_HEAD.FC_DIM"] = shapes[f"{box}.fc1.weight"][0]
        found["PANET.BOX_HEAD.FC_NORM"] = norm(f"{box}.fc1")
    if f"{box}.conv1.weight" in shapes:
        found |= {
            "ROI_BOX_HEAD.CONV_DIM": shapes[f"{box}.conv1.weight"][0],
            "ROI_BOX_HEAD.NORM": norm(f"{box}.conv1"),
        }
    if f"{mask}.mask_fcn1.weight" in shapes:
        found["ROI_MASK_HEAD.NUM_CONV"] = count(rf"{mask}\.mask_fcn\d")
        found["ROI_MASK_HEAD.CONV_DIM"] = shapes[f"{mask}.mask_fcn1.weight"][0]
        found["ROI_MASK_HEAD.NORM"] = norm(f"{mask}.mask_fcn1")
    return {f"MODEL.{key}": value for key, value in found.items()}
