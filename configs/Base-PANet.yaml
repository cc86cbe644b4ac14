# The authors' model: ResNet-50 with frozen BN, then GN in the neck and the heads.
VERSION: 2
MODEL:
  META_ARCHITECTURE: "GeneralizedRCNN"
  WEIGHTS: "detectron2://ImageNetPretrained/MSRA/R-50.pkl"
  PIXEL_MEAN: [102.9801, 115.9465, 122.7717]
  MASK_ON: True
  BACKBONE:
    NAME: "build_resnet_pafpn_backbone"  # part 1: the bottom-up path
  RESNETS:
    OUT_FEATURES: ["res2", "res3", "res4", "res5"]
  FPN:
    IN_FEATURES: ["res2", "res3", "res4", "res5"]
    NORM: "GN"
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
  RPN:
    IN_FEATURES: ["p2", "p3", "p4", "p5", "p6"]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: "PANetROIHeads"  # part 2: adaptive feature pooling
    IN_FEATURES: ["p2", "p3", "p4", "p5"]
  ROI_BOX_HEAD:
    NAME: "FastRCNNConvFCHead"
    NUM_CONV: 4
    NUM_FC: 1
    NORM: "GN"
    POOLER_TYPE: "ROIAlign"  # the unaligned kind, as the authors use
    POOLER_RESOLUTION: 7
    POOLER_SAMPLING_RATIO: 2
  ROI_MASK_HEAD:
    NAME: "PANetMaskHead"  # part 3: fully-connected fusion
    NUM_CONV: 4
    NORM: "GN"
    POOLER_TYPE: "ROIAlign"
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 2
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
