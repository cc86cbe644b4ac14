"""STLNet as a head for detectron2's ``SemanticSegmentor``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ASPP, Conv2d, ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn

from ...choices import one_of
from ...layers.resize import average_to, bilinear
from ...layers.seeding import separate_random_stream
from ..backbone.dilated import INPUT
from .loss import cross_entropy, hard_pixel_loss, top_share_loss
from .texture import TextureBranch, conv

__all__ = ["STLNetHead"]


@SEM_SEG_HEADS_REGISTRY.register()
class STLNetHead(nn.Module):
    """ASPP context beside the texture branch. Without that branch it is the matched baseline.

    Args:
        texture_features: joined at the size of the first, which is also the classifier's.
        texture: further arguments for :class:`TextureBranch`, or None to leave it out.
        loss: of logits, labels and the void value.
    """

    @configurable
    def __init__(
        self,
        input_shape: dict[str, ShapeSpec],
        *,
        num_classes: int,
        texture: dict[str, Any] | None,
        texture_features: Sequence[str] = ("res3", "res2"),
        context_feature: str = "res5",
        auxiliary_feature: str = "res4",
        channels: int = 256,
        dilations: Sequence[int] = (12, 24, 36),
        dropout: float = 0.1,
        norm: Any = "BN",
        ignore_value: int = 255,
        loss: Callable[[Tensor, Tensor, int], Tensor] = hard_pixel_loss,
        loss_weight: float = 1.0,
        auxiliary_weight: float = 0.4,
    ) -> None:
        super().__init__()

        def width(name: str) -> int:
            return input_shape[one_of("A feature of MODEL.STLNET", name, input_shape)].channels

        def classifier(inputs: int) -> nn.Sequential:
            hidden = conv(inputs, channels, norm, nn.ReLU, size=3)
            return nn.Sequential(hidden, nn.Dropout2d(dropout), Conv2d(channels, num_classes, 1))

        low_level = sum(map(width, texture_features))
        self.texture_features = texture_features
        self.stride = input_shape[texture_features[0]].stride
        self.context_feature, self.auxiliary_feature = context_feature, auxiliary_feature
        self.ignore_value, self.loss = ignore_value, loss
        self.loss_weight, self.auxiliary_weight = loss_weight, auxiliary_weight
        self.context = ASPP(
            width(context_feature), channels, dilations, norm=norm, activation=nn.ReLU()
        )
        self.context.project = nn.Identity()
        self.auxiliary = classifier(width(auxiliary_feature)) if auxiliary_weight else None
        self.texture, joined = None, 5 * channels
        if texture is not None:
            with separate_random_stream():
                self.texture = TextureBranch(low_level, channels, norm=norm, **texture)
            joined += self.texture.out_channels
        self.classifier = classifier(joined)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head, stlnet = cfg.MODEL.SEM_SEG_HEAD, cfg.MODEL.STLNET

        def module(node: CfgNode) -> dict[str, Any] | None:
            options = {key.lower(): value for key, value in node.items() if key != "ENABLED"}
            return {**options, "quantizer": stlnet.TEXTURE.QUANTIZER} if node.ENABLED else None

        if not (0 < stlnet.LOSS.THRESHOLD <= 1 and 0 < stlnet.LOSS.TOP_SHARE <= 1):
            raise ValueError("MODEL.STLNET.LOSS.THRESHOLD and TOP_SHARE must be above 0, up to 1")
        losses = {
            "hard_pixels": functools.partial(
                hard_pixel_loss, threshold=stlnet.LOSS.THRESHOLD, min_pixels=stlnet.LOSS.MIN_PIXELS
            ),
            "cross_entropy": cross_entropy,
            "top_share": functools.partial(top_share_loss, share=stlnet.LOSS.TOP_SHARE),
        }
        texture = {"tem": module(stlnet.TEM), "ptfem": module(stlnet.PTFEM)}
        return {
            "input_shape": input_shape,
            "num_classes": head.NUM_CLASSES,
            "texture": texture if stlnet.TEXTURE.ENABLED else None,
            "texture_features": stlnet.TEXTURE.IN_FEATURES,
            "context_feature": stlnet.CONTEXT_FEATURE,
            "auxiliary_feature": stlnet.AUXILIARY_FEATURE,
            "channels": head.CONVS_DIM,
            "dilations": stlnet.DILATIONS,
            "dropout": stlnet.DROPOUT,
            "norm": head.NORM,
            "ignore_value": head.IGNORE_VALUE,
            "loss": losses[one_of("MODEL.STLNET.LOSS.TYPE", stlnet.LOSS.TYPE, losses)],
            "loss_weight": head.LOSS_WEIGHT,
            "auxiliary_weight": stlnet.LOSS.AUXILIARY_WEIGHT,
        }

    def low_level(self, features: dict[str, Tensor]) -> Tensor:
        """The texture branch's input."""
        first, *rest = (features[name] for name in self.texture_features)
        return torch.cat([first, *(average_to(x, first.shape[2:]) for x in rest)], 1)

    def layers(self, features: dict[str, Tensor]) -> Tensor:
        """(N, K, H / stride, W / stride) logits."""
        context = self.context(features[self.context_feature])
        size = features[self.texture_features[0]].shape[2:]
        joined = bilinear(context, size, align_corners=True)
        if self.texture is not None:
            joined = torch.cat([joined, self.texture(self.low_level(features))], 1)
        return self.classifier(joined)

    def forward(
        self, features: dict[str, Tensor], targets: Tensor | None = None
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """Logits at the input's size, and no losses; in training, the other way round."""
        logits = self.layers(features)
        # An FPN pads its input to whole strides. Our dilated ResNet does not, and passes it on.
        sized = targets if self.training else features.get(INPUT)
        size = [side * self.stride for side in logits.shape[2:]] if sized is None else sized.shape

        def full(x: Tensor) -> Tensor:
            precise = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
            return bilinear(precise, size[-2:], align_corners=True)

        if not self.training or targets is None:
            return full(logits), {}
        losses = {"loss_sem_seg": self.loss(full(logits), targets, self.ignore_value)}
        if self.auxiliary is not None:
            extra = full(self.auxiliary(features[self.auxiliary_feature]))
            loss = cross_entropy(extra, targets, self.ignore_value)
            losses["loss_auxiliary"] = self.auxiliary_weight * loss
        return None, {name: self.loss_weight * loss for name, loss in losses.items()}
