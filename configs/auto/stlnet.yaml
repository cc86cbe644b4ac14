# Where the automatic recipe starts for STLNet. Texture is at stride 8, and context at 16.
_BASE_: "../quick/stlnet.yaml"
MODEL:
  WEIGHTS: "hf://timm/vit_small_patch14_reg4_dinov2.lvd142m"
  BACKBONE:
    NAME: "build_timm_backbone"
  TIMM:
    NAME: "vit_small_patch14_reg4_dinov2"
    FREEZE_AT: 5
    TOKEN_DROPOUT: 0.1
    CACHE_GIB: 3.0
  STLNET:
    CONTEXT_FEATURE: "res4"
    AUXILIARY_FEATURE: "res3"
    DILATIONS: (1, 3, 6)
SOLVER:
  OPTIMIZER: "Muon"
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.1
  CLIP_GLOBAL_NORM: 5.0
  WARMUP_ITERS: 30
  MAX_ITER: 1000
