# A cheap PANet to set against quick/mask_rcnn: smaller images, fewer regions, lighter heads.
_BASE_: "panet.yaml"
MODEL:
  RPN:
    PRE_NMS_TOPK_TEST: 300
    POST_NMS_TOPK_TEST: 120
  ROI_BOX_HEAD:
    NUM_CONV: 1
  ROI_MASK_HEAD:
    NUM_CONV: 3
    CONV_DIM: 32
  PANET:
    MASK_FC:
      CONV_DIMS: (32,)
INPUT:
  MIN_SIZE_TRAIN: (224, 320)
  MIN_SIZE_TEST: 288
  MAX_SIZE_TEST: 448
