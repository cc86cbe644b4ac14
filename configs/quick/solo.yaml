# A narrow SOLO with the backbone and the image sizes of quick/panet.
_BASE_: "../custom/solo_R_50.yaml"
MODEL:
  WEIGHTS: "hf://timm/resnet18.tv_in1k"
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
  FPN:
    OUT_CHANNELS: 64
  SOLO:
    CONV_DIM: 64
    NUM_CONVS: 4
    KERNEL_DIM: 64
    MASK_FEATURE_DIM: 64
INPUT:
  MIN_SIZE_TRAIN: (256, 352)
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 512
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.004  # A cell's own output weights see few examples, so they need long strides.
  BACKBONE_LR_FACTOR: 0.025
  WARMUP_ITERS: 50
  MAX_ITER: 1000
  CHECKPOINT_PERIOD: 200
