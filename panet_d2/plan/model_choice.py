"""Which model the automatic recipe trains, from the hardware, ``--size`` and the objects' sizes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..choices import one_of
from ..config import Config, flatten, on_gpu, shipped_configs
from ..data.dataset import Dataset, objects_in
from ..modeling.backbone.timm import is_plain_vit
from ..modeling.backbone.vit import TOKEN_STRIDE
from ..modeling.families import Demand, family_of
from ..weights.checkpoint import Checkpoint
from ..weights.timm import HUB_PREFIX, hub_architecture, hub_name
from .images import channel_settings

__all__ = ["Tier", "choose_config", "model_settings", "sizes_by_class", "tier_for"]

SIZES = ("small", "medium", "large")
_VIT_SMALL, _VIT_BASE = "vit_small_patch14_reg4_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
_CONVNEXT_ATTO, _CONVNEXT_TINY = "convnext_atto.d2_in1k", "convnext_tiny.fb_in22k"

_RESNET_KEYS = ("MODEL.RESNETS.", "MODEL.STLNET.OUTPUT_STRIDE")
_TIED_TO_LEVELS = ("IN_FEATURES", "ANCHOR_GENERATOR.SIZES", "ANCHOR_GENERATOR.ASPECT_RATIOS")
_SHAPING = ("_DIM", "_DIMS", "_CHANNELS", "NUM_CONV", "IN_FEATURES")
# A GPU has the time to train a ViT too, gently.
_FINE_TUNING = {
    "MODEL.TIMM.FREEZE_AT": 1,
    "MODEL.TIMM.DROP_PATH": 0.1,
    "SOLVER.BACKBONE_LR_FACTOR": 0.01,
    "SOLVER.LAYER_LR_DECAY": 0.85,
}


@dataclass(frozen=True)
class Tier:
    """A model's size. A GPU takes the tier above a CPU's.

    Attributes:
        backbone, detail_backbone: timm names; the second is for objects that a ViT cannot resolve.
        width: of the neck and the heads.
        sides: the least and the most for an image's short side.
        regions: a factor on the regions that an image gets.
    """

    backbone: str
    detail_backbone: str
    width: int
    sides: tuple[int, int]
    regions: float


_TIERS = (
    Tier(_CONVNEXT_ATTO, _CONVNEXT_ATTO, 64, (224, 288), 0.4),
    Tier(_VIT_SMALL, _CONVNEXT_ATTO, 64, (256, 512), 1),
    Tier(_VIT_SMALL, _CONVNEXT_TINY, 128, (384, 768), 2),
    Tier(_VIT_BASE, _CONVNEXT_TINY, 256, (512, 1024), 4),
)


def tier_for(cfg: Config, size: str | None) -> Tier:
    return _TIERS[SIZES.index(one_of("--size", size or "medium", SIZES)) + on_gpu(cfg)]


def choose_config(model: str, given: Config, start: Checkpoint | None) -> str:
    """The family's ``auto/`` config, unless the user's weights or keys are for a stock ResNet."""
    if start and start.card:
        cfg = start.card.cfg
        stock_heads = family_of(cfg).roi_heads and "Refining" not in cfg.MODEL.ROI_HEADS.NAME
        resnet = "timm" not in cfg.MODEL.BACKBONE.NAME or stock_heads
    else:
        of_timm = not start or any(".model." in key for key in start.weights)
        resnet = not of_timm and not given.is_users("MODEL.TIMM.NAME")
    resnet |= any(key.startswith(_RESNET_KEYS) for key in given.users_keys())
    resnet |= "timm" not in given.MODEL.BACKBONE.NAME
    shipped = shipped_configs()
    one_of("--model", model, ["rcnn", *(name[5:] for name in shipped if name.startswith("auto/"))])
    if resnet or f"auto/{model}" not in shipped:
        return f"custom/{model}_R_50" if on_gpu(given) else f"quick/{model}"
    return f"auto/{model}"


def sizes_by_class(train: Dataset) -> list[np.ndarray]:
    """For each class that has objects, their √(box area) as shares of the image's short side."""
    sizes = defaultdict(list)
    for record in train.records:
        for annotation in objects_in(record):
            x0, y0, x1, y1 = annotation["bbox"]
            short = min(record["height"], record["width"])
            sizes[annotation["category_id"]].append(((x1 - x0) * (y1 - y0)) ** 0.5 / short)
    return [np.array(of_class) for of_class in sizes.values()]


def _sizes_at_test(cfg: Config, train: Dataset) -> list[np.ndarray]:
    unresized = np.median(train.image_sides()[:, 0])
    return [sizes * (cfg.INPUT.MIN_SIZE_TEST or unresized) for sizes in sizes_by_class(train)]


def _backbone_name(cfg: Config, tier: Tier, train: Dataset, start: Checkpoint | None) -> str:
    if cfg.is_users("MODEL.TIMM.NAME"):
        return cfg.MODEL.TIMM.NAME
    if start and start.card:
        return start.card.cfg.MODEL.TIMM.NAME
    if start and start.path.startswith(HUB_PREFIX):
        return hub_architecture(start.path)
    # A frozen ViT knows colour photos alone, and places an object to within about a patch.
    typical = np.median([np.median(sizes) for sizes in _sizes_at_test(cfg, train)])
    in_colour = len(channel_settings(cfg, train)["MODEL.PIXEL_MEAN"]) == 3
    return tier.backbone if in_colour and typical >= 2 * TOKEN_STRIDE else tier.detail_backbone


def model_settings(
    cfg: Config, tier: Tier, train: Dataset, start: Checkpoint | None
) -> dict[str, Any]:
    """The backbone, how much of it learns, and the widths. The image size must be settled."""
    name = _backbone_name(cfg, tier, train, start)
    small = float(np.percentile(np.concatenate(_sizes_at_test(cfg, train)), 10))
    if any(key.endswith(_TIED_TO_LEVELS) for key in cfg.users_keys()):
        small = 0  # The user counts on all five levels.
    objects = len(train.objects()) / len(train.records)
    demand = Demand(tier.width, tier.regions, small, objects, is_plain_vit(name))
    settings = family_of(cfg).scale(demand)
    settings["MODEL.TIMM.NAME"] = name.split(".")[0]
    if demand.transformer:
        settings["MODEL.TIMM.PYRAMID_DIM"] = 512 if tier.width > 128 else 256
    if start and start.card:
        trained = dict(flatten(start.card.cfg))
        settings |= {key: trained[key] for key in settings if key.endswith(_SHAPING)}
    if not cfg.is_users("MODEL.WEIGHTS"):
        settings["MODEL.WEIGHTS"] = hub_name(name)
    if cfg.is_users("MODEL.WEIGHTS") and not start:  # Random weights must all learn.
        settings |= {"MODEL.TIMM.FREEZE_AT": 0, "MODEL.TIMM.FREEZE_BN": False}
    elif not demand.transformer:
        settings["MODEL.TIMM.FREEZE_AT"] = 2
    elif on_gpu(cfg):
        settings |= _FINE_TUNING
    return settings
