# For data that has boxes and no masks.
_BASE_: "panet.yaml"
MODEL:
  MASK_ON: False
