# Where the automatic recipe starts for SOLO.
_BASE_: "../quick/solo.yaml"
MODEL:
  WEIGHTS: "hf://timm/vit_small_patch14_reg4_dinov2.lvd142m"
  BACKBONE:
    NAME: "build_timm_fpn_backbone"
  FPN:
    NORM: "GN"
  TIMM:
    NAME: "vit_small_patch14_reg4_dinov2"
    FREEZE_AT: 5
    TOKEN_DROPOUT: 0.1
    CACHE_GIB: 3.0
  SOLO:
    NUM_CONVS: 3
SOLVER:
  OPTIMIZER: "Muon"
  BASE_LR: 0.003
  BACKBONE_LR_FACTOR: 0.07
  CLIP_GLOBAL_NORM: 5.0
  WARMUP_ITERS: 30
