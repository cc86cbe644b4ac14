"""The three heads. Each computes masks for the cells that are asked for, never for all S²."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor, nn

from ...choices import one_of
from ...layers.blocks import conv_block
from ...layers.resize import bilinear, positions

__all__ = ["DecoupledHead", "DynamicHead", "GridHead", "VanillaHead"]

_PRIOR = -math.log(99)
Size = Sequence[Any]


def _block(inputs: int, width: int, norm: str, kernel: int = 3) -> Conv2d:
    conv = conv_block(inputs, width, kernel, norm)
    nn.init.normal_(conv.weight, std=0.01)
    return conv


def _output(inputs: int, outputs: int, kernel: int, bias: float = _PRIOR) -> nn.Conv2d:
    conv = Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.constant_(conv.bias, bias)
    return conv


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=False)


def _dot(rows: Tensor, feature: Tensor) -> Tensor:
    """(R, C) with (C, H, W) gives (R, 1, H, W)."""
    shape = rows.shape[0], 1, feature.shape[1], feature.shape[2]
    return (rows @ feature.flatten(1)).reshape(shape)


def _mean_of_samples(x: Tensor, size: Size) -> Tensor:
    dense = [math.ceil(side / cells) for side, cells in zip(x.shape[2:], size, strict=True)]
    return F.avg_pool2d(bilinear(x, (dense[0] * size[0], dense[1] * size[1])), dense)


_ALIGNMENTS: dict[str, Any] = {
    "bilinear": bilinear,
    "max": F.adaptive_max_pool2d,
    "samples": _mean_of_samples,
}


class GridHead(nn.Module):
    """The class branch, and what the mask branches share.

    Args:
        strides: the stride that each level is resized to, before the head.
        grids: each level's S.
        coordinates: whether the mask branch sees x and y.
        alignment: how a map becomes S×S: "bilinear", "max" or "samples".
    """

    def __init__(
        self,
        *,
        in_channels: int,
        num_classes: int,
        strides: Sequence[int] = (8, 8, 16, 32, 32),
        grids: Sequence[int] = (40, 36, 24, 16, 12),
        width: int = 256,
        depth: int = 7,
        norm: str = "GN",
        coordinates: bool = True,
        alignment: str = "bilinear",
    ) -> None:
        super().__init__()
        if min(depth, *grids) < 1 or not set(strides) <= {4, 8, 16, 32}:
            raise ValueError(
                "MODEL.SOLO.NUM_CONVS and GRIDS must be at least 1, and STRIDES 4, 8, 16 or 32"
            )
        self.in_channels, self.width, self.depth, self.norm = in_channels, width, depth, norm
        self.strides, self.grids, self.coordinates = tuple(strides), tuple(grids), coordinates
        self.mask_strides = tuple(stride // 2 for stride in strides)
        self.alignment = one_of("MODEL.SOLO.ALIGNMENT", alignment, _ALIGNMENTS)
        self.class_tower = self._tower("")
        self.cls_score = _output(width, num_classes, 3)

    def _tower(self, axes: str) -> nn.Sequential:
        widths = [self.in_channels + len(axes) * self.coordinates, *[self.width] * self.depth]
        return nn.Sequential(*(_block(inputs, self.width, self.norm) for inputs in widths[:-1]))

    def _located(self, x: Tensor, axes: str) -> Tensor:
        """``x`` with a channel from -1 to 1 for each of these axes."""
        planes = [x.permute(0, 2, 3, 1)]
        for axis in axes * self.coordinates:
            steps = positions(x.shape[3 if axis == "x" else 2], x)
            ramp = (steps * 2 / steps[-1].clamp(min=1) - 1).to(x.dtype)
            ramp = ramp[:, None] if axis == "x" else ramp[:, None, None]
            planes.append(ramp.expand_as(planes[0][..., :1]))
        return torch.cat(planes, 3).permute(0, 3, 1, 2)

    def _on_grid(self, x: Tensor, level: int) -> Tensor:
        return _ALIGNMENTS[self.alignment](x, (self.grids[level],) * 2)

    def resized(self, pyramid: list[Tensor], canvas: Size) -> list[Tensor]:
        """Each level at its head stride, on a padded input of size ``canvas``."""
        return [
            bilinear(x, (canvas[0] // stride, canvas[1] // stride))
            for x, stride in zip(pyramid, self.strides, strict=True)
        ]

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Class logits, (N, K, S, S), for each resized level."""
        return [
            self.cls_score(self.class_tower(self._on_grid(x, level))).float()
            for level, x in enumerate(maps)
        ]

    def masks(
        self,
        pyramid: list[Tensor],
        maps: list[Tensor],
        cells: dict[int, list[Tensor]],
        size: Size | None = None,
    ) -> Iterator[Tensor]:
        """For each level in ``cells``: the (R, H, W) soft masks of each image's cells, joined.

        They are of ``size``, or else at the level's mask stride.
        """
        for level, chosen in cells.items():
            towers = self.towers(maps[level])
            yield torch.cat(
                [
                    self.cell_masks(level, [x[image] for x in towers], of_image, size)
                    for image, of_image in enumerate(chosen)
                ]
            )

    def towers(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def cell_masks(
        self, level: int, towers: list[Tensor], cells: Tensor, size: Size | None
    ) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def soft(logits: Tensor, size: Size | None) -> Tensor:
        """(R, 1, H, W) logits to probabilities. The sigmoid comes before the resize."""
        masks = logits.float().sigmoid()
        return (masks if size is None else bilinear(masks, size))[:, 0]


class VanillaHead(GridHead):
    """One output channel for each cell."""

    def __init__(self, **common: Any) -> None:
        super().__init__(**common)
        self.mask_tower = self._tower("xy")
        self.mask_outputs: Any = nn.ModuleList(_output(self.width, s * s, 1) for s in self.grids)

    def towers(self, x: Tensor) -> list[Tensor]:
        return [self.mask_tower(self._located(x, "xy"))]

    def cell_masks(
        self, level: int, towers: list[Tensor], cells: Tensor, size: Size | None
    ) -> Tensor:
        # A 1×1 conv commutes with the upsampling, so only the chosen rows' results are upsampled.
        output = self.mask_outputs[level]
        logits = _dot(F.embedding(cells, output.weight.flatten(1)), towers[0]).float()
        bias = F.embedding(cells, output.bias[:, None])[:, :, None, None]
        return self.soft(_doubled(logits + bias), size)


class DecoupledHead(GridHead):
    """A cell's mask is its column's times its row's. ``shared_tower`` is the Light variant."""

    def __init__(self, *, shared_tower: bool = False, **common: Any) -> None:
        super().__init__(**common)
        self.axes = ["xy"] if shared_tower else ["x", "y"]
        self.mask_towers = nn.ModuleList(self._tower(axes) for axes in self.axes)
        self.column_outputs: Any = nn.ModuleList(_output(self.width, s, 3) for s in self.grids)
        self.row_outputs: Any = nn.ModuleList(_output(self.width, s, 3) for s in self.grids)

    def towers(self, x: Tensor) -> list[Tensor]:
        return [
            _doubled(tower(self._located(x, axes)))
            for tower, axes in zip(self.mask_towers, self.axes, strict=True)
        ]

    def cell_masks(
        self, level: int, towers: list[Tensor], cells: Tensor, size: Size | None
    ) -> Tensor:
        side = self.grids[level]
        columns = self.factor(self.column_outputs[level], towers[0], cells % side, size)
        return columns * self.factor(self.row_outputs[level], towers[-1], cells // side, size)

    def factor(self, output: Any, tower: Tensor, lines: Tensor, size: Size | None) -> Tensor:
        """The soft masks of these rows or columns."""
        weight, bias = output.weight, output.bias
        if lines.is_cpu and not torch.jit.is_tracing():  # A GPU would rather do all than wait.
            # One line to spare, since a convolution needs an output.
            needed, lines = F.pad(lines, (0, 1)).unique(return_inverse=True)
            weight, bias, lines = weight[needed], bias[needed], lines[:-1]
        logits = F.conv2d(tower[None], weight, bias, padding=1).transpose(0, 1).contiguous()
        return self.soft(logits, size).index_select(0, lines)


class DynamicHead(GridHead):
    """SOLOv2: each cell predicts a 1×1 kernel, for one mask feature at stride 4.

    Args:
        feature_levels: how many levels, from stride 4 up, feed that feature.
    """

    def __init__(
        self,
        *,
        width: int = 512,
        depth: int = 4,
        kernel_dim: int = 256,
        feature_dim: int = 128,
        feature_levels: int = 4,
        **common: Any,
    ) -> None:
        super().__init__(width=width, depth=depth, **common)
        self.mask_strides = (4,) * len(self.grids)
        self.kernel_tower = self._tower("xy")
        self.kernel_output = _output(self.width, kernel_dim, 3, bias=0)
        self.mask_feature = nn.ModuleList()
        for level in range(feature_levels):
            first = self.in_channels + 2 * self.coordinates * (level == feature_levels - 1)
            steps: list[nn.Module] = []
            for inputs in [first, *[feature_dim] * (level - 1)]:
                steps.append(_block(inputs, feature_dim, self.norm))
                steps += [nn.Upsample(scale_factor=2, mode="bilinear")] * bool(level)
            self.mask_feature.append(nn.Sequential(*steps))
        self.mask_feature_output = _block(feature_dim, kernel_dim, self.norm, kernel=1)

    def masks(
        self,
        pyramid: list[Tensor],
        maps: list[Tensor],
        cells: dict[int, list[Tensor]],
        size: Size | None = None,
    ) -> Iterator[Tensor]:
        *finer, coarsest = pyramid[: len(self.mask_feature)]
        inputs = zip(self.mask_feature, [*finer, self._located(coarsest, "xy")], strict=True)
        feature = self.mask_feature_output(sum(path(x) for path, x in inputs))
        for level, chosen in cells.items():
            located = self._on_grid(self._located(maps[level], "xy"), level)
            kernels = self.kernel_output(self.kernel_tower(located)).flatten(2).transpose(1, 2)
            yield torch.cat(
                [
                    self.apply_kernels(kernels[n], feature[n], picked)
                    for n, picked in enumerate(chosen)
                ]
            )

    def apply_kernels(self, kernels: Tensor, feature: Tensor, cells: Tensor) -> Tensor:
        return self.soft(_dot(F.embedding(cells, kernels), feature), None)
