# The authors' box-only model with the 2fc head.
_BASE_: "panet_box_R_50_1x.yaml"
MODEL:
  ROI_BOX_HEAD:
    NAME: "PANetBoxHead"
    NUM_CONV: 0
    NUM_FC: 2
  PANET:
    BOX_HEAD:
      FC_NORM: "GN"
