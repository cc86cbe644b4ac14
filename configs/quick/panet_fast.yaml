# A cheap PANet to set against quick/mask_rcnn: fewer regions and lighter heads.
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
