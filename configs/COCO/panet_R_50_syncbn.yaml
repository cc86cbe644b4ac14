# The paper's recipe: synchronised BN after every layer, and every layer trained.
_BASE_: "panet_R_50_2x.yaml"
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  RESNETS:
    NORM: "SyncBN"
  FPN:
    NORM: "SyncBN"
  # In the heads, the kind that accepts a worker with no regions.
  ROI_BOX_HEAD:
    NAME: "PANetBoxHead"
    NORM: "naiveSyncBN_N"
  ROI_MASK_HEAD:
    NORM: "naiveSyncBN_N"
  PANET:
    BOX_HEAD:
      FC_NORM: "naiveSyncBN_N"
INPUT:
  MIN_SIZE_TRAIN: (400, 1400)
  MIN_SIZE_TRAIN_SAMPLING: "range"
SOLVER:
  STEPS: (120000,)
  MAX_ITER: 160000
