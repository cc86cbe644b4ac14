# The authors' released model and recipe.
_BASE_: "../Base-PANet.yaml"
DATASETS:
  TRAIN: ("coco_2017_train",)
  TEST: ("coco_2017_val",)
INPUT:
  MIN_SIZE_TRAIN: (1200, 1200, 1000, 800, 600, 400)
  MAX_SIZE_TRAIN: 1400
  MIN_SIZE_TEST: 1000
  MAX_SIZE_TEST: 1400
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
  STEPS: (120000, 160000)
  MAX_ITER: 180000
