"""The model components. Importing this package enters them in detectron2's registries."""

from .backbone.pafpn import PAFPN
from .backbone.timm import TimmBackbone
from .panet.anchors import PANetRoundedAnchorGenerator
from .panet.box_head import PANetBoxHead
from .panet.mask_head import PANetMaskHead
from .panet.roi_heads import PANetCascadeROIHeads, PANetROIHeads, add_adaptive_pooling
from .upgrade import upgrade_config, upgrade_model

__all__ = [
    "PAFPN",
    "PANetBoxHead",
    "PANetCascadeROIHeads",
    "PANetMaskHead",
    "PANetROIHeads",
    "PANetRoundedAnchorGenerator",
    "TimmBackbone",
    "add_adaptive_pooling",
    "upgrade_config",
    "upgrade_model",
]
