"""FPN with PANet's bottom-up path (paper, section 3.1)."""

import copy
from typing import Any

import fvcore.nn.weight_init as weight_init
import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

from ...layers.blocks import conv_block
from ...layers.ramp import DEFAULT_STEPS, Ramp, ramp_steps
from ...layers.seeding import separate_random_stream
from ...layers.stand_ins import stock_type

__all__ = ["PAFPN", "BottomUpPath", "build_fpn", "build_pafpn_backbone"]


class BottomUpPath(nn.Module):
    """N(0) = P(0), then N(i+1) = smooth(P(i+1) + down(N(i))), from fine to coarse.

    With a ``gate`` above 0, N(i+1) is P(i+1) plus that result times a gate for each channel,
    which starts at this value. A short run then keeps what FPN has found.
    """

    def __init__(
        self, levels: int, channels: int, norm: Any, relu: bool, gate: float, ramp_steps: int
    ) -> None:
        super().__init__()

        def conv(stride: int) -> Conv2d:
            # The authors keep the bias even in front of a norm.
            activation = nn.ReLU if relu else None
            layer = conv_block(channels, channels, 3, norm, activation, stride=stride, bias=True)
            weight_init.c2_xavier_fill(layer)
            return layer

        self.down = nn.ModuleList(conv(2) for _ in range(levels - 1))
        self.smooth = nn.ModuleList(conv(1) for _ in range(levels - 1))
        self.gates = nn.Parameter(torch.full((levels - 1, channels), gate)) if gate else None
        self.ramp = Ramp(ramp_steps)

    def forward(self, pyramid: list[Tensor]) -> list[Tensor]:
        path = [pyramid[0]]
        # TorchScript's ``zip`` takes no ``strict``.
        for step, (down, smooth) in enumerate(zip(self.down, self.smooth)):  # noqa: B905
            level = pyramid[step + 1]
            merged = smooth(level + down(path[-1]))
            if self.gates is not None:
                merged = level + merged * self.gates[step, :, None, None].to(merged.dtype)
            path.append(self.ramp(level, merged))
        return path


class PAFPN(FPN):
    """Takes FPN's arguments and keeps its keys and output names: ``p3`` holds the paper's N3."""

    def __init__(
        self,
        *,
        norm: Any = "",
        relu: bool = True,
        gate: float = 0.0,
        ramp_steps: int = DEFAULT_STEPS,
        **kwargs: Any,
    ) -> None:
        super().__init__(norm=norm, **kwargs)
        self._add_path(norm, relu, gate, ramp_steps)

    @classmethod
    def from_fpn(
        cls,
        fpn: Backbone,
        *,
        norm: Any,
        relu: bool = True,
        gate: float = 0.0,
        ramp_steps: int = DEFAULT_STEPS,
    ) -> "PAFPN":
        """A PAFPN that takes over a built FPN's layers."""
        if stock_type(fpn) is not FPN:
            raise ValueError(
                f"The bottom-up path needs detectron2's FPN, and the neck is {type(fpn).__name__}"
            )
        neck = _same_layers(fpn, cls)
        vars(neck).pop("forward", None)  # A compiled one would run the FPN alone.
        neck._add_path(norm, relu, gate, ramp_steps)
        return neck

    def _add_path(self, norm: Any, relu: bool, gate: float, ramp_steps: int) -> None:
        if len(self.in_features) < 2:
            raise ValueError(
                "The bottom-up path needs at least two levels in MODEL.FPN.IN_FEATURES"
            )
        channels = self.output_convs[0].out_channels
        with separate_random_stream():
            self.pan_path = BottomUpPath(
                len(self.in_features), channels, norm, relu, gate, ramp_steps
            )
        first = self._out_features[0].replace("p", "fpn_output")
        self.pan_path.ramp.begin_on_stock_weights(self, f"{first}.weight", "pan_path.down.0.weight")

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """(N, 3, H, W) to a map of (N, C, H / stride, W / stride) for each level."""
        features = super().forward(x)
        names = self._out_features[: len(self.in_features)]
        features.update(zip(names, self.pan_path([features[n] for n in names]), strict=True))
        if self.top_block is not None and self.top_block.in_feature in names:
            top = self.top_block(features[self.top_block.in_feature])
            features.update(zip(self._out_features[len(names) :], top, strict=True))
        return features

    def __prepare_scriptable__(self) -> nn.Module:
        return _ScriptablePAFPN(self)


