"""The mask head with fully-connected fusion (paper, section 3.3)."""

from collections.abc import Sequence
from typing import Any

import fvcore.nn.weight_init as weight_init
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_MASK_HEAD_REGISTRY
from detectron2.modeling.roi_heads.mask_head import BaseMaskRCNNHead, MaskRCNNConvUpsampleHead
from torch import Tensor, nn

from ...choices import one_of
from ...layers.blocks import conv_block
from ...layers.ramp import DEFAULT_STEPS, Ramp, ramp_steps
from ...layers.seeding import separate_random_stream

__all__ = ["FullyConnectedBranch", "PANetMaskHead"]

_MERGES: dict[str, Any] = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum}


class _Gain(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain


class FullyConnectedBranch(nn.Sequential):
    """(R, C, H, W) to one class-agnostic logit map, (R, 1, 2H, 2W)."""

    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        conv_dims: Sequence[int],
        norm: Any,
        relu: bool,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        channels, height, width = input_shape.channels, input_shape.height, input_shape.width
        for index, dim in enumerate(conv_dims, start=1):
            conv = conv_block(channels, dim, 3, norm)
            weight_init.c2_msra_fill(conv)
            self.add_module(f"branch_conv{index}", conv)
            channels = dim
        self.flatten = nn.Flatten()
        self.branch_fc = nn.Linear(channels * height * width, 4 * height * width)
        nn.init.normal_(self.branch_fc.weight, std=0.01)
        nn.init.zeros_(self.branch_fc.bias)
        if gain != 1:
            self.gain = _Gain(gain)
        if relu:  # Not in the paper, but in the authors' code.
            self.relu = nn.ReLU()
        self.unflatten = nn.Unflatten(1, (1, 2 * height, 2 * width))


@ROI_MASK_HEAD_REGISTRY.register()
class PANetMaskHead(MaskRCNNConvUpsampleHead):
    """The stock head, plus a branch whose one map is merged into every class's logits.

    Args:
        after_conv: the conv, counted from 1, whose output feeds the branch.
        branch_dims: the widths of the branch's convs.
        merge: "sum", "prod" or "max".
        branch_relu: whether a ReLU follows the branch's fc layer.
        branch_gain: a factor on that layer's output. Its thousands of inputs make it move far
            faster than the convs under an optimizer such as Adam, unless this is small.
        ramp_steps: how long the branch takes to come in, after weights without it are loaded.
    """

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        conv_dims: Sequence[int],
        conv_norm: Any = "",
        after_conv: int = 3,
        branch_dims: Sequence[int] = (256, 128),
        merge: str = "sum",
        branch_relu: bool = True,
        branch_gain: float = 1.0,
        ramp_steps: int = DEFAULT_STEPS,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, conv_dims=conv_dims, conv_norm=conv_norm, **kwargs)
        if not 1 <= after_conv < len(conv_dims):
            raise ValueError(
                f"MODEL.PANET.MASK_FC.AFTER_CONV is {after_conv}; choose from 1 to "
                f"MODEL.ROI_MASK_HEAD.NUM_CONV, which is {len(conv_dims) - 1}"
            )
        self.after_conv = after_conv
        self.merge = one_of("MODEL.PANET.MASK_FC.MERGE", merge, _MERGES)
        shape = ShapeSpec(
            channels=conv_dims[after_conv - 1], height=input_shape.height, width=input_shape.width
        )
        with separate_random_stream():
            self.fc_branch = FullyConnectedBranch(
                shape, conv_dims=branch_dims, norm=conv_norm, relu=branch_relu, gain=branch_gain
            )

        self.ramp = Ramp(ramp_steps)
        self.ramp.begin_on_stock_weights(self, "deconv.weight", "fc_branch.branch_fc.weight")

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        branch = cfg.MODEL.PANET.MASK_FC
        return {
            **super().from_config(cfg, input_shape),
            "after_conv": branch.AFTER_CONV,
            "branch_dims": branch.CONV_DIMS,
            "merge": branch.MERGE,
            "branch_relu": branch.RELU,
            "branch_gain": branch.GAIN,
            "ramp_steps": ramp_steps(cfg.MODEL.PANET.RAMP_STEPS, cfg.SOLVER.MAX_ITER),
        }

    def layers(self, x: Tensor) -> Tensor:
        """(R, C, H, W) to logits of (R, classes, 2H, 2W)."""
        x, branch = self.convs_and_branch(x)
        return self.merge_branch(self.predictor(self.deconv_relu(self.deconv(x))), branch)

    def convs_and_branch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The last conv's output, (R, C, H, W), and the branch's, (R, 1, 2H, 2W)."""
        for number in range(1, len(self.conv_norm_relus) + 1):
            x = getattr(self, f"mask_fcn{number}")(x)
            if number == self.after_conv:
                branch = self.fc_branch(x)
        return x, branch

    def merge_branch(self, logits: Tensor, branch: Tensor) -> Tensor:
        return self.ramp(logits, _MERGES[self.merge](logits, branch))

    def __prepare_scriptable__(self) -> nn.Module:
        return _ScriptableMaskHead(self).train(self.training)


class _ScriptableMaskHead(BaseMaskRCNNHead, nn.Sequential):
    """:class:`PANetMaskHead` in the subset of Python that TorchScript compiles.

    It holds the layers itself: torch could take a new container for a module that it has freed.
    """

    __constants__ = ("training",)

    def __init__(self, source: PANetMaskHead) -> None:
        BaseMaskRCNNHead.__init__(
            self, loss_weight=source.loss_weight, vis_period=source.vis_period
        )
        convs = [getattr(source, f"mask_fcn{n + 1}") for n in range(len(source.conv_norm_relus))]
        last = [source.deconv, source.deconv_relu, source.predictor]
        at = source.after_conv
        self.extend([*convs[:at], source.fc_branch, *convs[at:], *last])
        self.branch_at, self.merge, self.share = at, source.merge, source.ramp.share

    def layers(self, x: Tensor) -> Tensor:
        branch = x
        for place, layer in enumerate(self):
            if place == self.branch_at:
                branch = layer(x)
            else:
                x = layer(x)
        if self.merge == "max":
            merged = torch.maximum(x, branch)
        else:
            merged = x + branch if self.merge == "sum" else x * branch
        return merged if self.share == 1 else torch.lerp(x, merged, self.share)
