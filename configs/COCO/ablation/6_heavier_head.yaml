_BASE_: "5_fc_fusion.yaml"
MODEL:
  ROI_BOX_HEAD:
    NUM_CONV: 4
    NUM_FC: 1
