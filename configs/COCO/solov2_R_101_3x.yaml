_BASE_: "solov2_R_50_3x.yaml"
MODEL:
  WEIGHTS: "hf://timm/resnet101.tv_in1k"
  RESNETS:
    DEPTH: 101
