# The network of the authors' code. They released no recipe, so the solver is DeepLab's usual one.
VERSION: 2
MODEL:
  META_ARCHITECTURE: "SemanticSegmentor"
  WEIGHTS: "hf://timm/resnet101.tv_in1k"
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: "build_dilated_resnet_backbone"
    FREEZE_AT: 0
  RESNETS:
    DEPTH: 101
    NORM: "SyncBN"
    STRIDE_IN_1X1: False
    OUT_FEATURES: ["res2", "res3", "res4", "res5"]
  SEM_SEG_HEAD:
    NAME: "STLNetHead"
    CONVS_DIM: 256
    NORM: "SyncBN"
INPUT:
  FORMAT: "RGB"
  MIN_SIZE_TRAIN_SAMPLING: "range"
  CROP:
    ENABLED: True
    TYPE: "absolute"
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
  ASPECT_RATIO_GROUPING: False
SOLVER:
  BASE_LR: 0.01
  LR_SCHEDULER_NAME: "WarmupPolyLR"
  WARMUP_ITERS: 0
