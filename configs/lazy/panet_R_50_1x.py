"""detectron2's Mask R-CNN R50-FPN 1x with PANet's three parts, GN and the heavier box head."""

from detectron2 import model_zoo

from panet_d2 import upgrade_config

_base = upgrade_config(model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"))
model, dataloader, train = _base.model, _base.dataloader, _base.train
optimizer, lr_multiplier = _base.optimizer, _base.lr_multiplier

model.backbone.norm = "GN"
model.roi_heads.box_head.update(conv_dims=[256] * 4, fc_dims=[1024], conv_norm="GN")
model.roi_heads.mask_head.conv_norm = "GN"
