# The same head on PANet's neck.
_BASE_: "stlnet.yaml"
MODEL:
  BACKBONE:
    NAME: "build_resnet_pafpn_backbone"
  FPN:
    IN_FEATURES: ["res2", "res3", "res4", "res5"]
    OUT_CHANNELS: 64
    NORM: "GN"
  SEM_SEG_HEAD:
    NORM: "GN"  # p5 can be a single cell, which BN cannot normalise.
  STLNET:
    CONTEXT_FEATURE: "p5"
    AUXILIARY_FEATURE: "p4"
    TEXTURE:
      IN_FEATURES: ("p3", "p2")
