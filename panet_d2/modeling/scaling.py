"""How each family's neck and heads follow a width, and the data's objects."""

from dataclasses import dataclass
from typing import Any

__all__ = ["Demand", "scale_rcnn", "scale_semantic", "scale_solo"]

Settings = dict[str, Any]

_FINEST_LEVEL_BELOW = 20  # Smaller objects, in pixels, need the pyramid's level of stride 4.
_CROWDED = 8  # objects an image


@dataclass(frozen=True)
class Demand:
    """What the hardware allows, and what the data asks for.

    Attributes:
        width: the channels of the neck and the heads.
        regions: a factor on the regions that an image gets.
        small_object: the side in pixels, at the test size, that a tenth of the objects stay under.
        objects: in an average image.
        transformer: the backbone is a plain ViT, whose deepest features have stride 16.
    """

    width: int
    regions: float
    small_object: float
    objects: float
    transformer: bool


def scale_rcnn(demand: Demand) -> Settings:
    width, crowded = demand.width, 2 if demand.objects >= _CROWDED else 1
    light = demand.regions < 1
    settings: Settings = {
        "MODEL.FPN.OUT_CHANNELS": width,
        "MODEL.ROI_BOX_HEAD.CONV_DIM": width,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 4 * width,
        "MODEL.ROI_BOX_HEAD.NUM_CONV": 1 if light else 2,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": width // 2 if light else width,
        "MODEL.ROI_MASK_HEAD.NUM_CONV": 3 if light else 4,
        "MODEL.PANET.MASK_FC.CONV_DIMS": (32,) if light else (width, width // 2),
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": round(48 * crowded * max(demand.regions, 1)),
        "MODEL.REFINING.MASKS_PER_IMAGE": round(6 * crowded * max(demand.regions, 1)),
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": round(150 * crowded * max(demand.regions, 1)),
        "MODEL.RPN.POST_NMS_TOPK_TEST": round(150 * crowded * demand.regions),
    }
    for phase in ("TRAIN", "TEST"):
        kept = settings[f"MODEL.RPN.POST_NMS_TOPK_{phase}"]
        settings[f"MODEL.RPN.PRE_NMS_TOPK_{phase}"] = max(2 * kept, 300 if light else 600)
    if demand.small_object < _FINEST_LEVEL_BELOW:
        return settings
    # The finest level costs three times as much as all the others, so these can be twice as wide.
    return settings | {
        "MODEL.FPN.OUT_CHANNELS": width if light else min(2 * width, 256),
        "MODEL.FPN.IN_FEATURES": ["res3", "res4", "res5"],
        "MODEL.RPN.IN_FEATURES": ["p3", "p4", "p5", "p6"],
        "MODEL.ROI_HEADS.IN_FEATURES": ["p3", "p4", "p5"],
    }


def scale_solo(demand: Demand) -> Settings:
    keys = ("FPN.OUT_CHANNELS", "SOLO.CONV_DIM", "SOLO.KERNEL_DIM", "SOLO.MASK_FEATURE_DIM")
    return {f"MODEL.{key}": demand.width for key in keys}


def scale_semantic(demand: Demand) -> Settings:
    context, auxiliary = ("res4", "res3") if demand.transformer else ("res5", "res4")
    return {
        "MODEL.SEM_SEG_HEAD.CONVS_DIM": demand.width,
        "MODEL.STLNET.CONTEXT_FEATURE": context,
        "MODEL.STLNET.AUXILIARY_FEATURE": auxiliary,
    }
