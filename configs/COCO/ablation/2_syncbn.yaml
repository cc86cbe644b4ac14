_BASE_: "1_multi_scale.yaml"
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  RESNETS:
    NORM: "SyncBN"
  FPN:
    NORM: "SyncBN"
  ROI_BOX_HEAD:
    NORM: "naiveSyncBN_N"
  ROI_MASK_HEAD:
    NORM: "naiveSyncBN_N"
  PANET:
    BOX_HEAD:
      FC_NORM: "naiveSyncBN_N"
