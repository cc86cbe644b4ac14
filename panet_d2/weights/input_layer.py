"""A pretrained first layer for images with another number of channels."""

import torch
from torch import Tensor

__all__ = ["with_input_channels"]


def with_input_channels(weight: Tensor, count: int) -> Tensor:
    """(out, C, H, W) to (out, count, H, W). The kernels repeat, and a grey image gives the same."""
    repeated = weight[:, torch.arange(count) % weight.shape[1]]
    return repeated + (weight.sum(1, keepdim=True) - repeated.sum(1, keepdim=True)) / count
