# Where the automatic recipe starts. It then fits backbone, widths, levels and schedule to the data.
_BASE_: "../quick/panet.yaml"
MODEL:
  WEIGHTS: "hf://timm/vit_small_patch14_reg4_dinov2.lvd142m"
  BACKBONE:
    NAME: "build_timm_pafpn_backbone"
  TIMM:
    NAME: "vit_small_patch14_reg4_dinov2"
    FREEZE_AT: 5
    TOKEN_DROPOUT: 0.1
    CACHE_GIB: 3.0
  RPN:
    IOU_THRESHOLDS: [0.3, 0.6]
    BATCH_SIZE_PER_IMAGE: 128
    POST_NMS_TOPK_TRAIN: 150
    POST_NMS_TOPK_TEST: 150
  ROI_HEADS:
    NAME: "PANetRefiningROIHeads"
    BATCH_SIZE_PER_IMAGE: 48
    POSITIVE_FRACTION: 0.5
  ROI_BOX_HEAD:
    NUM_CONV: 2
    BBOX_REG_LOSS_WEIGHT: 2.0
    CLS_AGNOSTIC_BBOX_REG: True
  ROI_MASK_HEAD:
    CLS_AGNOSTIC_MASK: True
  REFINING:
    MASKS_PER_IMAGE: 6
  PANET:  # Each part starts close to Mask R-CNN, and learns how far to leave it.
    BOTTOM_UP:
      RELU: False
      GATE: 0.3
    POOLING:
      SHARED: True
      GATE: 0.1
    MASK_FC:
      GAIN: 0.05
SOLVER:
  OPTIMIZER: "Muon"
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.1
  CLIP_GLOBAL_NORM: 5.0
  WARMUP_ITERS: 30
