"""The model components. Importing this package enters them in detectron2's registries."""

from importlib import import_module
from pkgutil import iter_modules

from .backbone.dilated import DilatedResNet
from .backbone.pafpn import PAFPN
from .backbone.timm import TimmBackbone
from .backbone.vit import ViTBackbone
from .panet.anchors import PANetRoundedAnchorGenerator
from .panet.box_head import PANetBoxHead
from .panet.mask_head import PANetMaskHead
from .panet.refining import RefiningROIHeads
from .panet.roi_heads import (
    PANetCascadeROIHeads,
    PANetRefiningROIHeads,
    PANetROIHeads,
    add_adaptive_pooling,
)
from .rcnn.meta_arch import ClassicRCNN
from .solo.meta_arch import SOLO, DecoupledSOLO, PANetSOLOv2
from .stlnet.head import STLNetHead
from .stlnet.texture import TextureBranch
from .upgrade import upgrade_config, upgrade_model

for _folder in iter_modules(__path__):
    if _folder.ispkg and _folder.name != "backbone":
        import_module(f".{_folder.name}.family", __name__)

__all__ = [
    "PAFPN",
    "SOLO",
    "ClassicRCNN",
    "DecoupledSOLO",
    "DilatedResNet",
    "PANetBoxHead",
    "PANetCascadeROIHeads",
    "PANetMaskHead",
    "PANetROIHeads",
    "PANetRefiningROIHeads",
    "PANetRoundedAnchorGenerator",
    "PANetSOLOv2",
    "RefiningROIHeads",
    "STLNetHead",
    "TextureBranch",
    "TimmBackbone",
    "ViTBackbone",
    "add_adaptive_pooling",
    "upgrade_config",
    "upgrade_model",
]
