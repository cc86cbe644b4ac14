"""Any timm feature extractor or plain vision transformer as a detectron2 backbone."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from torch import Tensor, nn

from ...choices import one_of
from .pafpn import build_fpn
from .vit import QUARTERS_READ, TOKEN_STRIDE, ViTBackbone

__all__ = [
    "TimmBackbone",
    "build_timm_backbone",
    "build_timm_fpn_backbone",
    "create_network",
    "is_plain_vit",
    "token_bytes",
]


def is_plain_vit(name: str) -> bool:
    import timm  # It takes a second, which models without it need not wait for.

    return name.split(".")[0] in timm.list_models(module=["vision_transformer"])


def create_network(name: str, **arguments: Any) -> Any:
    """timm's network without its classifier: a plain ViT whole, any other as its feature maps."""
    import timm

    kind: dict[str, Any] = {"features_only": True}
    if is_plain_vit(name):
        kind = {"num_classes": 0, "global_pool": "", "fc_norm": False}
    try:
        return timm.create_model(name, **kind, **arguments)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"MODEL.TIMM.NAME {name!r} gives no feature extractor: {error}") from error


def token_bytes(name: str, pixels: float) -> float:
    """What a frozen ViT's cache holds for an image of this many pixels."""
    with torch.device("meta"):
        channels = len(QUARTERS_READ) * create_network(name).embed_dim
    return 2 * channels * pixels / TOKEN_STRIDE**2


class TimmBackbone(Backbone):
    """Its maps are named as ResNet's are, by stride: ``res2`` is 4, ``res5`` is 32.

    Args:
        name: a timm architecture. Weights come from the checkpoint, as for any backbone.
        freeze_bn: fix BN's statistics and scales, as small batches need.
        freeze_at: as for a ResNet, 1 freezes the stem, and 2 to 5 the stages up to that ``res``.
        arguments: further ones for ``timm.create_model``.
    """

    @configurable
    def __init__(
        self, *, name: str, freeze_bn: bool = True, freeze_at: int = 0, **arguments: Any
    ) -> None:
        from timm.layers import freeze_batch_norm_2d

        super().__init__()
        self.model = create_network(name, **arguments)
        if freeze_bn:
            freeze_batch_norm_2d(self.model)
        strides, widths = self.model.feature_info.reduction(), self.model.feature_info.channels()
        self._names = [f"res{stride.bit_length() - 1}" for stride in strides]
        self._out_features = list(dict.fromkeys(self._names))
        self._out_feature_strides = dict(zip(self._names, strides, strict=True))
        self._out_feature_channels = dict(zip(self._names, widths, strict=True))
        self._channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        for layer in self.pretrained_layers()[:freeze_at]:
            for parameter in layer:
                parameter.requires_grad = False

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        timm = cfg.MODEL.TIMM
        given = {"name": timm.NAME, "freeze_bn": timm.FREEZE_BN, "freeze_at": _freeze_at(cfg)}
        return given | _network_arguments(cfg)

    def pretrained_layers(self) -> list[list[nn.Parameter]]:
        """From the input up: the stem, then the stage of each stride from 4."""
        # timm flattens ``stages.0`` to ``stages_0`` in some networks and not in others.
        modules = {name.replace(".", "_"): m for name, m in self.model.named_modules()}
        order = {module: place for place, module in enumerate(modules.values())}
        stage_ends = [
            (max(order[m] for m in modules[info["module"].replace(".", "_")].modules()), info)
            for info in self.model.feature_info.get_dicts()
        ]
        coarsest = stage_ends[-1][1]
        layers: list[list[nn.Parameter]] = [
            [] for _ in range(coarsest["reduction"].bit_length() - 1)
        ]
        for name, module in modules.items():
            stage = next((info for end, info in stage_ends if order[module] <= end), coarsest)
            in_stem = name.startswith(("stem", "patch_embed"))
            depth = 0 if in_stem else max(stage["reduction"].bit_length() - 2, 0)
            layers[depth] += module.parameters(recurse=False)
        return layers

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = [m.permute(0, 3, 1, 2) if self._channels_last else m for m in self.model(x)]
        return dict(zip(self._names, maps, strict=True))


def _freeze_at(cfg: CfgNode) -> int:
    return one_of("MODEL.TIMM.FREEZE_AT", cfg.MODEL.TIMM.FREEZE_AT, range(6))


def _network_arguments(cfg: CfgNode) -> dict[str, Any]:
    rate, arguments = cfg.MODEL.TIMM.DROP_PATH, {"in_chans": len(cfg.MODEL.PIXEL_MEAN)}
    return arguments | ({"drop_path_rate": rate} if rate else {}) | dict(cfg.MODEL.TIMM.ARGUMENTS)


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """``MODEL.TIMM.NAME`` with no neck."""
    timm = cfg.MODEL.TIMM
    if not is_plain_vit(timm.NAME):
        return TimmBackbone(cfg)
    return ViTBackbone(
        create_network(timm.NAME, **_network_arguments(cfg)),
        width=timm.PYRAMID_DIM,
        freeze_at=_freeze_at(cfg),
        dropout=timm.TOKEN_DROPOUT,
        cache_bytes=round(timm.CACHE_GIB * 2**30),
    )


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_timm_backbone(cfg, input_shape))
