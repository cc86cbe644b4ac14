# The full head, set up for fine-tuning on a small set with one GPU.
_BASE_: "../Base-STLNet.yaml"
MODEL:
  WEIGHTS: "hf://timm/resnet50.tv_in1k"
  BACKBONE:
    FREEZE_AT: 2
  RESNETS:
    DEPTH: 50
    NORM: "FrozenBN"
  SEM_SEG_HEAD:
    NORM: "BN"
INPUT:
  MIN_SIZE_TRAIN: (384, 768)
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 2048
  CROP:
    SIZE: [384, 384]
SOLVER:
  OPTIMIZER: "AdamW"
  IMS_PER_BATCH: 8
  BASE_LR: 0.0002
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 100
  MAX_ITER: 3000
  CHECKPOINT_PERIOD: 500
SEED: 0
