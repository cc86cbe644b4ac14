# The authors' box-only model with the 4conv1fc head.
_BASE_: "panet_R_50_1x.yaml"
MODEL:
  MASK_ON: False
