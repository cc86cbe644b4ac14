"""The models that ``panet compare`` trains, all derived from one config."""

from typing import Any

from ..config import Config, apply_overrides, as_config
from ..config.lazy import is_lazy
from .families import family_of
from .upgrade import upgrade_config, without_panet

__all__ = ["variants"]

_FUSIONS: dict[str, dict[str, Any]] = {
    "sum fusion": {"POOLING.FUSION": "sum"},
    "fused before the first layer": {"POOLING.FUSE_AFTER_FIRST_LAYER": False},
    "branch from conv2": {"MASK_FC.AFTER_CONV": 2},
    "branch from conv4": {"MASK_FC.AFTER_CONV": 4},
    "branch merged by product": {"MASK_FC.MERGE": "prod"},
    "branch merged by max": {"MASK_FC.MERGE": "max"},
}


def variants(cfg: Config, *, ablate: bool, fusions: bool) -> dict[str, Config]:
    """The baseline first, then the model, then the paper's steps and fusion variants if asked."""
    if is_lazy(cfg):
        raise ValueError("Training a matched pair needs a YAML config")
    family = family_of(cfg)
    of_family = family.variants(cfg, ablate)
    if fusions and (of_family or not family.roi_heads):
        raise ValueError(
            f"--fusions are variants of PANet's heads, which a {family.name} model lacks"
        )
    return {
        name: _edited(cfg, settings) for name, settings in of_family.items()
    } or _panet_variants(cfg, ablate, fusions)


def _edited(cfg: Config, settings: dict[str, Any]) -> Config:
    edited = as_config(cfg)
    apply_overrides(edited, settings)
    return edited


def _panet_variants(cfg: Config, ablate: bool, fusions: bool) -> dict[str, Config]:
    panet = cfg if without_panet(cfg) != cfg else upgrade_config(cfg)
    baseline = without_panet(panet)
    if not family_of(cfg).roi_heads:  # Of PANet's parts, it can take the neck alone.
        return {"On FPN": baseline, "On PAFPN": panet}
    chosen = {"Mask R-CNN" if cfg.MODEL.MASK_ON else "Baseline": baseline, "PANet": panet}
    steps = {"+ bottom-up path": ["neck"], "+ adaptive pooling": ["neck", "pooling"]}
    extra = {name: upgrade_config(baseline, parts) for name, parts in steps.items() if ablate}
    for name, settings in _FUSIONS.items() if fusions else ():
        has_conv = settings.get("MASK_FC.AFTER_CONV", 0) <= cfg.MODEL.ROI_MASK_HEAD.NUM_CONV
        if has_conv and (cfg.MODEL.MASK_ON or "branch" not in name):
            keys = {f"MODEL.PANET.{key}": value for key, value in settings.items()}
            extra[f"PANet, {name}"] = _edited(panet, keys)
    return chosen | {name: variant for name, variant in extra.items() if variant != panet}
