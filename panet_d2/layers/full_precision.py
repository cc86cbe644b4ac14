"""Stepping out of mixed precision."""

import torch

__all__ = ["full_precision"]


def full_precision(device: torch.device) -> torch.autocast:
    """A context in which operators keep the types of their inputs."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)
