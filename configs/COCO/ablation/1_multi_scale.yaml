_BASE_: "0_baseline.yaml"
INPUT:
  MIN_SIZE_TRAIN: (400, 1400)
  MIN_SIZE_TRAIN_SAMPLING: "range"
