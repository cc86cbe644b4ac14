"""STLNet and detectron2's other semantic models: their keys, and how they fit the data."""

import numpy as np
from detectron2.config import CfgNode

from ...config import add_keys
from ..families import Demand, Family, Settings, register_family

_KEYS = {
    "OUTPUT_STRIDE": 8,
    "CONTEXT_FEATURE": "res5",
    "AUXILIARY_FEATURE": "res4",
    "DILATIONS": (12, 24, 36),
    "DROPOUT": 0.1,
    "TEXTURE.ENABLED": True,
    "TEXTURE.IN_FEATURES": ("res3", "res2"),
    "TEXTURE.QUANTIZER": "code",
    "TEM.ENABLED": True,
    "TEM.LEVELS": 128,
    "TEM.ATTENTION": True,
    "PTFEM.ENABLED": True,
    "PTFEM.LEVELS": 8,
    "PTFEM.SCALES": (1, 2, 3, 6),
    "PTFEM.OFFSET": (1, 1),
    "LOSS.TYPE": "hard_pixels",
    "LOSS.THRESHOLD": 0.7,
    "LOSS.MIN_PIXELS": 10000,
    "LOSS.TOP_SHARE": 0.2,
    "LOSS.AUXILIARY_WEIGHT": 0.4,
}


def _crops(cfg: CfgNode, sides: np.ndarray, image: float) -> Settings:
    short = cfg.INPUT.MIN_SIZE_TEST or round(image)
    return {
        "INPUT.MIN_SIZE_TRAIN": (round(short * 0.75), round(short * 1.5)),
        "INPUT.MAX_SIZE_TRAIN": round(cfg.INPUT.MAX_SIZE_TEST * 1.5),
        "INPUT.CROP.SIZE": [round(short * 0.75 / 16) * 16] * 2,
    }


def _scale(demand: Demand) -> Settings:
    context, auxiliary = ("res4", "res3") if demand.transformer else ("res5", "res4")
    return {
        "MODEL.SEM_SEG_HEAD.CONVS_DIM": demand.width,
        "MODEL.STLNET.CONTEXT_FEATURE": context,
        "MODEL.STLNET.AUXILIARY_FEATURE": auxiliary,
    }


def _is_stlnet(cfg: CfgNode) -> bool:
    return cfg.MODEL.SEM_SEG_HEAD.NAME == "STLNetHead"


def _variants(cfg: CfgNode, ablate: bool) -> dict[str, Settings]:
    texture, tem, ptfem = (f"MODEL.STLNET.{part}.ENABLED" for part in ("TEXTURE", "TEM", "PTFEM"))
    pair = {"Baseline": {texture: False}, "STLNet": {texture: True}}
    steps = {
        "+ low-level features": {tem: False, ptfem: False},
        "+ TEM alone": {ptfem: False},
        "+ PTFEM alone": {tem: False},
    }
    return pair | (steps if ablate else {}) if _is_stlnet(cfg) else {}


add_keys("MODEL.STLNET", _KEYS, _is_stlnet)
register_family(
    "SemanticSegmentor",
    Family(
        "semantic",
        "MODEL.SEM_SEG_HEAD.NUM_CLASSES",
        semantic=True,
        per_class_layers=r"^sem_seg_head\.((classifier|auxiliary)\.2|predictor)\.",
        fit_sizes=_crops,
        scale=_scale,
        variants=_variants,
    ),
)
