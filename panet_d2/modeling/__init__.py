"""The model components. Importing this package enters them in detectron2's registries."""

from .backbone.pafpn import PAFPN, build_resnet_pafpn_backbone
from .panet.anchors import PANetRoundedAnchorGenerator
from .panet.box_head import PANetBoxHead
from .panet.mask_head import PANetMaskHead
from .panet.roi_heads import PANetCascadeROIHeads, PANetROIHeads, add_adaptive_pooling

__all__ = [
    "PAFPN",
    "PANetBoxHead",
    "PANetCascadeROIHeads",
    "PANetMaskHead",
    "PANetROIHeads",
    "PANetRoundedAnchorGenerator",
    "add_adaptive_pooling",
    "build_resnet_pafpn_backbone",
]
