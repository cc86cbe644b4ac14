"""A plain vision transformer from timm, with a pyramid on its tokens and a path for fine detail."""

import hashlib
from typing import Any

import fvcore.nn.weight_init as weight_init
import torch
import torch.distributed as dist
import torch.nn.functional as F
from detectron2.layers import Conv2d
from detectron2.modeling import Backbone
from detectron2.utils import comm
from torch import Tensor, nn

from ...layers.blocks import conv_block
from ...layers.resize import bicubic_matrix, bilinear

__all__ = ["QUARTERS_READ", "TOKEN_STRIDE", "TokenPyramid", "ViTBackbone"]

TOKEN_STRIDE = 16
_BATCHES_MEASURED = 100
QUARTERS_READ = (2, 3, 4)  # The tokens are read after these quarters of the blocks.


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1, relu: bool = True) -> Conv2d:
    conv = conv_block(inputs, outputs, size, "GN", nn.ReLU if relu else None, stride=stride)
    weight_init.c2_xavier_fill(conv)
    return conv


class Standardize(nn.Module):
    """Gives each channel mean 0 and variance 1, by statistics from the first training batches.

    A few of a ViT's channels are a hundred times as large as the rest, and would drown them.
    BatchNorm would not do: on two images, it takes away what those images are of.
    """

    moments: Tensor
    batches: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([[0.0], [1.0]]).repeat(1, channels))
        self.register_buffer("batches", torch.tensor(0.0))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled():
            self._learn(x.detach().float())
        mean, square = self.moments[:, :, None, None]
        return (x - mean) * ((square - mean * mean).clamp(min=0) + 1e-4).rsqrt()

    def _learn(self, x: Tensor) -> None:
        moments = torch.stack([x.mean((0, 2, 3)), x.square().mean((0, 2, 3))])
        if comm.get_world_size() > 1:
            dist.all_reduce(moments.div_(comm.get_world_size()))
        self.batches += 1
        self.moments.lerp_(moments, (self.batches <= _BATCHES_MEASURED) / self.batches)


