_BASE_: "4_adaptive_pooling.yaml"
MODEL:
  ROI_MASK_HEAD:
    NAME: "PANetMaskHead"
