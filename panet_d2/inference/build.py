"""From a config or a checkpoint to a model that is ready to run."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2 import modeling
from detectron2.config import CfgNode, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm
from torch import nn

from ..config import Config, apply_overrides, as_config, flatten, on_gpu, require, with_options
from ..config.lazy import is_lazy, lazy_of
from ..fast import apply_speed_settings
from ..modeling.families import family_of, find_family
from ..weights.checkpoint import Checkpoint, ModelCard, read_checkpoint
from ..weights.load import load_exactly
from ..weights.settings import describe, follow_weights
from .onnx_model import OnnxModel, is_onnx

__all__ = [
    "build_model",
    "card_for",
    "card_with_outputs",
    "load_model",
    "other_packages",
    "registered_classes",
]

logger = logging.getLogger(__name__)
_SET_AT_RUN_TIME = re.compile(
    r"SCORE_THRESH_TEST$|^TEST\.(TILE|VOC_MAP|BATCH_SIZE|MASK_NMS)|^DATALOADER\.|^MODEL\.DEVICE$"
)
_READ_ELSEWHERE = re.compile(
    r"MODEL\.(WEIGHTS|LOAD_PROPOSALS|\w+_ON|BACKBONE\.FREEZE_AT)|.*IGNORE_"
)
_KNOWN_PACKAGES = {"torch", "torchvision", "timm", "fvcore", "detectron2", "panet_d2"}


def build_model(cfg: CfgNode, *, name_unused: bool = False) -> nn.Module:
    """detectron2's ``build_model``, on the fast path unless ``SPEED.ACCELERATE`` is off.

    Args:
        name_unused: warn of the user's ``MODEL`` keys that no part of this model reads.
    """
    cfg = as_config(cfg)
    if on_gpu(cfg) and not torch.cuda.is_available():
        raise ValueError(
            f"MODEL.DEVICE is {cfg.MODEL.DEVICE}, but there is no CUDA device; use cpu"
        )
    given = [
        key
        for key in cfg.users_keys()
        if key.startswith("MODEL.") and not (_READ_ELSEWHERE.match(key) or cfg.origin(key).dumped)
    ]
    _synchronise_any_batch(cfg)
    try:
        lazy = lazy_of(cfg)
        model = instantiate(lazy.model).to(cfg.MODEL.DEVICE) if lazy else modeling.build_model(cfg)
    except (KeyError, AssertionError, RuntimeError) as error:
        # This is how detectron2 and torch refuse an unknown name or values that do not agree.
        raise ValueError(f"The config does not describe a model: {error!r}") from error
    except TypeError as error:
        if not is_lazy(cfg):
            raise
        raise ValueError(f"The LazyConfig's model has a wrong argument: {error}") from error
    if name_unused and not lazy and (unused := [key for key in given if not cfg.was_read(key)]):
        logger.warning("This model has no part that these settings apply to: %s", ", ".join(unused))
    if (others := other_packages(model)) and not cfg.is_users("SPEED.ACCELERATE"):
        # Code that calls `.view` on a feature map would fail on the fast path's memory layout.
        logger.info("The model has modules of %s, so it stays as it is built", ", ".join(others))
        return model
    return apply_speed_settings(model, cfg)


def other_packages(model: nn.Module) -> list[str]:
    """Where those of the model's modules come from that are a project's own."""
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    return sorted(packages - _KNOWN_PACKAGES)


def _synchronise_any_batch(cfg: Config) -> None:
    """One kind of synchronised BN takes a batch with no regions, and it alone runs on CPUs."""
    on_cpus = cfg.MODEL.DEVICE == "cpu" and comm.get_world_size() > 1
    for key, value in list(flatten(cfg.MODEL, "MODEL.")):
        if value in ("SyncBN", "nnSyncBN", "naiveSyncBN") and ("HEAD" in key or on_cpus):
            cfg.put(key, "naiveSyncBN_N", cfg.origin(key))


def load_model(
    source: str | Path | Checkpoint,
    overrides: Mapping[str, Any] | None = None,
    *,
    cfg: CfgNode | None = None,
    classes: Callable[[Config], list[str]] | None = None,
    adapt: Callable[[Config], None] | None = None,
    threshold: float | None = None,
) -> tuple[nn.Module, ModelCard]:
    """A trained model in evaluation mode, and its description.

    Args:
        source: a checkpoint, a run folder or an ONNX file.
        cfg: replaces the checkpoint's config. Checkpoints from other tools need it.
        classes: finds names for a checkpoint that carries none.
        adapt: changes the config for the data at hand, before the model is built.
        threshold: the lowest score to keep, whatever key this model has for it.
    """
    overrides = overrides or {}
    if is_onnx(source):
        if fixed := [key for key in overrides if not _SET_AT_RUN_TIME.search(key)]:
            raise ValueError(f"{', '.join(fixed)} is fixed in {source}; set it when exporting")
        exported = OnnxModel(str(source), overrides.get("MODEL.DEVICE"))
        apply_overrides(exported.card.cfg, overrides)
        _set_threshold(exported.card.cfg, threshold, overrides)
        return exported.eval(), exported.card
    checkpoint = source if isinstance(source, Checkpoint) else read_checkpoint(source)
    card = checkpoint.card if cfg is not None else describe(checkpoint)
    if cfg is not None:
        cfg = as_config(cfg)
        follow_weights(cfg, checkpoint, structure=bool(card), warn=True)
    elif card:
        cfg = card.cfg.as_saved(checkpoint.path)
    else:
        raise ValueError(f"{checkpoint.path} does not say what model it is; give its --config")
    apply_overrides(cfg, overrides)
    _set_threshold(cfg, threshold, overrides)
    if adapt:
        adapt(cfg)
    if card:
        card = dataclasses.replace(card, cfg=cfg)
    else:
        card = card_for(cfg, classes(cfg) if classes else [])
    require(cfg, {family_of(cfg).classes_key: len(card.classes)}, "For the checkpoint's classes")
    model = build_model(cfg, name_unused=bool(overrides))
    load_exactly(model, checkpoint)
    return model.eval(), card


def _set_threshold(cfg: Config, threshold: float | None, overrides: Mapping[str, Any]) -> None:
    if threshold is None:
        return
    family = family_of(cfg)
    if not family.threshold_key:
        raise ValueError(f"A {family.name} model takes no threshold")
    if math.isnan(threshold) or (family.confident and not 0 <= threshold <= 1):
        raise ValueError(f"The threshold is {threshold}; it must be from 0 to 1")
    option = {family.threshold_key: float(threshold)}
    with_options(overrides, option)  # It refuses a setting that says otherwise.
    apply_overrides(cfg, option)


def registered_classes(cfg: Config) -> tuple[list[str], list[Any]]:
    """The names and the ids that detectron2's catalog has for the first training set, if any."""
    name, family = next(iter(cfg.DATASETS.TRAIN), ""), find_family(cfg)
    if name not in MetadataCatalog:
        return [], []
    metadata, kind = MetadataCatalog.get(name), family.catalog_prefix if family else "thing"
    if not metadata.get(f"{kind}_classes") and metadata.get("json_file"):
        DatasetCatalog.get(name)  # A COCO file's classes are entered when it is first loaded.
    classes = list(metadata.get(f"{kind}_classes", ()))
    ids = list(metadata.get(f"{kind}_dataset_id_to_contiguous_id", ()))
    return classes, ids if len(ids) == len(classes) else list(range(len(classes)))


def card_for(cfg: Config, classes: list[str]) -> ModelCard:
    """For weights that come without a card. With no names at hand, classes are numbered."""
    key = family_of(cfg).classes_key
    listed, ids = registered_classes(cfg)
    if not classes and len(listed) == cfg.value(key):
        classes = listed
    outputs = cfg.value(key) if cfg.is_users(key) or not classes else len(classes)
    return card_with_outputs(cfg, classes, ids if classes == listed else [], outputs)


def card_with_outputs(
    cfg: Config, classes: Sequence[str], ids: Sequence, outputs: int
) -> ModelCard:
    """A card with a name and an id for each output, even if there are more outputs than classes."""
    spare = range(len(classes), outputs)
    names = [*classes, *(f"unused {index}" if classes else str(index) for index in spare)]
    # No data set has a negative id, so a spare output is never taken for one of its classes.
    all_ids = [*ids, *(-index for index in spare)] if ids else list(range(len(names)))
    return ModelCard(cfg, names, all_ids)
