"""ROI heads that take their regions in chunks, so that memory does not grow with their number."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import ROIAlign, cat
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from detectron2.modeling.roi_heads.keypoint_head import KRCNNConvDeconvUpsampleHead
from detectron2.modeling.roi_heads.mask_head import (
    MaskRCNNConvUpsampleHead,
    mask_rcnn_inference,
    mask_rcnn_loss,
)
from detectron2.structures import Instances
from torch import Tensor, nn

from ..layers.eager import is_eager
from ..layers.level_fusion import FUSIONS, LevelFusion, scaled
from ..layers.pooler import PooledLevels
from ..layers.stand_ins import stock_type
from ..modeling import PANetBoxHead, PANetMaskHead
from .cpu.batch_sizes import even_slices
from .cpu.pooled_conv import pooled_conv
from .layers import FastConv2d, onednn_for, runs_in_pieces
from .private import is_watched, pointwise

__all__ = ["REPLACEMENTS", "FastMaskHead"]

# Larger buffers come fresh from the system each time, and their page faults outweigh the work.
_CHUNK_BYTES = 26 << 20
_SMALLEST_CHUNK_BYTES = 2 << 20  # Below this, the calls outweigh it.
_UPSAMPLED_AT_ONCE = 16
_CELLS_IN_THE_CACHE = 112 * 49  # One chunk of a Winograd convolution on 256 channels.


def _region_chunks(
    head: nn.Module, x: Any, images: int = 1, scale: int = 1
) -> list[tuple[slice, Any]]:
    """``x`` is a tensor or ``PooledLevels``, with the regions fourth from last.

    A chunk holds about one image's regions at most, so a batch needs no more memory than that.
    """
    if head.training or not x.is_cpu or not is_eager():
        return [(slice(None), x)]
    regions, *grid = x.shape[-4:]
    size = regions * math.prod(grid) * 4
    images = len(x.features[0]) if isinstance(x, PooledLevels) else images
    by_image = min(images, size // _SMALLEST_CHUNK_BYTES)
    chunks = max(math.ceil(size / (scale * _CHUNK_BYTES)), by_image, 1)
    return [
        (rows, x.narrow(-4, rows.start, rows.stop - rows.start))
        for rows in even_slices(regions, chunks)
    ]


def _in_the_cache(regions: int, grid: tuple[int, ...]) -> list[slice]:
    step = max(_CELLS_IN_THE_CACHE // math.prod(grid), 1)
    return [slice(first, first + step) for first in range(0, regions, step)]


class FastLevelFusion(LevelFusion):
    """In CPU inference, a few regions at a time go from a level's map to the running result."""

    def forward(self, x: Any) -> Tensor:
        library = type(x) is PooledLevels and len(x.rois) and onednn_for(x.features[0])
        if not library or not all(
            runs_in_pieces(layer, x.features[0]) and layer.is_ordinary_3x3 for layer in self
        ):
            return super().forward(x)
        if not all(stock_type(pool) is ROIAlign and not is_watched(pool) for pool in x.poolers):
            return super().forward(x)
        _, regions, _, *grid = x.shape
        shape: tuple = regions, self[0].out_channels, *grid
        fused = torch.empty(shape, memory_format=torch.channels_last)
        for level, (pool, features) in enumerate(zip(x.poolers, x.features, strict=True)):
            layer: Any = self[level if len(self) > 1 else 0]
            weight, bias = layer.folded()
            pieces = _in_the_cache(regions, grid)
            for chosen, output in pooled_conv(library, features, x.rois, pool, weight, pieces):
                output = layer.finish(output, bias, relu=layer.activation is None)
                if level:
                    FUSIONS[self.fusion](fused[chosen], output, out=fused[chosen])
                else:
                    fused[chosen] = output
        return fused if self.gain is None else scaled(fused, self.gain())


class FastBoxHead(FastRCNNConvFCHead):
    def forward(self, x: Any) -> Tensor:
        if torch.is_grad_enabled() or not x.is_cpu or not is_eager():
            return super().forward(x)
        # Convs work in place, so their chunks can be larger, and their weights are prepared once.
        chunks = _region_chunks(self, x, scale=2 if self.conv_norm_relus else 1)
        return cat([self._in_place(chunk) for _, chunk in chunks])

    def _in_place(self, x: Any) -> Tensor:
        unwatched = not any(map(is_watched, self.modules()))
        for number, layer in enumerate(self):
            ours = unwatched and number > 0  # The first input is the caller's.
            if ours and isinstance(layer, FastConv2d):
                x = layer(x, reuse=True)
            elif ours and type(layer) is nn.Flatten and x.dim() == 4:
                x = _flatten_(x)
            else:
                x = layer(x)
        return x


