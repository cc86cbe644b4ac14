"""The config keys that all model families share. docs/config.md says what each one means."""

from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode

__all__ = ["DEFAULTS", "add_keys", "unused_nodes"]

_BY_NODE: dict[str, dict[str, Any]] = {
    "MODEL.TIMM": {
        "NAME": "",
        "FREEZE_BN": True,
        "FREEZE_AT": 0,
        "DROP_PATH": 0.0,
        "PYRAMID_DIM": 256,
        "TOKEN_DROPOUT": 0.0,
        "CACHE_GIB": 0.0,
        "ARGUMENTS": [],
    },
    "DATALOADER": {"DISTINCT_BATCHES": 0},
    "DATASETS": {
        "MASKS": "",
        "TRAIN_MASKS": (),
        "TEST_MASKS": (),
        "HOLDOUT": 0.0,
        "SKIP_BAD_IMAGES": False,
    },
    "INPUT": {
        "CHANNELS": (),
        "PAGES_ARE_CHANNELS": False,
        "QUARTER_TURNS": False,
        "COLOUR_JITTER": 0.0,
        "TILE_SIZE": 0,
    },
    "INPUT.LARGE_SCALE_JITTER": {"ENABLED": False, "SCALES": (0.1, 2.0), "SIZE": 0},
    "SOLVER": {
        "OPTIMIZER": "SGD",
        "BACKBONE_LR_FACTOR": 1.0,
        "LAYER_LR_DECAY": 1.0,
        "POLY_LR_POWER": 0.9,
        "CLIP_GLOBAL_NORM": 0.0,
        "ACCUMULATION_STEPS": 1,
        "EMA_DECAY": 0.0,
        "CHECKPOINTS_KEPT": 2,
        "PATIENCE": 0,
    },
    "TEST": {
        "TILE.SIZE": 0,
        "TILE.OVERLAP": 0.25,
        "VOC_MAP": False,
        "BATCH_SIZE": 0,
        "MASK_NMS_THRESH": 0.0,
    },
    "SPEED": {
        "ACCELERATE": True,
        "PRECISION": "auto",
        "COMPILE": False,
        "KERNELS": True,
        "CUDA_GRAPHS": False,
    },
}
DEFAULTS = {
    f"{node}.{key}": value for node, keys in _BY_NODE.items() for key, value in keys.items()
}


_IN_USE: dict[str, Callable[[CfgNode], bool]] = {}


def add_keys(
    node: str, defaults: dict[str, Any], in_use: Callable[[CfgNode], bool] = lambda cfg: True
) -> None:
    """Declare a family's own config keys, such as those under ``MODEL.SOLO``.

    Args:
        in_use: whether a config's model needs them. If not, its checkpoints leave them out.
    """
    DEFAULTS.update({f"{node}.{key}": value for key, value in defaults.items()})
    _IN_USE[f"{node}."] = in_use


def unused_nodes(cfg: CfgNode) -> tuple[str, ...]:
    """The prefixes of the keys that belong to other model families."""
    return tuple(prefix for prefix, in_use in _IN_USE.items() if not in_use(cfg))
