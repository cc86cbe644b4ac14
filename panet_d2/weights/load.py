"""Putting a checkpoint's weights into a model, with every key on both sides accounted for."""

import logging
import re
from typing import Any

from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..config import flatten
from ..layers.level_fusion import LevelFusion
from .checkpoint import Checkpoint
from .timm import HUB_PREFIX, hub_settings

__all__ = ["input_settings", "load_exactly", "load_for_training"]

logger = logging.getLogger(__name__)

# Left over from pretraining, or rebuilt from the config.
_UNUSED = re.compile(
    r"^(fc1000|linear|stem\.fc|pred)\.|^pixel_(mean|std)$|cell_anchors|num_batches_tracked$"
)
_PER_CLASS = re.compile(r"\.(cls_score|bbox_pred|predictor|score_lowres)\.(weight|bias)$")
_INPUT_KEYS = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1")


def input_settings(cfg: CfgNode, checkpoint: Checkpoint) -> dict[str, Any]:
    """The normalisation and stride placement that these weights need, where they tell."""
    if checkpoint.card:
        return {key: value for key, value in flatten(checkpoint.card.cfg) if key in _INPUT_KEYS}
    if checkpoint.author in ("timm", "torchvision"):
        return hub_settings(checkpoint.path if checkpoint.path.startswith(HUB_PREFIX) else None)
    if checkpoint.author in ("Caffe2", "Detectron2 Model Zoo") and cfg.INPUT.FORMAT != "BGR":
        # The zoo's ResNeXts come from Caffe2, and its ResNets from MSRA's Caffe models.
        resnext = cfg.MODEL.RESNETS.NUM_GROUPS > 1
        std = [57.375, 57.12, 58.395] if resnext else [1.0, 1.0, 1.0]
        return dict(
            zip(_INPUT_KEYS, ("BGR", [103.53, 116.28, 123.675], std, not resnext), strict=True)
        )
    return {}


def _listed(keys: Any) -> str:
    layers = list(dict.fromkeys(key.rsplit(".", 1)[0].removesuffix(".norm") for key in keys))
    return ", ".join(layers[:8]) + (f" and {len(layers) - 8} more" if len(layers) > 8 else "")


def _sources(model: nn.Module, checkpoint: Checkpoint) -> tuple[dict[str, Tensor], list[str]]:
    """The checkpoint's tensor for each key of the model that has one, and the keys left over."""
    weights = checkpoint.weights
    if checkpoint.author == "Caffe2":
        weights = convert_c2_detectron_names(weights)[0]
    fused = [name for name, module in model.named_modules() if isinstance(module, LevelFusion)]
    per_level = re.compile(rf"^({'|'.join(map(re.escape, fused))})\.\d+(?=\.)")
    found, used = {}, set()
    for key in model.state_dict():
        names = [key, per_level.sub(r"\1", key)]
        if checkpoint.short_keys:
            names = [n.split(".", start)[-1] for n in names for start in range(n.count("."))]
        if source := next((name for name in names if name in weights), None):
            found[key] = weights[source]
            used.add(source)
    return found, [key for key in weights if key not in used and not _UNUSED.search(key)]


def _missing(model: nn.Module, found: dict[str, Tensor], checkpoint: Checkpoint) -> list[str]:
    # Caffe2 files have BN already folded into a scale and a shift.
    optional: tuple[str, ...] = ("num_batches_tracked",)
    optional += ("running_mean", "running_var") if checkpoint.author == "Caffe2" else ()
    return [key for key in model.state_dict() if key not in found and not key.endswith(optional)]


def _refuse(checkpoint: Checkpoint, problems: dict[str, list[str]]) -> None:
    lines = [f"\n  {problem}: {_listed(keys)}" for problem, keys in problems.items() if keys]
    if lines:
        raise ValueError(
            f"{checkpoint.path} does not fit the model of this config.{''.join(lines)}"
        )


def load_exactly(model: nn.Module, checkpoint: Checkpoint) -> None:
    """For evaluating and resuming: the checkpoint must be of this very model."""
    own = model.state_dict()
    found, unused = _sources(model, checkpoint)
    problems = {
        "Not in the checkpoint": _missing(model, found, checkpoint),
        "Not in the model": unused,
        "Of another shape": [key for key in found if found[key].shape != own[key].shape],
    }
    _refuse(checkpoint, problems)
    model.load_state_dict(own | found)


def load_for_training(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """For a starting point: the backbone must be whole, and other layers may start fresh.

    Returns:
        The keys that keep their initial values.
    """
    own = model.state_dict()
    found, unused = _sources(model, checkpoint)
    resized = [key for key in found if found[key].shape != own[key].shape]
    fresh = _missing(model, found, checkpoint)
    branches = {key.split(".")[1] for key in own if key.startswith("roi_heads.")}
    # A box-only model may start from one with masks.
    dropped = [k for k in unused if k.startswith("roi_heads.") and k.split(".")[1] not in branches]
    backbone = "backbone.bottom_up." if hasattr(model.backbone, "bottom_up") else "backbone."
    problems = {
        "Not in the checkpoint": [
            k for k in fresh if k.startswith(backbone) and "_offset" not in k
        ],
        "Not in the model": [key for key in unused if key not in dropped],
        "Of another shape": [key for key in resized if not _PER_CLASS.search(key)],
    }
    _refuse(checkpoint, problems)
    model.load_state_dict(own | {key: found[key] for key in found if key not in resized})
    if dropped:
        logger.info("Not used from %s: %s", checkpoint.path, _listed(dropped))
    if (fresh or resized) and any(not key.startswith(backbone) for key in found):
        logger.info("These layers start fresh: %s", _listed(resized + fresh))
    return resized + fresh
