_BASE_: "solo_R_50_1x.yaml"
MODEL:
  META_ARCHITECTURE: "DecoupledSOLO"
