_BASE_: "solo_R_50.yaml"
MODEL:
  META_ARCHITECTURE: "DecoupledSOLO"
