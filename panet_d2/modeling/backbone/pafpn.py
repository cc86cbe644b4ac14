"""FPN with PANet's bottom-up path (paper, section 3.1)."""

from typing import Any

import fvcore.nn.weight_init as weight_init
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import BACKBONE_REGISTRY, FPN, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

__all__ = ["PAFPN", "BottomUpPath", "build_resnet_pafpn_backbone"]


class BottomUpPath(nn.Module):
    """N(0) = P(0), then N(i+1) = smooth(P(i+1) + down(N(i))), from fine to coarse."""

    def __init__(self, levels: int, channels: int, norm: Any = "", relu: bool = True) -> None:
        super().__init__()

        def conv(stride: int) -> Conv2d:
            # The authors keep the bias even in front of a norm.
            layer = Conv2d(
                channels,
                channels,
                kernel_size=3,
                stride=stride,
                padding=1,
                norm=get_norm(norm, channels),
                activation=nn.ReLU() if relu else None,
            )
            weight_init.c2_xavier_fill(layer)
            return layer

        self.down = nn.ModuleList(conv(2) for _ in range(levels - 1))
        self.smooth = nn.ModuleList(conv(1) for _ in range(levels - 1))

    def forward(self, pyramid: list[Tensor]) -> list[Tensor]:
        path = [pyramid[0]]
        for level, down, smooth in zip(pyramid[1:], self.down, self.smooth, strict=True):
            path.append(smooth(level + down(path[-1])))
        return path


class PAFPN(FPN):
    """Takes FPN's arguments and keeps its keys and output names: ``p3`` holds the paper's N3."""

    def __init__(self, *, out_channels: int, norm: Any = "", relu: bool = True, **kwargs: Any):
        super().__init__(out_channels=out_channels, norm=norm, **kwargs)
        self.pan_path = BottomUpPath(len(self.in_features), out_channels, norm, relu)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """(N, 3, H, W) to a map of (N, C, H / stride, W / stride) for each level."""
        features = super().forward(x)
        names, extra = (
            list(features)[: len(self.in_features)],
            list(features)[len(self.in_features) :],
        )
        features.update(zip(names, self.pan_path([features[n] for n in names]), strict=True))
        if self.top_block is not None and self.top_block.in_feature in names:
            top = self.top_block(features[self.top_block.in_feature])
            features.update(zip(extra, top, strict=True))
        return features


@BACKBONE_REGISTRY.register()
def build_resnet_pafpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> PAFPN:
    return PAFPN(
        bottom_up=build_resnet_backbone(cfg, input_shape),
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=LastLevelMaxPool(),
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
        relu=cfg.MODEL.PANET.BOTTOM_UP.RELU,
    )
