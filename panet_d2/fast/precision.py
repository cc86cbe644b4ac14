"""The floating-point precision of a forward pass."""

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..choices import one_of
from ..config import on_gpu

__all__ = ["TRUNK_ONLY", "HalfTrunk", "autocast", "compute_dtype"]

TRUNK_ONLY = "bfloat16-trunk"
_PRECISIONS = ("auto", "float32", "bfloat16", "float16", TRUNK_ONLY)


def compute_dtype(cfg: CfgNode, *, training: bool) -> torch.dtype:
    """What ``SPEED.PRECISION`` means on this device."""
    precision = one_of("SPEED.PRECISION", cfg.SPEED.PRECISION, _PRECISIONS)
    if precision == TRUNK_ONLY:
        return torch.float32
    if precision != "auto":
        return getattr(torch, precision)
    if not on_gpu(cfg):
        return torch.bfloat16 if training and cfg.SOLVER.AMP.ENABLED else torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16 if training or cfg.SPEED.ACCELERATE else torch.float32
    # float16 can overflow. Training's scaler notices that, but inference would just find nothing.
    return torch.float16 if training else torch.float32


def autocast(cfg: CfgNode, *, training: bool) -> torch.autocast:
    """The context for a forward pass at ``SPEED.PRECISION``."""
    device, dtype = torch.device(cfg.MODEL.DEVICE).type, compute_dtype(cfg, training=training)
    if dtype == torch.float32:
        return torch.autocast(device, enabled=False)
    return torch.autocast(device, dtype)


class HalfTrunk:
    """Takes the place of the ``forward`` of the network under a neck, to predict in bfloat16.

    On a CPU that is where bfloat16 gains. The neck and the heads have faster ways in float32.
    """

    def __init__(self, trunk: nn.Module) -> None:
        self.trunk = trunk

    def __call__(self, x: Tensor) -> dict[str, Tensor]:
        if self.trunk.training or torch.jit.is_tracing():
            return type(self.trunk).forward(self.trunk, x)
        with torch.autocast(x.device.type, torch.bfloat16):
            maps = type(self.trunk).forward(self.trunk, x)
        return {name: level.float() for name, level in maps.items()}
