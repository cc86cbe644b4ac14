"""Any stock ResNet, the shallow ones too, with its last stages dilated instead of strided."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, ResNet, build_resnet_backbone
from torch import Tensor, nn

from ...choices import one_of

__all__ = ["INPUT", "DilatedResNet", "build_dilated_resnet_backbone"]

INPUT = "input"


class DilatedResNet(ResNet):
    """Also returns its input, since ``SemanticSegmentor`` does not tell its head that size."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {**super().forward(x), INPUT: x}


@BACKBONE_REGISTRY.register()
def build_dilated_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DilatedResNet:
    """No stage is coarser than ``MODEL.STLNET.OUTPUT_STRIDE``. The keys stay the stock ones."""
    limit = one_of("MODEL.STLNET.OUTPUT_STRIDE", cfg.MODEL.STLNET.OUTPUT_STRIDE, (8, 16, 32))
    stock = build_resnet_backbone(cfg, input_shape)
    for name, stage in zip(stock.stage_names, stock.stages, strict=True):
        dilation = stock._out_feature_strides[name] // limit
        for block in stage if dilation > 1 else ():
            block.stride = 1
            for layer in (m for m in block.modules() if isinstance(m, nn.Conv2d)):
                layer.stride = (1, 1)
                if layer.kernel_size == (3, 3):
                    layer.dilation = layer.padding = (dilation, dilation)
    return DilatedResNet(stock.stem, stock.stages, out_features=cfg.MODEL.RESNETS.OUT_FEATURES)
