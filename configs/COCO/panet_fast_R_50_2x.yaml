# quick/panet_fast's savings at COCO's scale. Its cost is measured; its accuracy is not.
_BASE_: "panet_R_50_2x.yaml"
MODEL:
  FPN:
    OUT_CHANNELS: 128
  RPN:
    POST_NMS_TOPK_TEST: 400
  ROI_BOX_HEAD:
    NUM_CONV: 2
    CONV_DIM: 128
  ROI_MASK_HEAD:
    CONV_DIM: 128
  PANET:
    MASK_FC:
      CONV_DIMS: (128, 64)
INPUT:
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
