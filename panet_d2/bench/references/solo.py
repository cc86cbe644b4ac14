"""SOLO's heads as the paper describes them: all S² masks of every level, then a choice."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.resize import bilinear
from ...modeling.solo.heads import DecoupledHead, DynamicHead, VanillaHead

__all__ = ["DenseDecoupledHead", "DenseDynamicHead", "DenseVanillaHead"]


def _chosen(logits: Tensor, rows: Tensor, size: Any) -> Tensor:
    """At test all of (S², H, W) become masks first; in training only the positives do."""
    if size is None:
        return logits[rows].sigmoid()
    return bilinear(logits[None].sigmoid(), size)[0, rows]


class DenseVanillaHead(VanillaHead):
    def masks(
        self, pyramid: list[Tensor], maps: list[Tensor], cells: dict, size: Any = None
    ) -> Iterator[Tensor]:
        logits = [
            output(F.interpolate(self.towers(x)[0], scale_factor=2.0, mode="bilinear"))
            for x, output in zip(maps, self.mask_outputs, strict=True)
        ]
        for level, chosen in cells.items():
            pairs = zip(logits[level], chosen, strict=True)
            yield torch.cat([_chosen(of_image, rows, size) for of_image, rows in pairs])


class DenseDecoupledHead(DecoupledHead):
    def factor(self, output: Any, tower: Tensor, lines: Tensor, size: Any) -> Tensor:
        return _chosen(output(tower[None])[0], lines, size)


class DenseDynamicHead(DynamicHead):
    def apply_kernels(self, kernels: Tensor, feature: Tensor, cells: Tensor) -> Tensor:
        return _chosen(F.conv2d(feature[None], kernels[:, :, None, None])[0], cells, None)
