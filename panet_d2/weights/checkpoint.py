"""The checkpoint file: reading any kind without running its code, and writing ours."""

import functools
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from torch import Tensor

from ..compat import quiet_iopath
from ..config import Config, dump_config, parse_config
from ..files import atomic_write, read_text
from .architectures import as_timm_backbone, is_plain_resnet, stated_architecture
from .hub import hub_checkpoint
from .mask_rcnn import convert_torchvision, is_torchvision_detector
from .official_panet import convert_official, is_official
from .published import PUBLISHED
from .timm import HUB_PREFIX, convert_resnet, is_torchvision_resnet
from .unpickling import HoldsCode, read_plain_data

__all__ = [
    "FORMAT_VERSION",
    "Checkpoint",
    "ModelCard",
    "last_checkpoint",
    "read_checkpoint",
    "write_checkpoint",
]

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2


@dataclass
class ModelCard:
    """What a checkpoint needs, besides weights, to predict by itself."""

    cfg: Config
    classes: list[str]
    category_ids: list[Any]  # the training data's own id for each class
    keypoint_names: list[str] = field(default_factory=list)
    data: dict[str, Any] | None = None  # digests of the run's images and labels; not in format 1
    # For each class, the score from which a detection counts. Empty until validation has chosen.
    thresholds: list[float] = field(default_factory=list)


@dataclass
class Checkpoint:
    path: str
    weights: dict[str, Tensor]
    card: ModelCard | None = None  # only in our own files
    training: dict[str, Any] | None = None  # what resuming needs
    author: str = ""
    short_keys: bool = False  # keys are suffixes of the model's, as in ImageNet files


def read_checkpoint(name: str | Path, *, convert: bool = True) -> Checkpoint:
    """Read a file, a run folder, ``coco``, a URL, a ``detectron2://`` path or a hub name.

    ``convert`` gives the keys of the authors' and torchvision's files detectron2's names.
    """
    name = str(name)
    # For these, the name says more than the path of its copy, such as what timm's weights expect.
    keeps_name = "://" in name and not _is_hub_model(name)
    path = _fetch(name) if keeps_name else str(find_checkpoint(name))
    try:
        content = read_plain_data(path)
        state = content.get("model", content.get("state_dict", content))
        weights = {
            key.removeprefix("module."): torch.as_tensor(value)
            for key, value in state.items()
            if isinstance(value, Tensor)
            or (isinstance(value, np.ndarray) and value.dtype.kind in "fiub")
        }
    except HoldsCode as error:
        raise ValueError(
            f"{name} holds more than weights ({error}), so loading it could run code. If you trust "
            "it, load it yourself and save its state dict alone"
        ) from error
    except Exception as error:  # A damaged file can make a loader raise almost anything.
        raise ValueError(f"{name} is not a checkpoint, or is damaged: {error}") from error
    if not weights:
        raise ValueError(f"{name} holds no weights")
    if broken := [key for key, tensor in weights.items() if not _finite(tensor)]:
        raise ValueError(f"{name} has NaN or infinite weights in {', '.join(broken[:5])}")
    if convert and is_official(weights):
        return Checkpoint(name, convert_official(weights), author="PANet")
    if convert and is_torchvision_detector(weights):
        converted = convert_torchvision(weights, content.get("args"))
        return Checkpoint(name, converted, author="torchvision")
    if convert and is_torchvision_resnet(weights):
        architecture = stated_architecture(Path(path), content)
        if architecture and not is_plain_resnet(architecture):
            return Checkpoint(name, as_timm_backbone(weights), author="timm", short_keys=True)
        return Checkpoint(name, convert_resnet(weights), author="torchvision", short_keys=True)
    return Checkpoint(
        name if keeps_name else path,
        weights,
        _read_card(content["panet_d2"], name) if "panet_d2" in content else None,
        content.get("training"),
        content.get("__author__", ""),
        bool(content.get("matching_heuristics")),
    )


def _is_hub_model(name: str) -> bool:
    return name.startswith(HUB_PREFIX) and not name.startswith(f"{HUB_PREFIX}timm/")


def _fetch(name: str) -> str:
    try:
        quiet_iopath()
        return PathManager.get_local_path(name)
    except OSError as error:
        raise ValueError(
            f"Cannot fetch {name} ({error}); set MODEL.WEIGHTS to a local file, or to a hub "
            f"name such as {HUB_PREFIX}timm/resnet50.tv_in1k"
        ) from error


def _finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool(tensor.sum(dtype=torch.float32).isfinite())


def _read_card(entry: dict[str, Any], name: str) -> ModelCard:
    try:
        if entry["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{name} has format version {entry['format_version']}, and this panet_d2 reads up "
                f"to {FORMAT_VERSION}; upgrade it"
            )
        cfg = parse_config(entry["config"], f"The config in {name}")
        names = entry["classes"], entry["category_ids"], entry["keypoint_names"]
        return ModelCard(
            cfg, *names, data=entry.get("data"), thresholds=entry.get("thresholds", [])
        )
    except (LookupError, TypeError) as error:
        raise ValueError(f"{name} has a damaged description of its model: {error!r}") from error


def write_checkpoint(
    path: Path,
    weights: dict[str, Tensor],
    card: ModelCard,
    training: dict[str, Any] | None = None,
    others: dict[str, Any] | None = None,
) -> None:
    """Write a file that the stock ``DetectionCheckpointer`` also loads.

    Args:
        others: further entries, beside the weights.
    """
    content: dict[str, Any] = {
        "model": {key: tensor.cpu().contiguous() for key, tensor in weights.items()},
        "panet_d2": {
            "format_version": FORMAT_VERSION,
            "config": dump_config(card.cfg),
            "classes": card.classes,
            "category_ids": card.category_ids,
            "keypoint_names": card.keypoint_names,
            "data": card.data,
            "thresholds": card.thresholds,
        },
    }
    if not all(map(_finite, content["model"].values())):
        raise FloatingPointError("The weights are no longer finite")
    if training:
        content |= {"training": training, "iteration": training["steps_done"] - 1}
    try:
        with atomic_write(path) as file:
            torch.save(content | (others or {}), file)
    except RuntimeError as error:  # How torch reports a full disk.
        raise OSError(f"Cannot write {path}; is the disk full? ({error})") from error


def last_checkpoint(folder: Path) -> Path | None:
    """The newest checkpoint of a run folder, from detectron2's ``last_checkpoint`` file."""
    pointer = folder / "last_checkpoint"
    return folder / read_text(pointer).strip() if pointer.is_file() else None


def find_checkpoint(name: str | Path) -> Path:
    """The file for a path, a published model's name or ``hf://owner/name``, fetched if need be.

    A file stands for itself; a run folder for its best checkpoint, or else its newest.
    """
    if _is_hub_model(str(name)):
        return hub_checkpoint(str(name))
    path, published = Path(name), PUBLISHED.get(str(name))
    for found in (path, path / "model_best.pth", last_checkpoint(path), path / "model_final.pth"):
        if found and found.is_file():
            if published:
                message = "%s is taken to mean your own %s. For the published model, name %s"
                _say_once(logging.WARNING, message % (name, found.absolute(), published.url))
            return found
    if not published:
        raise ValueError(
            f"{path} holds no checkpoint" if path.is_dir() else f"No such checkpoint: {path}"
        )
    beside = f". The folder {path.absolute()} holds no checkpoint" if path.is_dir() else ""
    _say_once(logging.INFO, f"{name} is {published.credit}{beside}")
    return published.fetch()


@functools.cache
def _say_once(level: int, message: str) -> None:
    """One command may read its checkpoint several times."""
    logger.log(level, "%s", message)
