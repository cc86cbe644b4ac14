# Needs datasets/cityscapes, after CITYSCAPES_DATASET=datasets/cityscapes csCreateTrainIdLabelImgs.
_BASE_: "../Base-STLNet.yaml"
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 19
DATASETS:
  TRAIN: ("cityscapes_fine_sem_seg_train",)
  TEST: ("cityscapes_fine_sem_seg_val",)
INPUT:
  MIN_SIZE_TRAIN: (512, 2048)
  MAX_SIZE_TRAIN: 4096
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 2048
  CROP:
    SIZE: [769, 769]
SOLVER:
  IMS_PER_BATCH: 8
  MAX_ITER: 40000
