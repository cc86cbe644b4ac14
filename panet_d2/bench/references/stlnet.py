"""STLNet's texture modules step by step as defined, with full-size maps and no shortcut."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...modeling.stlnet.texture import PyramidTexture, TextureEnhancement

__all__ = ["DirectPyramidTexture", "DirectTextureEnhancement"]


def _encode(values: Tensor, count: int, kind: str) -> tuple[Tensor, Tensor]:
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    step = (high - low) / count
    centres = low + (torch.arange(count).to(values) + (1 if kind == "paper" else 0.5)) * step
    offsets = centres[..., None, :] - values[..., None]
    if kind == "paper":
        return centres, (1 - offsets.abs()) * ((offsets >= -0.5 / count) & (offsets < 0.5 / count))
    distances = offsets.abs()
    return centres, (1 - distances) * (distances < step[..., None])


class DirectTextureEnhancement(TextureEnhancement):
    def count(self, embedded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = embedded.mean((2, 3), keepdim=True)
        cosines = (F.normalize(mean, dim=1) * F.normalize(embedded, dim=1)).sum(1)
        return mean.flatten(1), *_encode(cosines.flatten(1), self.levels, self.quantizer)


class DirectPyramidTexture(PyramidTexture):
    def region_features(self, embedded: Tensor) -> list[Tensor]:
        (images, _, height, width), (down, right), features = embedded.shape, self.offset, []
        for scale, layers in zip(self.scales, self.tables, strict=True):
            rows, columns = height // scale, width // scale
            means = F.adaptive_avg_pool2d(embedded, scale)
            spread = F.interpolate(means, (height, width))
            cosines = (F.normalize(spread, dim=1) * F.normalize(embedded, dim=1)).sum(1)
            regions = cosines.view(images, scale, rows, scale, columns).transpose(2, 3)
            values = regions.reshape(images, scale * scale, -1)
            centres, encoding = _encode(values, self.levels, self.quantizer)
            encoding = encoding.unflatten(2, (rows, columns))
            pixel = encoding[:, :, : rows - down, : columns - right, :, None]
            table = (pixel * encoding[:, :, down:, right:, None, :]).sum((2, 3))
            table = table / (table.sum((2, 3), keepdim=True) + 1e-6)
            features.append(layers(means.flatten(2).transpose(1, 2), centres, table))
        return features

    def spread(self, features: list[Tensor], like: Tensor) -> Tensor:
        maps = (x.unflatten(2, (s, s)) for x, s in zip(features, self.scales, strict=True))
        resized = [
            F.interpolate(x, like.shape[2:], mode="bilinear", align_corners=True) for x in maps
        ]
        return self.output(torch.cat(resized, 1))
