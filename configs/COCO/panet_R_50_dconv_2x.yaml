# Deformable convs, as in the authors' challenge entry. detectron2 trains them on CUDA only.
_BASE_: "panet_R_50_2x.yaml"
MODEL:
  RESNETS:
    DEFORM_ON_PER_STAGE: [False, True, True, True]
