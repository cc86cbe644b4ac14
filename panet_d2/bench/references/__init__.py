"""The direct forms that the fast ones are tested and timed against."""

from torch import nn

from ...modeling.rcnn.meta_arch import ClassicRCNN
from ...modeling.solo.heads import DecoupledHead, DynamicHead, VanillaHead
from ...modeling.stlnet.texture import PyramidTexture, TextureEnhancement
from .solo import DenseDecoupledHead, DenseDynamicHead, DenseVanillaHead
from .stlnet import DirectPyramidTexture, DirectTextureEnhancement

__all__ = ["use_direct_form"]

_DIRECT: dict[type, type] = {
    VanillaHead: DenseVanillaHead,
    DecoupledHead: DenseDecoupledHead,
    DynamicHead: DenseDynamicHead,
    TextureEnhancement: DirectTextureEnhancement,
    PyramidTexture: DirectPyramidTexture,
}


def use_direct_form(model: nn.Module) -> nn.Module:
    """In place: all of SOLO's masks, STLNet without shortcuts, R-CNN a window at a time."""
    for module in model.modules():
        module.__class__ = _DIRECT.get(type(module), type(module))
        if isinstance(module, ClassicRCNN):
            module.windows_at_once = 1
    return model
