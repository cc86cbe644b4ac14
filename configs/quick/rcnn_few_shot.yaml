# No fine-tuning, so no backward pass: SVMs and box regressors on ImageNet features.
_BASE_: "rcnn.yaml"
MODEL:
  CLASSIC_RCNN:
    FINE_TUNE: False
