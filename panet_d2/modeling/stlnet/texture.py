"""STLNet's texture branch, as plain modules for any network."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor, nn

from ...choices import one_of
from ...layers.blocks import conv_block
from ...layers.full_precision import full_precision
from ...layers.resize import average_to, bilinear_matrix, length
from .counting import QUANTIZERS, co_occurrence, histogram, quantize, similarity

__all__ = ["PyramidTexture", "TextureBranch", "TextureEnhancement", "conv"]

_DEFAULTS: Mapping[str, Any] = MappingProxyType({})


def conv(
    inputs: int, outputs: int, norm: Any = "", activation: Any = None, size: int = 1
) -> Conv2d:
    """Without a bias, and with PyTorch's default initialisation, as the authors have them."""
    return conv_block(inputs, outputs, size, norm, activation, bias=False)


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _as_pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _as_map(pixels: Tensor, like: Tensor) -> Tensor:
    shape = like.shape[0], like.shape[2], like.shape[3], int(pixels.shape[2])
    return pixels.reshape(shape).permute(0, 3, 1, 2)


def _level_features(inputs: int, channels: int) -> nn.Sequential:
    return nn.Sequential(
        conv(inputs, channels // 4, activation=nn.LeakyReLU),
        conv(channels // 4, channels // 2, activation=nn.ReLU),
    )


def _check_levels(levels: int, quantizer: str) -> None:
    one_of("MODEL.STLNET.TEXTURE.QUANTIZER", quantizer, QUANTIZERS)
    if levels < 2:
        raise ValueError(f"MODEL.STLNET's LEVELS must be at least 2, not {levels}")


class TextureEnhancement(nn.Module):
    """TEM, a learned histogram equalisation: (N, C, H, W) to the same shape."""

    def __init__(
        self,
        channels: int = 256,
        *,
        levels: int = 128,
        attention: bool = True,
        quantizer: str = "code",
        norm: Any = "BN",
    ) -> None:
        super().__init__()
        _check_levels(levels, quantizer)
        self.levels, self.quantizer, half = levels, quantizer, channels // 2
        self.embed = nn.Sequential(
            conv(channels, channels, norm, nn.LeakyReLU, size=3), conv(channels, half)
        )
        self.counts = _level_features(2, channels)
        self.describe = conv(2 * half, half, norm, nn.ReLU)
        self.attention = nn.ModuleList(conv(half, half) for _ in range(3 * attention))
        self.output = conv(half, channels, norm, nn.ReLU)

    def count(self, embedded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The (N, C / 2) mean, the (N, levels) centres and the (N, P, levels) encoding."""
        pixels = _as_pixels(embedded)
        mean = pixels.mean(1, keepdim=True)
        return mean[:, 0], *quantize(similarity(pixels, mean)[..., 0], self.levels, self.quantizer)

    def forward(self, x: Tensor) -> Tensor:
        embedded = _precise(self.embed(x))
        with full_precision(x.device):
            mean, centres, encoding = self.count(embedded)
            counts = self.counts(torch.stack([centres, histogram(encoding)], 1)[..., None])
            mean = mean[:, :, None, None].expand(-1, -1, self.levels, -1)
            levels = self.describe(torch.cat([counts, mean], 1))
            if self.attention:
                key, query, value = (layer(levels)[..., 0] for layer in self.attention)
                weights = (key.transpose(1, 2) @ query).softmax(2)
                levels = (value @ weights.transpose(1, 2))[..., None]
            levels = self.output(levels)[..., 0]
        return _as_map(encoding @ levels.transpose(1, 2), x)


class _TableFeatures(nn.Module):
    """One scale's co-occurrence tables to a feature for each of its G regions."""

    def __init__(self, channels: int, norm: Any) -> None:
        super().__init__()
        half = channels // 2
        self.counts = _level_features(3, channels)
        self.describe = nn.Sequential(
            conv(channels + half, half, norm, nn.ReLU), conv(half, half, norm)
        )

    def forward(self, means: Tensor, centres: Tensor, table: Tensor) -> Tensor:
        """(N, G, C), (N, G, levels) and (N, G, levels, levels) to (N, C / 2, G)."""
        neighbour, pixel = centres[:, :, None, :], centres[:, :, :, None]
        entries = torch.stack([neighbour.expand_as(table), pixel.expand_as(table), table], 1)
        counts = self.counts(entries.flatten(3))
        means = means.transpose(1, 2)[..., None].expand(-1, -1, -1, counts.shape[3])
        return self.describe(torch.cat([means, counts], 1)).mean(3)


class PyramidTexture(nn.Module):
    """PTFEM, co-occurrence statistics over s×s regions: (N, in_channels, H, W) to (N, C, H, W).

    Args:
        offset: how far down and to the right a pixel's neighbour is. The paper's is (0, 1).
    """

    def __init__(
        self,
        in_channels: int = 512,
        channels: int = 256,
        *,
        levels: int = 8,
        scales: Sequence[int] = (1, 2, 3, 6),
        offset: Sequence[int] = (1, 1),
        quantizer: str = "code",
        norm: Any = "BN",
    ) -> None:
        super().__init__()
        _check_levels(levels, quantizer)
        if min(scales, default=0) < 1 or len(offset) != 2 or min(offset) < 0:
            raise ValueError(
                "MODEL.STLNET.PTFEM.SCALES must be at least 1, and OFFSET two numbers from 0 up"
            )
        self.levels, self.scales, self.offset, self.quantizer = levels, scales, offset, quantizer
        self.multiple = math.lcm(*scales)
        self.embed = conv(in_channels, channels)
        self.tables = nn.ModuleList(_TableFeatures(channels, norm) for _ in scales)
        self.output = conv(len(scales) * (channels // 2), channels, norm, nn.ReLU)

    def divisible(self, x: Tensor) -> Tensor:
        """Pooled so that every scale cuts it into equal regions."""
        size = [(length(x, dim) // self.multiple).clamp(min=1) * self.multiple for dim in (2, 3)]
        return average_to(x, size if torch.jit.is_tracing() else [int(side) for side in size])

    def forward(self, x: Tensor) -> Tensor:
        embedded = _precise(self.divisible(self.embed(x)))
        with full_precision(x.device):
            features = self.region_features(embedded)
        return self.spread(features, x)

    def region_features(self, embedded: Tensor) -> list[Tensor]:
        """(N, C / 2, s²) for each scale, in three passes over the map however many there are."""
        images, channels, height, width = embedded.shape
        finest = self.multiple
        cut = images, finest, height // finest, finest, width // finest, channels
        blocks = embedded.permute(0, 2, 3, 1).reshape(cut).sum(2).sum(3).permute(0, 3, 1, 2)
        blocks = blocks / (cut[2] * cut[4])
        means = [_as_pixels(F.avg_pool2d(blocks, finest // scale)) for scale in self.scales]
        cosines = similarity(_as_pixels(embedded), torch.cat(means, 1))

        features = []
        for scale, mean, cosine, layers in zip(
            self.scales,
            means,
            cosines.split([scale * scale for scale in self.scales], 2),
            self.tables,
            strict=True,
        ):
            rows, columns = height // scale, width // scale
            # Of a pixel's cosines with every region's mean, keep the one with its own region's.
            cosine = cosine.reshape(images, scale, rows, scale, columns, scale * scale)
            region = torch.arange(scale * scale, device=cosine.device).view(scale, 1, scale, 1, 1)
            cosine = cosine.gather(5, region.expand(images, -1, rows, -1, columns, -1))
            values = cosine.transpose(2, 3).reshape(images, scale * scale, rows * columns)
            centres, encoding = quantize(values, self.levels, self.quantizer)
            encoding = encoding.reshape(images, scale * scale, rows, columns, self.levels)
            features.append(layers(mean, centres, co_occurrence(encoding, self.offset)))
        return features

    def spread(self, features: list[Tensor], like: Tensor) -> Tensor:
        """The last conv commutes with the resizes, which together are one matrix product."""
        weights = self.output.weight.flatten(1).chunk(len(self.scales), 1)
        regions = torch.cat(
            [w @ of_scale for w, of_scale in zip(weights, features, strict=True)], 2
        )
        shares = []
        for scale in self.scales:
            down, across = (
                bilinear_matrix(scale, side, features[0], align_corners=True)
                for side in like.shape[2:]
            )
            shares.append((down[:, None, :, None] * across[:, None, :]).reshape(-1, scale * scale))
        pixels = torch.cat(shares, 1).expand(regions.shape[0], -1, -1) @ regions.transpose(1, 2)
        mixed = _as_map(pixels, like)
        return (mixed if self.output.norm is None else self.output.norm(mixed)).relu_()


class TextureBranch(nn.Module):
    """Low-level features, (N, in_channels, H, W), to (N, out_channels, H, W) with their texture.

    Args:
        tem, ptfem: further arguments for :class:`TextureEnhancement` and :class:`PyramidTexture`,
            or None to leave that module out.
    """

    def __init__(
        self,
        in_channels: int = 768,
        channels: int = 256,
        *,
        norm: Any = "BN",
        tem: Mapping[str, Any] | None = _DEFAULTS,
        ptfem: Mapping[str, Any] | None = _DEFAULTS,
    ) -> None:
        super().__init__()
        self.entry = conv(in_channels, channels, norm, nn.ReLU)
        self.out_channels, self.tem, self.ptfem = channels, None, None
        if tem is not None:
            self.tem = TextureEnhancement(channels, norm=norm, **tem)
            self.out_channels += channels
        if ptfem is not None:
            self.ptfem = PyramidTexture(self.out_channels, channels, norm=norm, **ptfem)
            self.out_channels += channels

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        for module in (self.tem, self.ptfem):
            x = x if module is None else torch.cat([module(x), x], 1)
        return x
