"""The box head of the authors' 2fc model, which has a norm after each fc layer."""

from typing import Any

import fvcore.nn.weight_init as weight_init
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, get_norm
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from torch import Tensor, nn

__all__ = ["NormedLinear", "PANetBoxHead"]


class NormedLinear(nn.Linear):
    """A linear layer that holds its norm, as detectron2's ``Conv2d`` does."""

    def __init__(self, in_features: int, out_features: int, norm: nn.Module) -> None:
        super().__init__(in_features, out_features)
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        # detectron2's norms are made for maps.
        return self.norm(super().forward(x)[:, :, None, None]).flatten(1)

    def __prepare_scriptable__(self) -> nn.Module:
        return _ScriptableNormedLinear(self)


class _ScriptableNormedLinear(nn.Module):
    """TorchScript cannot compile ``super().forward``."""

    def __init__(self, source: NormedLinear) -> None:
        super().__init__()
        self.weight, self.bias, self.norm = source.weight, source.bias, source.norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(F.linear(x, self.weight, self.bias)[:, :, None, None]).flatten(1)


@ROI_BOX_HEAD_REGISTRY.register()
class PANetBoxHead(FastRCNNConvFCHead):
    """The stock head, with ``fc_norm`` between each fc layer and its ReLU."""

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, fc_norm: Any = "", **kwargs: Any) -> None:
        super().__init__(input_shape, **kwargs)
        for index, fc in enumerate(self.fcs if fc_norm else []):
            normed = NormedLinear(
                fc.in_features, fc.out_features, get_norm(fc_norm, fc.out_features)
            )
            weight_init.c2_xavier_fill(normed)
            self.fcs[index] = normed
            setattr(self, f"fc{index + 1}", normed)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            **super().from_config(cfg, input_shape),
            "fc_norm": cfg.MODEL.PANET.BOX_HEAD.FC_NORM,
        }
