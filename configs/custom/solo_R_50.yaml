# The full model, set up for fine-tuning on a small set with one GPU.
_BASE_: "../Base-SOLO.yaml"
MODEL:
  SOLO:
    FIT_TO_DATA: True
INPUT:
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
SEED: 0
