"""Any timm feature extractor as a detectron2 backbone."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from torch import Tensor

from ...compat import optional_import
from .pafpn import build_fpn

__all__ = ["TimmBackbone", "build_timm_fpn_backbone"]


class TimmBackbone(Backbone):
    """Its maps are named as ResNet's are, by stride: ``res2`` is 4, ``res5`` is 32.

    Args:
        name: a timm architecture. Weights come from the checkpoint, as for any backbone.
        freeze_bn: fix BN's statistics and scales, as small batches need.
        arguments: further ones for ``timm.create_model``.
    """

    @configurable
    def __init__(self, *, name: str, freeze_bn: bool = True, **arguments: Any) -> None:
        super().__init__()
        timm = optional_import("timm", "timm")
        try:
            self.model = timm.create_model(name, features_only=True, **arguments)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"MODEL.TIMM.NAME {name!r} gives no feature extractor: {error}"
            ) from error
        if freeze_bn:
            timm.layers.freeze_batch_norm_2d(self.model)
        strides, widths = self.model.feature_info.reduction(), self.model.feature_info.channels()
        self._names = [f"res{stride.bit_length() - 1}" for stride in strides]
        self._out_features = list(dict.fromkeys(self._names))
        self._out_feature_strides = dict(zip(self._names, strides, strict=True))
        self._out_feature_channels = dict(zip(self._names, widths, strict=True))
        self._channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        timm = cfg.MODEL.TIMM
        return {"name": timm.NAME, "freeze_bn": timm.FREEZE_BN, **dict(timm.ARGUMENTS)}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = [m.permute(0, 3, 1, 2) if self._channels_last else m for m in self.model(x)]
        return dict(zip(self._names, maps, strict=True))


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, TimmBackbone(cfg))
