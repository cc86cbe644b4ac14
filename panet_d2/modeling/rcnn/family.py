"""Classic R-CNN's keys, and what its training in stages needs."""

from detectron2.config import CfgNode

from ...config import add_keys
from ..families import Family, Settings, register_family

_KEYS = {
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
}


def _required() -> Settings:
    """Proposals are cached by content, so images stay as they are. Windows are mirrored instead."""
    return {
        "INPUT.MIN_SIZE_TRAIN": (0, 0),
        "INPUT.MIN_SIZE_TEST": 0,
        "INPUT.RANDOM_FLIP": "none",
        "INPUT.CROP.ENABLED": False,
        "INPUT.TILE_SIZE": 0,
        "INPUT.LARGE_SCALE_JITTER.ENABLED": False,
        # The model is whole only after the last stage.
        "TEST.EVAL_PERIOD": 0,
        "SOLVER.EMA_DECAY": 0.0,
    }


def _variants(cfg: CfgNode, ablate: bool) -> dict[str, Settings]:
    key = "MODEL.CLASSIC_RCNN.FINE_TUNE"
    return {"Not fine-tuned": {key: False}, "Fine-tuned": {key: True}}


def _family(cfg: CfgNode) -> Family:
    rcnn = cfg.MODEL.CLASSIC_RCNN
    semantic = rcnn.SEGMENTATION.ENABLED
    return Family(
        "classic R-CNN",
        "MODEL.CLASSIC_RCNN.NUM_CLASSES",
        "" if semantic else "MODEL.CLASSIC_RCNN.SCORE_THRESH_TEST",
        semantic=semantic,
        staged=True,
        confident=0.0 if rcnn.SVM.ENABLED and not semantic else 0.5,  # An SVM's margin, or a share.
        per_class_layers=r"^(cls_score|svm|regressor)\.(weight|bias|fitted)$",
        required=_required,
        variants=_variants,
    )


add_keys("MODEL.CLASSIC_RCNN", _KEYS, lambda cfg: cfg.MODEL.META_ARCHITECTURE == "ClassicRCNN")
register_family("ClassicRCNN", _family)
