"""The models that ``panet compare`` trains, all derived from one config."""

from typing import Any

from detectron2.config import CfgNode

from ..config import apply_overrides
from ..lazy import lazy_of
from ..modeling.upgrade import upgrade_config, without_panet

__all__ = ["variants"]

_FUSIONS: dict[str, dict[str, Any]] = {
    "sum fusion": {"POOLING.FUSION": "sum"},
    "fused before the first layer": {"POOLING.FUSE_AFTER_FIRST_LAYER": False},
    "branch from conv2": {"MASK_FC.AFTER_CONV": 2},
    "branch from conv4": {"MASK_FC.AFTER_CONV": 4},
    "branch merged by product": {"MASK_FC.MERGE": "prod"},
    "branch merged by max": {"MASK_FC.MERGE": "max"},
}


def variants(cfg: CfgNode, *, ablate: bool, fusions: bool) -> dict[str, CfgNode]:
    """The baseline first, then PANet, then the paper's steps and fusion variants if asked."""
    if lazy_of(cfg):
        raise ValueError("Training a matched pair needs a YAML config")
    panet = cfg if without_panet(cfg) != cfg else upgrade_config(cfg)
    baseline = without_panet(panet)
    chosen = {"Mask R-CNN" if cfg.MODEL.MASK_ON else "Baseline": baseline, "PANet": panet}
    steps = {"+ bottom-up path": ["neck"], "+ adaptive pooling": ["neck", "pooling"]}
    extra = {name: upgrade_config(baseline, parts) for name, parts in steps.items() if ablate}
    for name, settings in _FUSIONS.items() if fusions else ():
        has_conv = settings.get("MASK_FC.AFTER_CONV", 0) <= cfg.MODEL.ROI_MASK_HEAD.NUM_CONV
        if has_conv and (cfg.MODEL.MASK_ON or "branch" not in name):
            variant = extra[f"PANet, {name}"] = panet.clone()
            apply_overrides(
                variant, {f"MODEL.PANET.{key}": value for key, value in settings.items()}
            )
    return chosen | {name: variant for name, variant in extra.items() if variant != panet}
