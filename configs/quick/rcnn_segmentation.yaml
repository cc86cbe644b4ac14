# The paper's semantic segmentation from region masks.
_BASE_: "rcnn_few_shot.yaml"
MODEL:
  CLASSIC_RCNN:
    SEGMENTATION:
      ENABLED: True
