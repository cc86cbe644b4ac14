# Mapillary Vistas' 37 instance classes. Needs datasets/mapillary_vistas, as it is downloaded.
_BASE_: "../Base-PANet.yaml"
MODEL:
  ANCHOR_GENERATOR:
    # Seven sizes on five levels. The RPN needs as many on each, so neighbouring levels share some.
    SIZES: [[8, 16, 32], [16, 32, 64], [32, 64, 128], [64, 128, 256], [128, 256, 512]]
    ASPECT_RATIOS: [[0.2, 0.5, 1.0, 2.0, 5.0]]
  ROI_HEADS:
    NUM_CLASSES: 37
DATASETS:
  TRAIN: ("datasets/mapillary_vistas/training",)
  TEST: ("datasets/mapillary_vistas/validation",)
INPUT:
  MASK_FORMAT: "bitmask"
  MIN_SIZE_TRAIN: (600, 2000)
  MIN_SIZE_TRAIN_SAMPLING: "range"
  MAX_SIZE_TRAIN: 2400
  MIN_SIZE_TEST: 2000
  MAX_SIZE_TEST: 2400
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
  STEPS: (60000,)
  MAX_ITER: 80000
