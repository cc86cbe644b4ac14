_BASE_: "solo_R_50_3x.yaml"
MODEL:
  WEIGHTS: "hf://timm/resnet101.tv_in1k"
  RESNETS:
    DEPTH: 101
