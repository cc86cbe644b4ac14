"""ROI heads that take their regions in chunks, so that memory does not grow with their number."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import cat
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from detectron2.modeling.roi_heads.keypoint_head import KRCNNConvDeconvUpsampleHead
from detectron2.modeling.roi_heads.mask_head import (
    MaskRCNNConvUpsampleHead,
    mask_rcnn_inference,
    mask_rcnn_loss,
)
from detectron2.structures import Instances
from torch import Tensor, nn

from ..modeling import PANetBoxHead, PANetMaskHead
from .layers import is_eager

__all__ = ["REPLACEMENTS"]

# Larger buffers come fresh from the system each time, and their page faults outweigh the work.
_CHUNK_BYTES = 26 << 20
_UPSAMPLED_AT_ONCE = 16


def _region_chunks(head: nn.Module, x: Any) -> list[tuple[slice, Any]]:
    """``x`` is a tensor or ``PooledLevels``, with the regions fourth from last."""
    if head.training or not x.is_cpu or not is_eager():
        return [(slice(None), x)]
    regions, *grid = x.shape[-4:]
    chunks = max(math.ceil(regions * math.prod(grid) * 4 / _CHUNK_BYTES), 1)
    bounds = itertools.pairwise(regions * number // chunks for number in range(chunks + 1))
    return [(slice(first, last), x.narrow(-4, first, last - first)) for first, last in bounds]


class FastBoxHead(FastRCNNConvFCHead):
    def forward(self, x: Any) -> Tensor:
        run = super().forward
        return cat([run(chunk) for _, chunk in _region_chunks(self, x)])


class FastPANetBoxHead(FastBoxHead, PANetBoxHead):
    pass


class FastMaskHead(MaskRCNNConvUpsampleHead):
    """Predicts each region's own class alone. The stock loss and inference take that one map."""

    def forward(self, x: Any, instances: list[Instances]) -> Any:
        if not is_eager():
            return super().forward(x, instances)
        classes = cat([i.gt_classes if self.training else i.pred_classes for i in instances])
        classes = classes if self.predictor.out_channels > 1 else torch.zeros_like(classes)
        logits = cat(
            [self._own_logits(chunk, classes[rows]) for rows, chunk in _region_chunks(self, x)]
        )
        if self.training:
            return {
                "loss_mask": mask_rcnn_loss(logits, instances, self.vis_period) * self.loss_weight
            }
        mask_rcnn_inference(logits.float(), instances)
        return instances

    def _own_logits(self, x: Any, classes: Tensor) -> Tensor:
        for number in range(1, len(self.conv_norm_relus) + 1):
            x = getattr(self, f"mask_fcn{number}")(x)
        return self._upsample_and_predict(x, classes)

    def _upsample_and_predict(self, x: Tensor, classes: Tensor) -> Tensor:
        """(R, C, H, W) to (R, 1, 2H, 2W). A 2×2 deconv of stride 2 is a 1×1 conv to 4C channels."""
        regions, _, height, width = x.shape
        deconv, channels = self.deconv, self.deconv.out_channels
        kernel = deconv.weight.permute(2, 3, 1, 0).reshape(4 * channels, -1, 1, 1)
        # Unlike indexing, these lookups sum their gradients in a fixed order.
        weight = F.embedding(classes, self.predictor.weight.flatten(1))[:, :, None]
        bias = F.embedding(classes, self.predictor.bias[:, None])[:, :, None]
        step = _UPSAMPLED_AT_ONCE if x.is_cpu else max(regions, 1)
        logits = []
        for part, own, shift in zip(
            x.split(step), weight.split(step), bias.split(step), strict=True
        ):
            cells = F.conv2d(part, kernel, deconv.bias.repeat(4)).relu_().permute(0, 2, 3, 1)
            logits.append(
                torch.baddbmm(shift, cells.reshape(len(part), 4 * height * width, channels), own)
            )
        grid = cat(logits).view(regions, height, width, 2, 2).permute(0, 1, 3, 2, 4)
        return grid.reshape(regions, 1, 2 * height, 2 * width)


class FastPANetMaskHead(FastMaskHead, PANetMaskHead):
    def _own_logits(self, x: Any, classes: Tensor) -> Tensor:
        x, branch = self.convs_and_branch(x)
        return self.merge_branch(self._upsample_and_predict(x, classes), branch)


class FastKeypointHead(KRCNNConvDeconvUpsampleHead):
    def layers(self, x: Any) -> Tensor:
        run = super().layers  # The stock loss cannot take channels-last logits.
        return cat([run(chunk) for _, chunk in _region_chunks(self, x)]).contiguous()


REPLACEMENTS: dict[type, type] = {
    KRCNNConvDeconvUpsampleHead: FastKeypointHead,
    FastRCNNConvFCHead: FastBoxHead,
    PANetBoxHead: FastPANetBoxHead,
    MaskRCNNConvUpsampleHead: FastMaskHead,
    PANetMaskHead: FastPANetMaskHead,
}