def _flatten_(x: Tensor) -> Tensor:
    """``x.flatten(1)`` for channels-last regions, in their own memory."""
    if not x.is_contiguous(memory_format=torch.channels_last) or x.is_contiguous():
        return x.flatten(1)
    flat = x.permute(0, 2, 3, 1).flatten(1)
    for chosen in _in_the_cache(len(x), x.shape[2:]):
        flat[chosen] = x[chosen].flatten(1)
    return flat


class FastPANetBoxHead(FastBoxHead, PANetBoxHead):
    pass


class FastMaskHead(MaskRCNNConvUpsampleHead):
    """Predicts each region's own class alone. The stock loss and inference take that one map."""

    def forward(self, x: Any, instances: list[Instances]) -> Any:
        if not is_eager():
            return super().forward(x, instances)
        classes = cat([i.gt_classes if self.training else i.pred_classes for i in instances])
        chunks = _region_chunks(self, x, len(instances))
        logits = cat([self.own_logits(chunk, classes[rows]) for rows, chunk in chunks])
        if self.training:
            return {
                "loss_mask": mask_rcnn_loss(logits, instances, self.vis_period) * self.loss_weight
            }
        mask_rcnn_inference(logits.float(), instances)
        return instances

    def own_logits(self, x: Any, classes: Tensor) -> Tensor:
        """(R, C, H, W) and (R,) classes to each region's logits for its class, (R, 1, 2H, 2W)."""
        for number in range(1, len(self.conv_norm_relus) + 1):
            x = getattr(self, f"mask_fcn{number}")(x)
        return self._upsample_and_predict(x, classes)

    def _upsample_and_predict(self, x: Tensor, classes: Tensor) -> Tensor:
        """(R, C, H, W) to (R, 1, 2H, 2W). A 2×2 deconv of stride 2 is a 1×1 conv to 4C channels."""
        regions, _, height, width = x.shape
        deconv, channels = self.deconv, self.deconv.out_channels
        kernel = deconv.weight.permute(2, 3, 1, 0).reshape(4 * channels, -1, 1, 1)
        shift = deconv.bias.repeat(4)
        classes = classes if self.predictor.out_channels > 1 else torch.zeros_like(classes)
        # Unlike indexing, these lookups sum their gradients in a fixed order.
        weight = F.embedding(classes, self.predictor.weight.flatten(1))[:, :, None]
        bias = F.embedding(classes, self.predictor.bias[:, None])[:, :, None]

        def predict(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            if (library := onednn_for(x)) and not torch.is_grad_enabled():
                cells = library.conv(x, kernel, shift, pointwise(), relu=True)
            else:
                cells = F.conv2d(x, kernel, shift).relu_()
            cells = cells.permute(0, 2, 3, 1).reshape(x.shape[0], 4 * height * width, channels)
            return torch.baddbmm(bias, cells, weight)

        if x.is_cpu and is_eager():
            parts = (part.split(_UPSAMPLED_AT_ONCE) for part in (x, weight, bias))
            logits = list(map(predict, *parts))
        else:
            logits = [predict(x, weight, bias)]
        grid = cat(logits).view(regions, height, width, 2, 2).permute(0, 1, 3, 2, 4)
        return grid.reshape(regions, 1, 2 * height, 2 * width)


class FastPANetMaskHead(FastMaskHead, PANetMaskHead):
    def own_logits(self, x: Any, classes: Tensor) -> Tensor:
        x, branch = self.convs_and_branch(x)
        return self.merge_branch(self._upsample_and_predict(x, classes), branch)


class FastKeypointHead(KRCNNConvDeconvUpsampleHead):
    def layers(self, x: Any) -> Tensor:
        run = super().layers  # The stock loss cannot take channels-last logits.
        logits = cat([run(chunk) for _, chunk in _region_chunks(self, x)]).contiguous()
        # Keypoints take their type from the logits, and half precision would move them by pixels.
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


REPLACEMENTS: dict[type, type] = {
    LevelFusion: FastLevelFusion,
    KRCNNConvDeconvUpsampleHead: FastKeypointHead,
    FastRCNNConvFCHead: FastBoxHead,
    PANetBoxHead: FastPANetBoxHead,
    MaskRCNNConvUpsampleHead: FastMaskHead,
    PANetMaskHead: FastPANetMaskHead,
}
