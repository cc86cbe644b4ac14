# Small windows and fewer proposals, for two CPU cores.
_BASE_: "../custom/rcnn_R_50.yaml"
MODEL:
  WEIGHTS: "hf://timm/resnet18.tv_in1k"
  CLASSIC_RCNN:
    NETWORK: "resnet18"
    WINDOWS_PER_BATCH: 64
    PROPOSALS:
      TOPK: 300
      MAX_SIDE: 320
    WARP:
      SIZE: 64
      CONTEXT: 5
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  MAX_ITER: 300