class TokenPyramid(nn.Module):
    """Maps at strides 4 to 32, from tokens at stride 16 and the image itself.

    A token knows what is in its patch, but only roughly where. So three small convs on the image
    add edges to the two finest maps.
    """

    def __init__(
        self, image_channels: int, token_channels: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        self.channels = (width // 4, width // 2, width, width)
        fine, middle = self.channels[:2]
        self.standardize = Standardize(token_channels)
        self.dropout = nn.Dropout2d(dropout)
        self.join = _conv(token_channels, width, relu=False)
        self.split = Conv2d(width, 4 * middle, 1)
        self.narrow = Conv2d(middle, fine, 1)
        self.detail2 = _conv(image_channels, 32, 3, stride=2)
        self.detail4 = _conv(32, fine, 3, stride=2)
        self.detail8 = _conv(fine, middle, 3, stride=2)

    def forward(self, image: Tensor, tokens: Tensor) -> list[Tensor]:
        """``image`` is (N, 3, H, W), and ``tokens`` (N, C, H / 16, W / 16)."""
        detail = self.detail4(self.detail2(image))
        at_16 = self.join(self.dropout(self.standardize(tokens)))
        at_8 = F.pixel_shuffle(self.split(F.gelu(at_16)), 2) + self.detail8(detail)
        at_4 = detail + bilinear(self.narrow(at_8), detail.shape[2:])
        return [at_4, at_8, at_16, F.avg_pool2d(at_16, 2)]


class ViTBackbone(Backbone):
    """Gives ``res2`` to ``res5``, as a ResNet does, for images of any size.

    The image is scaled so that a patch covers 16 of its pixels, whatever the patch size.

    Args:
        model: a ``timm`` ``VisionTransformer``.
        width: the channels of the two coarse maps. The finer ones have a half and a quarter.
        freeze_at: 1 freezes the embedding, and 2 to 5 a further quarter of the blocks each.
        dropout: the share of the tokens' channels that training leaves out.
        cache_bytes: the memory in which a wholly frozen transformer keeps its tokens for training
            batches, so that a batch that comes again costs nothing here.
    """

    def __init__(
        self,
        model: Any,
        *,
        width: int = 256,
        freeze_at: int = 0,
        dropout: float = 0.0,
        cache_bytes: int = 0,
    ) -> None:
        super().__init__()
        if width < 128 or width % 128:
            raise ValueError(f"MODEL.TIMM.PYRAMID_DIM is {width}; it must be a multiple of 128")
        self.model, depth = model, len(model.blocks)
        self.blocks_read = [max(depth * quarter // 4, 1) for quarter in QUARTERS_READ]
        channels = model.patch_embed.proj.in_channels, len(self.blocks_read) * model.embed_dim
        self.pyramid = TokenPyramid(*channels, width, dropout)
        self._out_features = ["res2", "res3", "res4", "res5"]
        self._out_feature_strides = dict(zip(self._out_features, (4, 8, 16, 32), strict=True))
        self._out_feature_channels = dict(
            zip(self._out_features, self.pyramid.channels, strict=True)
        )
        self.frozen_blocks = depth * max(freeze_at - 1, 0) // 4
        for layer in self.pretrained_layers()[: self.frozen_blocks + 1] if freeze_at else ():
            for parameter in layer:
                parameter.requires_grad = False
        self.cache_bytes = cache_bytes if self.frozen_blocks == depth else 0
        self._cache: dict[bytes, Tensor] = {}
        self.register_load_state_dict_pre_hook(_forget_tokens)

    @property
    def size_divisibility(self) -> int:
        return 32

    def pretrained_layers(self) -> list[list[nn.Parameter]]:
        """From the input up: the embedding, then each block. The last also has the final norm."""
        layers = [list(block.parameters()) for block in self.model.blocks]
        layers[-1] += self.model.norm.parameters()
        in_blocks = {parameter for layer in layers for parameter in layer}
        return [[p for p in self.model.parameters() if p not in in_blocks], *layers]

    def train(self, mode: bool = True) -> "ViTBackbone":
        super().train(mode)
        for block in self.model.blocks[: self.frozen_blocks]:
            block.eval()  # Dropping paths would only add noise to what cannot learn.
        return self

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        learning = self.training and torch.is_grad_enabled()
        # A GPU computes the tokens sooner than its host could fetch and look up the pixels.
        remembers = self.cache_bytes and learning and x.is_cpu
        tokens = self._remembered(x) if remembers else self.tokens(x)
        return dict(zip(self._out_features, self.pyramid(x, tokens), strict=True))

    def tokens(self, x: Tensor) -> Tensor:
        """(N, 3, H, W) to the joined tokens of three depths, (N, 3C, H / 16, W / 16)."""
        model, grid = self.model, [side // TOKEN_STRIDE for side in x.shape[2:]]
        embed = model.patch_embed
        x = bilinear(x, [cells * side for cells, side in zip(grid, embed.patch_size, strict=True)])
        x = self._with_positions(embed.norm(embed.proj(x).flatten(2).transpose(1, 2)), grid)
        outputs = {}
        for number, block in enumerate(model.blocks, start=1):
            x = block(x)
            if number in self.blocks_read:
                outputs[number] = model.norm(x[:, model.num_prefix_tokens :])
        joined = torch.cat([outputs[number] for number in self.blocks_read], 2)
        return joined.reshape(x.shape[0], grid[0], grid[1], -1).permute(0, 3, 1, 2)

    def _with_positions(self, patches: Tensor, grid: list[Any]) -> Tensor:
        """As timm adds them, but by matrix products, which ONNX has for any size."""
        model, trained_grid = self.model, self.model.patch_embed.grid_size
        prefix = [token for token in (model.cls_token, model.reg_token) if token is not None]
        leading = torch.cat([patches.new_zeros(1, 0, model.embed_dim), *prefix], 1)
        if model.pos_embed is not None:
            skipped = 0 if model.no_embed_class else model.num_prefix_tokens
            leading = leading + model.pos_embed[:, :skipped] if skipped else leading
            table = model.pos_embed[0, skipped:].reshape(trained_grid[0], -1)
            down, across = map(bicubic_matrix, trained_grid, grid, (table, table))
            table = across @ (down @ table).reshape(-1, trained_grid[1], model.embed_dim)
            patches = patches + table.flatten(0, 1)
        return model.norm_pre(torch.cat([leading.expand(patches.shape[0], -1, -1), patches], 1))

    def _remembered(self, x: Tensor) -> Tensor:
        """Always rounded to float16, so that a run does not depend on what was in the cache."""
        pixels = x.detach().cpu().contiguous().numpy()
        key = hashlib.sha256(pixels).digest() + repr(pixels.shape).encode()
        if (tokens := self._cache.get(key)) is None:
            tokens = self.tokens(x).half()
            if sum(held.nbytes for held in self._cache.values()) + tokens.nbytes < self.cache_bytes:
                self._cache[key] = tokens
        return tokens.to(x)


def _forget_tokens(backbone: ViTBackbone, *_: Any) -> None:
    backbone._cache.clear()
