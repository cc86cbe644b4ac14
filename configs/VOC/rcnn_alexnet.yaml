# The paper's recipe, on torchvision's AlexNet. The paper's own is MODEL.CLASSIC_RCNN.NETWORK
# caffenet, whose ImageNet weights you must bring.
VERSION: 2
MODEL:
  META_ARCHITECTURE: "ClassicRCNN"
  WEIGHTS: "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  CLASSIC_RCNN:
    NETWORK: "alexnet"
DATASETS:
  TRAIN: ("datasets/VOC2007/ImageSets/Main/trainval.txt",)
  TEST: ("datasets/VOC2007/ImageSets/Main/test.txt",)
INPUT:
  FORMAT: "RGB"
  MIN_SIZE_TEST: 0
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
  ASPECT_RATIO_GROUPING: False
SOLVER:
  IMS_PER_BATCH: 32  # images that a batch's windows are drawn from
  BASE_LR: 0.01  # for the new classifier
  BACKBONE_LR_FACTOR: 0.1
  BIAS_LR_FACTOR: 2.0
  WEIGHT_DECAY: 0.0005
  WEIGHT_DECAY_BIAS: 0.0
  WARMUP_ITERS: 0
  STEPS: (20000, 40000, 60000)
  MAX_ITER: 70000
TEST:
  VOC_MAP: True
  DETECTIONS_PER_IMAGE: 2000
