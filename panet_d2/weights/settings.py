"""The config values that a checkpoint needs in order to compute what it computed at home."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config import Config, Rank, apply_overrides, choose, flatten, load_config
from ..config.lazy import is_lazy
from ..modeling.upgrade import upgrade_config, without_panet
from .checkpoint import Checkpoint, ModelCard
from .mask_rcnn import COCO_CLASSES, TORCHVISION_SETTINGS, ZOO_SETTINGS, implied_settings
from .official_panet import OFFICIAL_SETTINGS, official_config
from .timm import HUB_PREFIX, hub_settings

__all__ = [
    "class_names",
    "describe",
    "follow_weights",
    "input_settings",
    "is_detector",
    "source_settings",
]

_INPUT = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1")
_STRUCTURE = (
    *_INPUT,
    *(f"MODEL.{node}." for node in ("RESNETS", "FPN", "ANCHOR_GENERATOR", "PANET.BOX_HEAD")),
    *(f"MODEL.TIMM.{key}" for key in ("NAME", "FREEZE_BN", "PYRAMID_DIM", "ARGUMENTS")),
    *("MODEL.ROI_BOX_HEAD.", "MODEL.ROI_MASK_HEAD.", "MODEL.ROI_HEADS.IN_FEATURES"),
    *(f"MODEL.SOLO.{key}" for key in ("STRIDES", "GRIDS", "RANGES", "FIT_TO_DATA")),
    *("MODEL.RPN.IN_FEATURES", "MODEL.RPN.CONV_DIMS", "MODEL.RPN.BBOX_REG_WEIGHTS"),
)
_PART_KEYS = {"BACKBONE": "BOTTOM_UP", "ROI_HEADS": "POOLING", "ROI_MASK_HEAD": "MASK_FC"}
_ZOO = "Detectron2 Model Zoo"


def _caffe_input(resnext: bool) -> dict[str, Any]:
    # The zoo's ResNeXts come from Caffe2, and its ResNets from MSRA's Caffe models.
    std = [57.375, 57.12, 58.395] if resnext else [1.0, 1.0, 1.0]
    return dict(zip(_INPUT, ("BGR", [103.53, 116.28, 123.675], std, not resnext), strict=True))


def _stock_settings(implied: dict[str, Any]) -> dict[str, Any]:
    resnext = implied.get("MODEL.RESNETS.NUM_GROUPS", 1) > 1
    settings = ZOO_SETTINGS | _caffe_input(resnext) | implied
    if implied.get("MODEL.RESNETS.NORM") == "GN":
        settings["MODEL.RESNETS.STRIDE_IN_1X1"] = False
    return settings


def is_detector(checkpoint: Checkpoint) -> bool:
    return any(key.startswith(("roi_heads.", "backbone.fpn_")) for key in checkpoint.weights)


def _home_config(checkpoint: Checkpoint) -> CfgNode | None:
    """The config that a detector was trained with, where that is known for sure."""
    if checkpoint.card:
        return checkpoint.card.cfg
    if checkpoint.author == "PANet":
        cfg = load_config(official_config(checkpoint.weights))
        apply_overrides(cfg, OFFICIAL_SETTINGS)
        return cfg
    if checkpoint.author == "torchvision":
        return _baseline_with(TORCHVISION_SETTINGS, checkpoint)
    try:  # The stock trainer leaves one beside its checkpoints.
        cfg = load_config(Path(checkpoint.path).with_name("config.yaml"), known_keys_only=True)
    except ValueError:
        return None
    return cfg if _agrees(cfg, implied_settings(checkpoint.weights)) else None


def _baseline_with(settings: dict[str, Any], checkpoint: Checkpoint) -> CfgNode:
    cfg = load_config("COCO/mask_rcnn_R_50_2x")
    masks = "roi_heads.mask_head.predictor.weight" in checkpoint.weights
    sizes = {"INPUT.MIN_SIZE_TEST": 800, "INPUT.MAX_SIZE_TEST": 1333, "MODEL.MASK_ON": masks}
    apply_overrides(cfg, settings | implied_settings(checkpoint.weights) | sizes)
    return cfg


def _agrees(cfg: CfgNode, implied: dict[str, Any]) -> bool:
    """Weights do not tell the kinds of BN apart."""
    given = dict(flatten(cfg))
    return all(
        given[k] == v or ("BN" in str(v) and "BN" in str(given[k])) for k, v in implied.items()
    )


def input_settings(cfg: CfgNode, checkpoint: Checkpoint) -> dict[str, Any]:
    """The normalisation and stride placement that these weights need, where they tell."""
    if (checkpoint.card or is_detector(checkpoint)) and (home := _home_config(checkpoint)):
        return {key: value for key, value in flatten(home) if key in _INPUT}
    if checkpoint.author in ("timm", "torchvision"):
        return hub_settings(checkpoint.path if checkpoint.path.startswith(HUB_PREFIX) else None)
    if checkpoint.author in ("Caffe2", _ZOO) and cfg.INPUT.FORMAT != "BGR":
        return _caffe_input(cfg.MODEL.RESNETS.NUM_GROUPS > 1)
    return {}


def source_settings(cfg: CfgNode, checkpoint: Checkpoint) -> dict[str, Any]:
    """For training on from a checkpoint: its whole structure, but ``cfg``'s choice of parts."""
    if not is_detector(checkpoint):
        return input_settings(cfg, checkpoint)
    home = _home_config(checkpoint)
    if home is None:
        implied = implied_settings(checkpoint.weights)
        if not _agrees(cfg, implied):
            return _stock_settings(implied)
        # The config may well be the checkpoint's own, unless it names the hub's conventions.
        return (
            _stock_settings({}) if checkpoint.author == _ZOO and cfg.INPUT.FORMAT != "BGR" else {}
        )
    stock = without_panet(home).MODEL
    parts = [
        f"MODEL.PANET.{keys}."
        for node, keys in _PART_KEYS.items()
        if home.MODEL[node].NAME != stock[node].NAME
    ]
    settings = {
        key: value
        for key, value in flatten(home)
        if key.startswith((*_STRUCTURE, *parts)) and key != "MODEL.ROI_MASK_HEAD.NAME"
    }
    if stock.BACKBONE.NAME != without_panet(cfg).MODEL.BACKBONE.NAME:
        wants_neck = cfg.MODEL.BACKBONE.NAME != without_panet(cfg).MODEL.BACKBONE.NAME
        model = upgrade_config(home, ["neck"]).MODEL if wants_neck else stock
        settings["MODEL.BACKBONE.NAME"] = model.BACKBONE.NAME
        settings["MODEL.PANET.BOTTOM_UP.BASE"] = model.PANET.BOTTOM_UP.BASE
    return settings


