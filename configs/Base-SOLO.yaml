# The published model. Set MODEL.BACKBONE.NAME to build_resnet_pafpn_backbone for PANet's neck.
VERSION: 2
MODEL:
  META_ARCHITECTURE: "SOLO"
  WEIGHTS: "hf://timm/resnet50.tv_in1k"
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  MASK_ON: True
  BACKBONE:
    NAME: "build_resnet_fpn_backbone"
  RESNETS:
    STRIDE_IN_1X1: False
    OUT_FEATURES: ["res2", "res3", "res4", "res5"]
  FPN:
    IN_FEATURES: ["res2", "res3", "res4", "res5"]
INPUT:
  FORMAT: "RGB"
  MASK_FORMAT: "bitmask"
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
SOLVER:
  CLIP_GLOBAL_NORM: 35.0