def _same_layers(neck: FPN, kind: Any) -> Any:
    """A neck of another class that shares these layers, but can gain or lose some by itself."""
    other = kind.__new__(kind)
    other.__setstate__(
        {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(neck).items()}
    )
    return other


class _ScriptablePAFPN(nn.Module):
    """A stock FPN and then the path, since TorchScript cannot compile ``super().forward``."""

    padding_constraints: dict[str, int]

    def __init__(self, source: PAFPN) -> None:
        super().__init__()
        self.fpn = _same_layers(source, FPN)
        del self.fpn.pan_path
        self.pan_path = copy.deepcopy(source.pan_path)
        names, levels = list(source.output_shape()), len(source.in_features)
        self.names, self.top_names = names[:levels], names[levels:]
        self.top_reads = getattr(source.top_block, "in_feature", "")
        self.top_block = source.top_block if self.top_reads in self.names else None
        self.size_divisibility = source.size_divisibility
        self.padding_constraints = getattr(source, "padding_constraints", {})

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = self.fpn(x)
        for index, level in enumerate(self.pan_path([features[name] for name in self.names])):
            features[self.names[index]] = level
        if self.top_block is not None:
            for index, level in enumerate(self.top_block(features[self.top_reads])):
                features[self.top_names[index]] = level
        return features


def build_fpn(cfg: CfgNode, bottom_up: Backbone) -> FPN:
    """The stock FPN on any number of levels, with one more on top for the RPN."""
    shapes, names = bottom_up.output_shape(), cfg.MODEL.FPN.IN_FEATURES
    if not names or not set(names) <= set(shapes):
        raise ValueError(f"MODEL.FPN.IN_FEATURES is {names}; choose from {list(shapes)}")
    top_block = LastLevelMaxPool()
    top_block.in_feature = f"p{shapes[names[-1]].stride.bit_length() - 1}"
    return FPN(
        bottom_up=bottom_up,
        in_features=names,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=top_block,
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )


def _on_top_of(name: str, cfg: CfgNode, input_shape: ShapeSpec) -> PAFPN:
    base = BACKBONE_REGISTRY.get(name)(cfg, input_shape)
    return PAFPN.from_fpn(
        base if isinstance(base, FPN) else build_fpn(cfg, base),
        norm=cfg.MODEL.FPN.NORM,
        relu=cfg.MODEL.PANET.BOTTOM_UP.RELU,
        gate=cfg.MODEL.PANET.BOTTOM_UP.GATE,
        ramp_steps=ramp_steps(cfg.MODEL.PANET.RAMP_STEPS, cfg.SOLVER.MAX_ITER),
    )


@BACKBONE_REGISTRY.register()
def build_pafpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> PAFPN:
    """On the registered backbone ``MODEL.PANET.BOTTOM_UP.BASE``, with or without its own FPN."""
    return _on_top_of(cfg.MODEL.PANET.BOTTOM_UP.BASE, cfg, input_shape)


@BACKBONE_REGISTRY.register()
def build_resnet_pafpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> PAFPN:
    return _on_top_of("build_resnet_backbone", cfg, input_shape)


@BACKBONE_REGISTRY.register()
def build_retinanet_resnet_pafpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> PAFPN:
    return _on_top_of("build_retinanet_resnet_fpn_backbone", cfg, input_shape)


@BACKBONE_REGISTRY.register()
def build_timm_pafpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> PAFPN:
    return _on_top_of("build_timm_fpn_backbone", cfg, input_shape)
