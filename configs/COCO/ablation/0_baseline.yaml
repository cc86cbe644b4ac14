# The paper's ablation adds one thing at a time. It starts from Mask R-CNN at a single scale.
_BASE_: "../mask_rcnn_R_50_2x.yaml"
MODEL:
  FPN:
    NORM: ""
  ROI_BOX_HEAD:
    NAME: "PANetBoxHead"
    NUM_CONV: 0
    NUM_FC: 2
    NORM: ""
  ROI_MASK_HEAD:
    NORM: ""
INPUT:
  MIN_SIZE_TRAIN: (800,)
SOLVER:
  STEPS: (120000,)
  MAX_ITER: 160000
