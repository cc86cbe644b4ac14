"""detectron2's Cascade Mask R-CNN R50-FPN 1x with PANet's three parts."""

from detectron2 import model_zoo

from panet_d2 import upgrade_config

from .panet_R_50_1x import dataloader, lr_multiplier, optimizer, train  # noqa: F401

model = upgrade_config(model_zoo.get_config("common/models/cascade_rcnn.py")).model
model.backbone.bottom_up.freeze_at = 2
