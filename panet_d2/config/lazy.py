"""LazyConfig files, seen through the keys that the commands know."""

from operator import attrgetter
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, LazyConfig
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

__all__ = ["LAZY_ARCHITECTURE", "lazy_of", "read_lazy"]

# Marks a config, and so a checkpoint, whose model only its Python file can build.
LAZY_ARCHITECTURE = "LazyConfig"

_KEYS = {
    "OUTPUT_DIR": "train.output_dir",
    "SEED": "train.seed",
    "MODEL.WEIGHTS": "train.init_checkpoint",
    "MODEL.ROI_HEADS.NUM_CLASSES": "model.roi_heads.num_classes",
    "TEST.DETECTIONS_PER_IMAGE": "model.roi_heads.box_predictor.test_topk_per_image",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "model.roi_heads.box_predictor.test_score_thresh",
    "TEST.EVAL_PERIOD": "train.eval_period",
    "SOLVER.MAX_ITER": "train.max_iter",
    "SOLVER.BASE_LR": "optimizer.lr",
    "SOLVER.AMP.ENABLED": "train.amp.enabled",
    "SOLVER.CHECKPOINT_PERIOD": "train.checkpointer.period",
    "SOLVER.CHECKPOINTS_KEPT": "train.checkpointer.max_to_keep",
    "SOLVER.IMS_PER_BATCH": "dataloader.train.total_batch_size",
    "DATALOADER.NUM_WORKERS": "dataloader.train.num_workers",
    "DATASETS.TRAIN": "dataloader.train.dataset.names",
    "DATASETS.TEST": "dataloader.test.dataset.names",
    "INPUT.FORMAT": "dataloader.train.mapper.image_format",
    "INPUT.MASK_FORMAT": "dataloader.train.mapper.instance_mask_format",
    "INPUT.MIN_SIZE_TEST": "dataloader.test.mapper.augmentations.0.short_edge_length",
    "INPUT.MAX_SIZE_TEST": "dataloader.test.mapper.augmentations.0.max_size",
    "MODEL.PIXEL_MEAN": "model.pixel_mean",
    "MODEL.PIXEL_STD": "model.pixel_std",
    "MODEL.RESNETS.STRIDE_IN_1X1": "model.backbone.bottom_up.stages.stride_in_1x1",
}


def read_lazy(path: Path, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Run a LazyConfig file. Returns it, and its values under the matching YAML keys."""
    try:
        lazy = LazyConfig.load(str(path))
        for key in overrides:
            if OmegaConf.select(lazy, key.rpartition(".")[0]) is None:
                raise ValueError(f"{path} has no {key}")
        LazyConfig.apply_overrides(lazy, [f"{key}={value}" for key, value in overrides.items()])
    except (SyntaxError, NameError, KeyError, OmegaConfBaseException) as error:
        raise ValueError(f"{path} is not a valid LazyConfig: {error}") from error
    if "model" not in lazy:
        raise ValueError(f"{path} defines no `model`")
    found = {key: OmegaConf.select(lazy, place) for key, place in _KEYS.items()}
    settings = {
        k: list(v) if OmegaConf.is_list(v) else v for k, v in found.items() if v is not None
    }
    for key, head in (("MODEL.MASK_ON", "mask"), ("MODEL.KEYPOINT_ON", "keypoint")):
        settings[key] = OmegaConf.select(lazy, f"model.roi_heads.{head}_head") is not None
    if "num_classes" in lazy.model:
        settings["MODEL.ROI_HEADS.NUM_CLASSES"] = lazy.model.num_classes
    if OmegaConf.select(lazy, "train.device") == "cpu":
        settings["MODEL.DEVICE"] = "cpu"
    return lazy, settings | {"MODEL.META_ARCHITECTURE": LAZY_ARCHITECTURE}


def lazy_of(cfg: CfgNode) -> Any:
    """The LazyConfig behind ``cfg``, brought up to date with it; None for a YAML config."""
    if cfg.MODEL.META_ARCHITECTURE != LAZY_ARCHITECTURE:
        return None
    if "lazy" not in vars(cfg):
        raise ValueError("This model was defined by a LazyConfig; give that file as the config")
    lazy = vars(cfg)["lazy"]

    places = [*_KEYS.items(), ("MODEL.ROI_HEADS.NUM_CLASSES", "model.num_classes")]
    for key, place in places:
        if place.startswith(("model.", "optimizer.")) and OmegaConf.select(lazy, place) is not None:
            OmegaConf.update(lazy, place, attrgetter(key)(cfg), merge=False)
    if (predictor := OmegaConf.select(lazy, "model.roi_heads.box_predictor")) is not None:
        predictor.test_topk_per_image = cfg.TEST.DETECTIONS_PER_IMAGE
        predictor.test_score_thresh = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
    return lazy
