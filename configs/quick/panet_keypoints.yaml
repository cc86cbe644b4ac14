_BASE_: "panet_box.yaml"
MODEL:
  KEYPOINT_ON: True
  ROI_KEYPOINT_HEAD:
    CONV_DIMS: (128, 128, 128, 128)
    POOLER_SAMPLING_RATIO: 2
    LOSS_WEIGHT: 0.25  # It starts at 8, and would drown the boxes' losses.
SOLVER:
  MAX_ITER: 1000
