# The matched baseline: it differs from panet_R_50_2x.yaml in PANet's three parts alone.
_BASE_: "panet_R_50_2x.yaml"
MODEL:
  BACKBONE:
    NAME: "build_resnet_fpn_backbone"
  ROI_HEADS:
    NAME: "StandardROIHeads"
  ROI_MASK_HEAD:
    NAME: "MaskRCNNConvUpsampleHead"
