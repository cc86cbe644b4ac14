"""The fast path for any detectron2 model, and the plain path that it is checked against."""

import functools
import logging
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ROIAlign
from torch import nn

from ..config import Config, on_gpu
from ..layers.level_fusion import LevelFusion
from ..layers.roi_align import FastROIAlign
from ..layers.stand_ins import STOCK_TYPES, stock_type
from . import backbone, heads, layers, rcnn, rpn
from .compiling import CompiledForward, pays_to_compile
from .graphs import Graphs
from .precision import TRUNK_ONLY, HalfTrunk

__all__ = [
    "accelerate",
    "apply_speed_settings",
    "compile_if_it_pays",
    "compile_model",
    "use_plain_path",
]

logger = logging.getLogger(__name__)
_REPLACEMENTS = (
    backbone.REPLACEMENTS
    | layers.REPLACEMENTS
    | heads.REPLACEMENTS
    | rpn.REPLACEMENTS
    | rcnn.REPLACEMENTS
)
STOCK_TYPES.update({faster: stock for stock, faster in _REPLACEMENTS.items()})
STOCK_TYPES.update(dict.fromkeys((FastROIAlign, layers.KernelROIAlign), ROIAlign))


def accelerate(
    model: nn.Module, *, compile: bool = False, kernels: bool = True, cuda_graphs: bool = False
) -> nn.Module:
    """Make a detectron2 model faster, in place, for inference and training. Returns the model.

    Stock modules become instances of subclasses; a user's own subclasses are left alone. Weights,
    their names and, beyond rounding, results stay as they were. Call it once the model is on its
    device, and before wrapping it in DDP.

    Args:
        compile: also :func:`compile_model`.
        kernels: use the Triton kernels on a GPU.
        cuda_graphs: replay a Faster or Mask R-CNN's inference as CUDA graphs.
    """
    module: Any
    # Children first: a fast block needs fast convolutions.
    for module in reversed(list(model.modules())):
        faster = _REPLACEMENTS.get(type(module))
        if faster and backbone.can_replace(module):
            module.__class__ = faster
        if type(module) in STOCK_TYPES and hasattr(module, "use_kernels"):
            module.use_kernels = kernels
        if isinstance(module, LevelFusion):
            module.plain = False
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    if cuda_graphs:
        if not (isinstance(model, rcnn.FastGeneralizedRCNN) and rcnn.can_pad(model)):
            raise ValueError(
                "SPEED.CUDA_GRAPHS needs a Faster or Mask R-CNN with standard or refining ROI "
                "heads, with or without PANet, and no keypoints or BatchNorm in them"
            )
        model.graphs = Graphs()
    vars(model)["accelerate_again"] = functools.partial(
        accelerate, compile=compile, kernels=kernels, cuda_graphs=cuda_graphs
    )
    return compile_model(model) if compile else model


def compile_model(model: Any) -> Any:
    """Have ``torch.compile`` build an accelerated model on its first use, in place. Returns it.

    A model that takes the padded passes is compiled whole; any other, its backbone and neck.
    """
    if isinstance(model, rcnn.FastGeneralizedRCNN) and model.pads():
        if model.compiled_detect is None:
            model.compile_passes()
    elif isinstance(trunk := getattr(model, "backbone", None), nn.Module):
        vars(trunk).setdefault("forward", CompiledForward(trunk))
    return model


def compile_if_it_pays(model: nn.Module, cfg: Config, *, steps: int = 0, images: int = 0) -> None:
    """For a job of this many training steps, or images to predict, unless the user has chosen."""
    is_open = cfg.SPEED.ACCELERATE and not cfg.is_users("SPEED.COMPILE")
    if is_open and pays_to_compile(cfg.MODEL.DEVICE, steps=steps, images=images):
        logger.info("The job is long enough to compile the model, which takes a few minutes")
        compile_model(model)


def use_plain_path(model: nn.Module) -> nn.Module:
    """Put a model on stock modules and torchvision's ROIAlign, as the authors' code runs."""
    vars(model).pop("accelerate_again", None)
    for module in model.modules():
        module.__class__ = stock_type(module)
        if isinstance(vars(module).get("forward"), CompiledForward):
            del module.forward
        if isinstance(module, LevelFusion):
            module.plain = True
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.clone(memory_format=torch.contiguous_format)
    return model


def apply_speed_settings(model: nn.Module, cfg: CfgNode) -> nn.Module:
    """Put a built model on the path that ``cfg.SPEED`` asks for."""
    speed = cfg.SPEED
    if speed.PRECISION == TRUNK_ONLY:
        trunk = getattr(getattr(model, "backbone", None), "bottom_up", None)
        if trunk is None:
            raise ValueError(f"SPEED.PRECISION {TRUNK_ONLY} needs a backbone with a neck on it")
        trunk.forward = HalfTrunk(trunk)
    if not speed.ACCELERATE:
        return use_plain_path(model)
    graphs = speed.CUDA_GRAPHS and on_gpu(cfg)  # A checkpoint's config also opens on a CPU.
    return accelerate(model, compile=speed.COMPILE, kernels=speed.KERNELS, cuda_graphs=graphs)
