"""LazyConfig files, seen through the keys that the commands know."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, LazyConfig
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..compat import quiet_iopath
from .node import Config, notes_of

__all__ = ["is_lazy", "lazy_of", "override_lazy", "read_lazy", "refuse_unused"]

# Marks a config, and so a checkpoint, whose model only its Python file can build.
_ARCHITECTURE = "LazyConfig"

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
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS": "dataloader.train.dataset.filter_empty",
    "DATALOADER.ASPECT_RATIO_GROUPING": "dataloader.train.aspect_ratio_grouping",
    "MODEL.DEVICE": "train.device",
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
# What is built from the file itself. The YAML keys for the same things would have no effect.
_BUILT = {
    "model": r"MODEL\.",
    "optimizer": (
        r"SOLVER\.(OPTIMIZER|MOMENTUM|NESTEROV|WEIGHT_DECAY|CLIP_GRADIENTS|\w+_LR_(FACTOR|DECAY))"
    ),
    "lr_multiplier": r"SOLVER\.(LR_SCHEDULER|WARMUP|STEPS|GAMMA|POLY|BASE_LR_END|RESCALE|NUM_DEC)",
    "dataloader.train.mapper.augmentations": r"INPUT\.(\w+_SIZE_TRAIN|CROP|RANDOM_FLIP)",
}
# What detectron2's own files have in these nodes, besides the above.
_STOCK_ENTRIES = {
    "dataloader.train": {"_target_", "dataset", "mapper"},
    "train": {"amp", "checkpointer", "ddp", "log_period"},
}


@contextmanager
def _checked(name: object) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, NameError, KeyError, OmegaConfBaseException) as error:
        raise ValueError(f"{name} is not a valid LazyConfig: {error}") from error


def read_lazy(path: Path, cfg: Config) -> dict[str, Any]:
    """Run a LazyConfig file and attach it to ``cfg``. Returns its values under the YAML keys."""
    quiet_iopath()
    with _checked(path):
        lazy = LazyConfig.load(str(path))
    if "model" not in lazy:
        raise ValueError(f"{path} defines no `model`")
    for node, stock in _STOCK_ENTRIES.items():
        for name in set(OmegaConf.select(lazy, node) or ()) - stock:
            _require_used(f"{node}.{name}")
    steps = OmegaConf.select(lazy, "dataloader.test.mapper.augmentations") or []
    if steps and (len(steps) > 1 or "short_edge_length" not in dir(steps[0])):
        raise ValueError(
            "The LazyConfig's dataloader.test.mapper.augmentations would have no effect here, "
            "unless it is a single ResizeShortestEdge"
        )
    notes_of(cfg)["lazy"] = lazy
    return _values(lazy) | {"MODEL.META_ARCHITECTURE": _ARCHITECTURE}


def _values(lazy: Any) -> dict[str, Any]:
    found = {key: OmegaConf.select(lazy, place) for key, place in _KEYS.items()}
    values = {k: list(v) if OmegaConf.is_list(v) else v for k, v in found.items() if v is not None}
    for key, head in (("MODEL.MASK_ON", "mask"), ("MODEL.KEYPOINT_ON", "keypoint")):
        values[key] = OmegaConf.select(lazy, f"model.roi_heads.{head}_head") is not None
    if "num_classes" in lazy.model:
        values["MODEL.ROI_HEADS.NUM_CLASSES"] = lazy.model.num_classes
    if values.get("MODEL.DEVICE") == "cuda":  # detectron2's default, on any machine
        del values["MODEL.DEVICE"]
    return values


def _require_used(place: str) -> None:
    used = [*_BUILT, "dataloader.train.mapper.recompute_boxes", *_KEYS.values()]
    if not f"{place}.".startswith(tuple(f"{known}." for known in used)):
        raise ValueError(
            f"The LazyConfig's {place} would have no effect here. These do: "
            f"{', '.join(known for known in used if not known.startswith('model.'))}"
        )


def override_lazy(cfg: Config, overrides: dict[str, Any]) -> dict[str, Any]:
    """Change the attached LazyConfig. Returns the YAML keys that follow, with their values."""
    lazy = lazy_of(cfg)
    before = _values(lazy)
    with _checked("With these settings, the file"):
        for place in overrides:
            if OmegaConf.select(lazy, place.rpartition(".")[0]) is None:
                raise ValueError(f"The LazyConfig has no {place}")
            _require_used(place)
        LazyConfig.apply_overrides(lazy, [f"{key}={value}" for key, value in overrides.items()])
    after = _values(lazy)
    return {k: v for k, v in after.items() if v != before.get(k) or _KEYS.get(k) in overrides}


def refuse_unused(keys: Iterable[str]) -> None:
    """Refuse the YAML keys that a LazyConfig run would not heed."""
    for key in keys:
        for place, pattern in _BUILT.items():
            if re.match(pattern, key) and key not in _KEYS:
                raise ValueError(
                    f"{key} would have no effect, since a LazyConfig builds that from its "
                    f"`{place}`. Set it there, as in {place}.NAME=VALUE"
                )


def is_lazy(cfg: CfgNode) -> bool:
    return cfg.MODEL.META_ARCHITECTURE == _ARCHITECTURE


def lazy_of(cfg: Config) -> Any:
    """The LazyConfig behind ``cfg``, brought up to date with it; None for a YAML config."""
    if not is_lazy(cfg):
        return None
    if (lazy := notes_of(cfg).get("lazy")) is None:
        raise ValueError("This model was defined by a LazyConfig; give that file as the config")
    for key, place in [*_KEYS.items(), ("MODEL.ROI_HEADS.NUM_CLASSES", "model.num_classes")]:
        if place.startswith(("model.", "optimizer.")) and OmegaConf.select(lazy, place) is not None:
            OmegaConf.update(lazy, place, cfg.value(key), merge=False)
    if (predictor := OmegaConf.select(lazy, "model.roi_heads.box_predictor")) is not None:
        predictor.test_topk_per_image = cfg.TEST.DETECTIONS_PER_IMAGE
        predictor.test_score_thresh = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
    return lazy
