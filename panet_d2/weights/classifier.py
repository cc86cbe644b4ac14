"""Whole ImageNet classifiers, which classic R-CNN starts from."""

import dataclasses
import re

from .checkpoint import Checkpoint, read_checkpoint
from .timm import HUB_PREFIX, hub_file

__all__ = ["read_classifier"]

_LAST_LAYER = re.compile(r"(fc|head|head\.fc|head_dist|classifier|classifier\.6)\.(weight|bias)")
# timm's VGG-16 has torchvision's fc layers as convolutions.
_VGG = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3"}


def read_classifier(name: str) -> Checkpoint:
    """Our own checkpoint as it is; else a classifier's weights, less its last layer."""
    path = str(hub_file(name, "model.safetensors")) if name.startswith(HUB_PREFIX) else name
    checkpoint = read_checkpoint(path, convert=False)
    if checkpoint.card:
        return checkpoint
    weights = {}
    for key, tensor in checkpoint.weights.items():
        layer, _, kind = key.rpartition(".")
        if layer in _VGG:
            weights[f"{_VGG[layer]}.{kind}"] = tensor.reshape(len(tensor), -1).squeeze(1)
        elif not _LAST_LAYER.fullmatch(key):
            weights[key] = tensor
    prefix = (
        "backbone."
        if "classifier.0.weight" in weights or "classifier.4.weight" in weights
        else "backbone.model."
    )
    weights = {prefix + key: tensor for key, tensor in weights.items()}
    return dataclasses.replace(
        checkpoint, path=name, weights=weights, author="timm" * (path != name)
    )
