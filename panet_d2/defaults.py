"""This package's config keys and their defaults. docs/config.md says what each one means."""

from typing import Any

from detectron2.config import CfgNode

__all__ = ["DEFAULTS", "unused_nodes"]

_BY_NODE: dict[str, dict[str, Any]] = {
    "MODEL.PANET": {
        "RAMP_STEPS": 500,
        "BOTTOM_UP.BASE": "build_resnet_backbone",
        "BOTTOM_UP.RELU": True,
        "POOLING.BRANCHES": ("box", "mask", "keypoint"),
        "POOLING.FUSION": "max",
        "POOLING.FUSE_AFTER_FIRST_LAYER": True,
        "POOLING.SHARED": False,
        "POOLING.COARSE_GAIN": 1.0,
        "POOLING.INCLUSIVE_BOXES": False,
        "BOX_HEAD.FC_NORM": "",
        "MASK_FC.AFTER_CONV": 3,
        "MASK_FC.CONV_DIMS": (256, 128),
        "MASK_FC.MERGE": "sum",
        "MASK_FC.RELU": True,
    },
    "MODEL.SOLO": {
        "NUM_CLASSES": 80,
        "IN_FEATURES": ("p2", "p3", "p4", "p5", "p6"),
        "STRIDES": (8, 8, 16, 32, 32),
        "GRIDS": (40, 36, 24, 16, 12),
        "RANGES": ([1, 96], [48, 192], [96, 384], [192, 768], [384, 2048]),
        "FIT_TO_DATA": False,
        "CENTRE_REGION": 0.2,
        "CONV_DIM": 256,
        "NUM_CONVS": 7,
        "NORM": "GN",
        "COORDINATES": True,
        "ALIGNMENT": "bilinear",
        "SHARED_TOWER": False,
        "KERNEL_DIM": 256,
        "MASK_FEATURE_DIM": 128,
        "MASK_LOSS": "dice",
        "POINT_NMS": True,
        "NMS": "gaussian",
        "CANDIDATE_THRESH": 0.1,
        "PRE_NMS_TOPK_TEST": 500,
        "SCORE_THRESH_TEST": 0.05,
    },
    "MODEL.STLNET": {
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
    },
    "MODEL.CLASSIC_RCNN": {
        "NUM_CLASSES": 20,
        "NETWORK": "caffenet",
        "LAYER": "fc7",
        "PROPOSALS.TOPK": 2000,
        "PROPOSALS.MAX_SIDE": 500,
        "PROPOSALS.MIN_SIDE": 20,
        "WARP.MODE": "warp",
        "WARP.SIZE": 227,
        "WARP.CONTEXT": 16,
        "FINE_TUNE": True,
        "WINDOWS_PER_BATCH": 128,
        "SVM.ENABLED": True,
        "SVM.C": 0.001,
        "SVM.NEGATIVE_IOU": 0.3,
        "REGRESSION.ENABLED": True,
        "REGRESSION.RIDGE": 1000.0,
        "NMS_THRESH_TEST": 0.3,
        "SCORE_THRESH_TEST": -1000.0,
        "SEGMENTATION.ENABLED": False,
        "SEGMENTATION.FEATURES": "full+fg",
        "SEGMENTATION.REGIONS": "",
        "SEGMENTATION.C": 0.001,
        "SEGMENTATION.EPSILON": 0.1,
    },
    "MODEL.TIMM": {"NAME": "", "FREEZE_BN": True, "ARGUMENTS": []},
    "DATASETS": {
        "MASKS": "",
        "TRAIN_MASKS": (),
        "TEST_MASKS": (),
        "HOLDOUT": 0.0,
        "SKIP_BAD_IMAGES": False,
    },
    "INPUT.LARGE_SCALE_JITTER": {"ENABLED": False, "SCALES": (0.1, 2.0), "SIZE": 0},
    "SOLVER": {
        "OPTIMIZER": "SGD",
        "BACKBONE_LR_FACTOR": 1.0,
        "POLY_LR_POWER": 0.9,
        "CLIP_GLOBAL_NORM": 0.0,
        "ACCUMULATION_STEPS": 1,
        "EMA_DECAY": 0.0,
        "CHECKPOINTS_KEPT": 2,
        "PATIENCE": 0,
    },
    "TEST": {"TILE.SIZE": 0, "TILE.OVERLAP": 0.25, "VOC_MAP": False},
    "SPEED": {"ACCELERATE": True, "PRECISION": "auto", "COMPILE": False},
}
DEFAULTS = {
    f"{node}.{key}": value for node, keys in _BY_NODE.items() for key, value in keys.items()
}


def unused_nodes(cfg: CfgNode) -> tuple[str, ...]:
    """The prefixes of the keys that belong to other model families."""
    used = {
        "MODEL.SOLO.": "SOLO" in cfg.MODEL.META_ARCHITECTURE,
        "MODEL.STLNET.": cfg.MODEL.SEM_SEG_HEAD.NAME == "STLNetHead",
        "MODEL.CLASSIC_RCNN.": cfg.MODEL.META_ARCHITECTURE == "ClassicRCNN",
    }
    return tuple(prefix for prefix, in_use in used.items() if not in_use)
