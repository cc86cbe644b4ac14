_BASE_: "rcnn_alexnet.yaml"
MODEL:
  WEIGHTS: "hf://timm/vgg16.tv_in1k"
  CLASSIC_RCNN:
    NETWORK: "vgg16"
    WINDOWS_PER_BATCH: 24
    WARP:
      SIZE: 224
SOLVER:
  IMS_PER_BATCH: 12
