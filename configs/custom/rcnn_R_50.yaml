# Classic R-CNN on ResNet-50, for a small set and one GPU. It needs the `rcnn` extra.
_BASE_: "../VOC/rcnn_alexnet.yaml"
MODEL:
  WEIGHTS: "hf://timm/resnet50.tv_in1k"
  CLASSIC_RCNN:
    NETWORK: "resnet50"
    WARP:
      SIZE: 224
DATASETS:
  TRAIN: ()
  TEST: ()
SOLVER:
  IMS_PER_BATCH: 16
  LR_SCHEDULER_NAME: "WarmupCosineLR"
  STEPS: ()
  WARMUP_ITERS: 20
  MAX_ITER: 2000
  CHECKPOINT_PERIOD: 200
TEST:
  DETECTIONS_PER_IMAGE: 100
SEED: 0
