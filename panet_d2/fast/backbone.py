"""ResNet and FPN with fewer passes over their large maps, and fewer new buffers."""

import torch
import torch.nn.functional as F
from detectron2.layers import cat
from detectron2.modeling import FPN
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor, nn

from ..layers.eager import is_eager
from ..modeling import PAFPN
from .layers import FastConv2d, runs_in_pieces
from .private import is_watched

__all__ = ["REPLACEMENTS", "can_replace"]

_STEM_PIXELS_AT_ONCE = 1 << 17


class FastStem(BasicStem):
    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv1
        usual = (conv.kernel_size, conv.stride, conv.padding) == ((7, 7), (2, 2), (3, 3))
        if not (usual and runs_in_pieces(conv, x) and conv.unfolded_norm is None):
            return self._whole(x)
        # In bands, since the full map between the conv and the pooling is too large to come cheap.
        band = max(_STEM_PIXELS_AT_ONCE // (len(x) * x.shape[3]) // 4, 16) * 4
        parts = []
        for top in range(0, x.shape[2], band):
            above = min(top, 8)  # An output reaches 5 rows up and 2 down from its own 4.
            part = self._whole(x[:, :, top - above : top + band + 2])
            parts.append(part[:, :, above // 4 :][:, :, : band // 4])
        return cat(parts, dim=2)

    def _whole(self, x: Tensor) -> Tensor:
        return F.max_pool2d(self.conv1(x, relu=True), kernel_size=3, stride=2, padding=1)


class _FastBlock(nn.Module):
    """A residual block whose addition and ReLUs run inside its convolutions."""

    shortcut: nn.Module | None

    def forward(self, x: Tensor, *, reuse: bool = False) -> Tensor:
        """``reuse`` allows the result to overwrite ``x``."""
        *inner, last = (conv for name, conv in self.named_children() if name.startswith("conv"))
        residual = x if self.shortcut is None else self.shortcut(x)
        reuse = reuse if self.shortcut is None else is_eager() and not is_watched(self.shortcut)
        for conv in inner:
            x = conv(x, relu=True)
        return last(x, relu=True, residual=residual, reuse=reuse)


class FastBasicBlock(_FastBlock, BasicBlock):
    pass


class FastBottleneckBlock(_FastBlock, BottleneckBlock):
    pass


class FastStage(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        # Nobody else holds the maps between the blocks, unless a hook has seen them.
        private = x.is_cpu and is_eager() and not any(map(is_watched, self.modules()))
        for number, block in enumerate(self):
            x = block(x, reuse=private and number > 0)
        return x


class FastFPN(FPN):
    """Adds each coarser level into the next without upsampling it, and frees inputs early."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        top_reads = getattr(self.top_block, "in_feature", None)
        in_place = is_eager() and not torch.is_grad_enabled()
        in_place = in_place and not any(map(is_watched, self.lateral_convs))
        if not in_place or getattr(self, "_fuse_type", None) != "sum":
            return super().forward(x)
        inputs = dict(self.bottom_up(x))
        top_input = inputs.get(top_reads)
        names = self._out_features[: len(self.in_features)]
        levels = zip(
            names[::-1], self.in_features[::-1], self.lateral_convs, self.output_convs, strict=True
        )
        outputs, coarser = {}, None
        for name, source, lateral, smooth in levels:
            merged = lateral(inputs.pop(source))
            if coarser is not None:
                blocks = merged.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))  # of 2×2 pixels
                blocks.add_(coarser[:, :, :, None, :, None])
            coarser = merged
            outputs[name] = smooth(merged)
        if self.top_block is not None:
            top = self.top_block(outputs[top_reads] if top_input is None else top_input)
            outputs.update(zip(self._out_features[len(names) :], top, strict=True))
        return {name: outputs[name] for name in self._out_features}


class FastLastLevel(LastLevelMaxPool):
    def forward(self, x: Tensor) -> list[Tensor]:
        if not torch.compiler.is_compiling():
            return super().forward(x)
        # Every other pixel. As a pooling or a slice, it would compile anew for odd and even sizes.
        channels = x.shape[1]
        return [F.conv2d(x, x.new_ones(channels, 1, 1, 1), stride=2, groups=channels)]


class FastPAFPN(PAFPN, FastFPN):
    pass


def can_replace(module: nn.Module) -> bool:
    """Whether a module's children are the ones that its fast version expects."""
    if isinstance(module, BasicStem | BasicBlock | BottleneckBlock):
        return all(isinstance(child, FastConv2d) for child in module.children())
    if type(module) is nn.Sequential:
        return len(module) > 0 and all(isinstance(child, _FastBlock) for child in module)
    return True


REPLACEMENTS: dict[type, type] = {
    BasicStem: FastStem,
    BasicBlock: FastBasicBlock,
    BottleneckBlock: FastBottleneckBlock,
    nn.Sequential: FastStage,
    FPN: FastFPN,
    LastLevelMaxPool: FastLastLevel,
    PAFPN: FastPAFPN,
}
