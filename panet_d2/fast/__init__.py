"""The fast path for any detectron2 model, and the plain path that it is checked against."""

import functools

import torch
from detectron2.layers import ROIAlign
from torch import nn

from ..layers.level_fusion import LevelFusion
from ..layers.roi_align import FastROIAlign
from ..layers.stand_ins import STOCK_TYPES, stock_type
from . import backbone, heads, layers, rpn

__all__ = ["accelerate", "use_plain_path"]

_REPLACEMENTS = (
    {ROIAlign: FastROIAlign}
    | backbone.REPLACEMENTS
    | layers.REPLACEMENTS
    | heads.REPLACEMENTS
    | rpn.REPLACEMENTS
)
STOCK_TYPES.update({faster: stock for stock, faster in _REPLACEMENTS.items()})


def accelerate(model: nn.Module, *, compile: bool = False) -> nn.Module:
    """Make a detectron2 model faster, in place, for inference and training. Returns the model.

    Stock modules become instances of subclasses; a user's own subclasses are left alone. Weights,
    their names and, beyond rounding, results stay as they were. Call it before wrapping in DDP.

    Args:
        compile: also run the backbone and neck through ``torch.compile``.
    """
    # Children first: a fast block needs fast convolutions.
    for module in reversed(list(model.modules())):
        faster = _REPLACEMENTS.get(type(module))
        if faster and backbone.can_replace(module):
            module.__class__ = faster
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    vars(model)["accelerate_again"] = functools.partial(accelerate, compile=compile)
    if compile:
        # In place, since a compiled wrapper would rename the checkpoint's keys.
        model.get_submodule("backbone").compile(dynamic=True)
    return model


def use_plain_path(model: nn.Module) -> nn.Module:
    """Put a model on stock modules and torchvision's ROIAlign, as the authors' code runs."""
    vars(model).pop("accelerate_again", None)
    for module in model.modules():
        module.__class__ = stock_type(module)
        if isinstance(module, LevelFusion):
            module.plain = True
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.clone(memory_format=torch.contiguous_format)
    return model
