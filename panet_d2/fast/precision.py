"""The floating-point precision of a forward pass."""

import torch
from detectron2.config import CfgNode

from ..choices import one_of

__all__ = ["autocast"]

_PRECISIONS = ("auto", "float32", "bfloat16", "float16")


def autocast(cfg: CfgNode, *, training: bool) -> torch.autocast:
    """The context for a forward pass at ``SPEED.PRECISION``."""
    precision = one_of("SPEED.PRECISION", cfg.SPEED.PRECISION, _PRECISIONS)
    device = torch.device(cfg.MODEL.DEVICE).type
    if precision == "auto":
        mixed = training and (device == "cuda" or cfg.SOLVER.AMP.ENABLED)
        older_gpu = device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "float32" if not mixed else "float16" if older_gpu else "bfloat16"
    if precision == "float32":
        return torch.autocast(device, enabled=False)
    return torch.autocast(device, getattr(torch, precision))
