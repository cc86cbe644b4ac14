_BASE_: "solo.yaml"
MODEL:
  META_ARCHITECTURE: "DecoupledSOLO"
