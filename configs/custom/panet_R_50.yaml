# The full model, set up for fine-tuning on a small set with one GPU.
_BASE_: "../Base-PANet.yaml"
MODEL:
  WEIGHTS: "hf://timm/resnet50.tv_in1k"
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    STRIDE_IN_1X1: False
  ROI_BOX_HEAD:
    POOLER_TYPE: "ROIAlignV2"
  ROI_MASK_HEAD:
    POOLER_TYPE: "ROIAlignV2"
  PANET:
    POOLING:
      COARSE_GAIN: 0.1  # Untrained coarse levels would drown the finest in the max.
    MASK_FC:
      RELU: False  # As in the paper. With it, a short run learns the masks of large objects slowly.
INPUT:
  FORMAT: "RGB"
  MASK_FORMAT: "bitmask"
  MIN_SIZE_TRAIN: (640, 800)
  MIN_SIZE_TRAIN_SAMPLING: "range"
SOLVER:
  OPTIMIZER: "AdamW"
  IMS_PER_BATCH: 4
  BASE_LR: 0.0005
  BACKBONE_LR_FACTOR: 0.1  # At the full rate it forgets ImageNet before the heads have learned.
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: "WarmupCosineLR"
  WARMUP_ITERS: 100
  MAX_ITER: 3000
  CHECKPOINT_PERIOD: 500
TEST:
  MASK_NMS_THRESH: 0.1  # Box NMS leaves duplicates that would be counted.
SEED: 0
