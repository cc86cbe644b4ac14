"""What timm's name for an architecture tells, and its weights do not."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..files import read_json

__all__ = ["as_timm_backbone", "is_plain_resnet", "stated_architecture"]

_HUB_FILES = ("model.safetensors", "pytorch_model.bin")
_PLAIN_LAYERS = (nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm, nn.ReLU, nn.MaxPool2d, nn.Identity)


def is_plain_resnet(architecture: str) -> bool:
    """For weights with a plain ResNet's keys: whether detectron2's ResNet computes the same.

    The blur of ``resnetblur50`` and the pooling of ``resnetaa50`` have no weights to show them.
    """
    import timm

    if not timm.is_model(architecture):  # Another tool's name, which says nothing more.
        return True
    with torch.device("meta"):
        model = timm.create_model(architecture)
    return all(
        isinstance(layer, _PLAIN_LAYERS)
        for name, layer in model.named_modules()
        if not (list(layer.children()) or name.startswith(("global_pool", "fc")))
    )


def stated_architecture(path: Path, content: dict[str, Any]) -> str:
    """The name in a checkpoint of timm's training script, or beside a copy of a hub file."""
    card = path.with_name("config.json")
    if path.name in _HUB_FILES and card.is_file():
        return str(read_json(card).get("architecture", ""))
    return str(content.get("arch", ""))


def as_timm_backbone(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A ResNet's weights under keys that only ``TimmBackbone`` has, less the classifier."""
    return {f"bottom_up.model.{k}": v for k, v in state.items() if not k.startswith("fc.")}
