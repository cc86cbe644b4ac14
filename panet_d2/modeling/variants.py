"""The models that ``panet compare`` trains, all derived from one config."""

from typing import Any

from detectron2.config import CfgNode

from ..config import apply_overrides
from ..config.lazy import lazy_of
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


def variants(cfg: CfgNode, *, ablate: bool, fusions: bool) -> dict[str, CfgNode]:
    """The baseline first, then the model, then the paper's steps and fusion variants if asked."""
    if lazy_of(cfg):
        raise ValueError("Training a matched pair needs a YAML config")
    return _BY_FAMILY.get(family_of(cfg).name, _panet_variants)(cfg, ablate, fusions)


def _edited(cfg: CfgNode, node: str, edits: dict[str, dict[str, Any]]) -> dict[str, CfgNode]:
    copies = {name: cfg.clone() for name in edits}
    for name, settings in edits.items():
        apply_overrides(copies[name], {f"MODEL.{node}.{k}": v for k, v in settings.items()})
    return copies


def _panet_variants(cfg: CfgNode, ablate: bool, fusions: bool) -> dict[str, CfgNode]:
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
            extra |= _edited(panet, "PANET", {f"PANet, {name}": settings})
    return chosen | {name: variant for name, variant in extra.items() if variant != panet}


def _semantic_variants(cfg: CfgNode, ablate: bool, fusions: bool) -> dict[str, CfgNode]:
    if cfg.MODEL.SEM_SEG_HEAD.NAME != "STLNetHead":
        return _panet_variants(cfg, ablate, fusions)
    steps = {
        "+ low-level features": {"TEM.ENABLED": False, "PTFEM.ENABLED": False},
        "+ TEM alone": {"PTFEM.ENABLED": False},
        "+ PTFEM alone": {"TEM.ENABLED": False},
    }
    pair = {"Baseline": {"TEXTURE.ENABLED": False}, "STLNet": {"TEXTURE.ENABLED": True}}
    return _edited(cfg, "STLNET", pair | (steps if ablate else {}))


def _classic_variants(cfg: CfgNode, ablate: bool, fusions: bool) -> dict[str, CfgNode]:
    pair = {"Not fine-tuned": {"FINE_TUNE": False}, "Fine-tuned": {"FINE_TUNE": True}}
    return _edited(cfg, "CLASSIC_RCNN", pair)


_BY_FAMILY = {"semantic": _semantic_variants, "classic R-CNN": _classic_variants}
