# Any timm feature extractor goes in like this. It needs the `timm` extra.
_BASE_: "panet_R_50.yaml"
MODEL:
  WEIGHTS: "hf://timm/convnext_tiny.fb_in1k"
  BACKBONE:
    NAME: "build_timm_pafpn_backbone"
  TIMM:
    NAME: "convnext_tiny"
