# Needs datasets/cityscapes, with leftImg8bit and gtFine as they are downloaded.
_BASE_: "../Base-PANet.yaml"
MODEL:
  ROI_HEADS:
    NUM_CLASSES: 8
DATASETS:
  TRAIN: ("cityscapes_fine_instance_seg_train",)
  TEST: ("cityscapes_fine_instance_seg_val",)
INPUT:
  MIN_SIZE_TRAIN: (800, 1024)
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 2048
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.01
  STEPS: (18000,)
  MAX_ITER: 24000
