# Needs datasets/ADEChallengeData2016, after detectron2's datasets/prepare_ade20k_sem_seg.py.
_BASE_: "../Base-STLNet.yaml"
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 150
DATASETS:
  TRAIN: ("ade20k_sem_seg_train",)
  TEST: ("ade20k_sem_seg_val",)
INPUT:
  MIN_SIZE_TRAIN: (256, 1024)
  MAX_SIZE_TRAIN: 4096
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 2048
  CROP:
    SIZE: [513, 513]
SOLVER:
  IMS_PER_BATCH: 16
  MAX_ITER: 150000
