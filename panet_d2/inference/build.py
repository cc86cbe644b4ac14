"""From a config or a checkpoint to a model that is ready to run."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from detectron2 import modeling
from detectron2.config import CfgNode, instantiate
from detectron2.data import MetadataCatalog
from torch import nn

from ..config import apply_overrides, flatten
from ..config.lazy import lazy_of
from ..fast import accelerate, use_plain_path
from ..modeling.families import family_of
from ..weights.checkpoint import Checkpoint, ModelCard, read_checkpoint
from ..weights.load import load_exactly
from ..weights.settings import describe, input_settings
from .onnx_model import OnnxModel, is_onnx

__all__ = ["build_model", "load_model", "settle"]

logger = logging.getLogger(__name__)
_SET_AT_RUN_TIME = re.compile(r"SCORE_THRESH_TEST$|^TEST\.(TILE|VOC_MAP)|^DATALOADER\.")


def settle(
    cfg: CfgNode, values: dict[str, Any], reason: str, explicit: Collection[str] = ()
) -> None:
    """Set those of ``values`` that the user did not, and log the ones that change."""
    before = dict(flatten(cfg))
    apply_overrides(cfg, {key: value for key, value in values.items() if key not in explicit})
    if changes := [f"{key} {value}" for key, value in flatten(cfg) if value != before[key]]:
        logger.info("%s: %s", reason, ", ".join(changes))


def build_model(cfg: CfgNode) -> nn.Module:
    """detectron2's ``build_model``, on the fast path unless ``SPEED.ACCELERATE`` is off."""
    if cfg.MODEL.DEVICE.startswith("cuda") and not torch.cuda.is_available():
        raise ValueError(
            f"MODEL.DEVICE is {cfg.MODEL.DEVICE}, but there is no CUDA device; use cpu"
        )
    try:
        lazy = lazy_of(cfg)
        model = instantiate(lazy.model).to(cfg.MODEL.DEVICE) if lazy else modeling.build_model(cfg)
    except (KeyError, AssertionError, RuntimeError) as error:
        # This is how detectron2 and torch refuse an unknown name or values that do not agree.
        raise ValueError(f"The config does not describe a model: {error!r}") from error
    if not cfg.SPEED.ACCELERATE:
        return use_plain_path(model)
    return accelerate(model, compile=cfg.SPEED.COMPILE)


def load_model(
    source: str | Path | Checkpoint,
    overrides: dict[str, Any] | None = None,
    *,
    cfg: CfgNode | None = None,
    classes: Callable[[CfgNode], list[str]] | None = None,
    adapt: Callable[[CfgNode], dict[str, Any]] | None = None,
    threshold: float | None = None,
) -> tuple[nn.Module, ModelCard]:
    """A trained model in evaluation mode, and its description.

    Args:
        source: a checkpoint or a run folder.
        cfg: replaces the checkpoint's config. Checkpoints from other tools need it.
        classes: finds names for a checkpoint that carries none.
        adapt: gives settings for the data at hand, which ``overrides`` outrank.
        threshold: the lowest score to keep, whatever key this model has for it.
    """
    if is_onnx(source):
        exported = OnnxModel(str(source))
        apply_overrides(exported.card.cfg, overrides or {})
        if fixed := [key for key in overrides or {} if not _SET_AT_RUN_TIME.search(key)]:
            raise ValueError(f"{', '.join(fixed)} is fixed in {source}; set it when exporting")
        _set_threshold(exported.card.cfg, threshold)
        return exported.eval(), exported.card
    checkpoint = source if isinstance(source, Checkpoint) else read_checkpoint(source)
    card = checkpoint.card if cfg is not None else describe(checkpoint)
    if cfg is not None:
        cfg = cfg.clone()
        cfg.defrost()
        settle(cfg, input_settings(cfg, checkpoint), "To suit the weights")
    elif card:
        cfg = card.cfg
    else:
        raise ValueError(f"{checkpoint.path} does not say what model it is; give its --config")
    # Those in lower case are for a LazyConfig, and went in when it was loaded.
    apply_overrides(
        cfg, {k: v for k, v in (overrides or {}).items() if not (k[:1].islower() and lazy_of(cfg))}
    )
    _set_threshold(cfg, threshold)
    if adapt:
        settle(cfg, adapt(cfg), "For this data", overrides or {})
    card = (
        dataclasses.replace(card, cfg=cfg)
        if card
        else _card_for(cfg, classes(cfg) if classes else [])
    )
    apply_overrides(cfg, {family_of(cfg).classes_key: len(card.classes)})
    model = build_model(cfg)
    load_exactly(model, checkpoint)
    return model.eval(), card


def _set_threshold(cfg: CfgNode, threshold: float | None) -> None:
    if threshold is None:
        return
    family = family_of(cfg)
    if family.semantic:
        raise ValueError("A semantic model labels every pixel, so it takes no threshold")
    if math.isnan(threshold) or (family.confident and not 0 <= threshold <= 1):
        raise ValueError(f"The threshold is {threshold}; it must be from 0 to 1")
    apply_overrides(cfg, {family.threshold_key: float(threshold)})


def _card_for(cfg: CfgNode, classes: list[str]) -> ModelCard:
    """Without names, those of a registered training set if they fit, or else numbers."""
    count = len(classes) or dict(flatten(cfg))[family_of(cfg).classes_key]
    registered = MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).as_dict() if cfg.DATASETS.TRAIN else {}
    kind = family_of(cfg).catalog_prefix
    if len(registered.get(f"{kind}_classes", ())) != count:
        registered = {}
    names = classes or registered.get(f"{kind}_classes") or [str(index) for index in range(count)]
    ids = registered.get(f"{kind}_dataset_id_to_contiguous_id") or range(count)
    return ModelCard(cfg, list(names), list(ids))