def follow_weights(cfg: Config, checkpoint: Checkpoint, *, structure: bool, warn: bool) -> None:
    """Choose the input that these weights need, and if asked, their detector's whole structure."""
    needs = source_settings if structure and not is_lazy(cfg) else input_settings
    choose(cfg, needs(cfg, checkpoint), "To suit the weights", Rank.CHECKPOINT, warn=warn)


def class_names(checkpoint: Checkpoint) -> list[str] | None:
    """Those on its card; COCO's for a detector of 80 classes; else unknown."""
    if checkpoint.card:
        return checkpoint.card.classes
    return list(COCO_CLASSES.values()) if _class_count(checkpoint) == len(COCO_CLASSES) else None


def _class_count(checkpoint: Checkpoint) -> int:
    scores = [
        v
        for k, v in checkpoint.weights.items()
        if "box_predictor" in k and k.endswith("cls_score.bias")
    ]
    return len(scores[0]) - 1 if scores else 0


def describe(checkpoint: Checkpoint) -> ModelCard | None:
    """A card for a detector from elsewhere: the authors', torchvision's, or a stock one."""
    if checkpoint.card or not _class_count(checkpoint):
        return checkpoint.card
    cfg = _home_config(checkpoint)
    if cfg is None and checkpoint.author == _ZOO:
        cfg = _baseline_with(_stock_settings(implied_settings(checkpoint.weights)), checkpoint)
    if cfg is None:
        return None
    count = cfg.MODEL.ROI_HEADS.NUM_CLASSES = _class_count(checkpoint)
    if names := class_names(checkpoint):
        return ModelCard(cfg, names, list(COCO_CLASSES))
    return ModelCard(cfg, [str(index) for index in range(count)], list(range(count)))
