"""The convolution with a norm and an activation that the models are built from."""

from collections.abc import Callable
from typing import Any

from detectron2.layers import Conv2d, get_norm
from torch import nn

__all__ = ["conv_block"]


def conv_block(
    inputs: int,
    outputs: int,
    size: int,
    norm: Any = "",
    activation: Callable[[], nn.Module] | None = nn.ReLU,
    **options: Any,
) -> Conv2d:
    """Padded to keep the map's size. It has a bias only without a norm, unless ``options`` say."""
    options = {"bias": not norm, "padding": size // 2} | options
    layers = {"norm": get_norm(norm, outputs), "activation": activation and activation()}
    return Conv2d(inputs, outputs, size, **layers, **options)
