_BASE_: "3_bottom_up_path.yaml"
MODEL:
  ROI_HEADS:
    NAME: "PANetROIHeads"
