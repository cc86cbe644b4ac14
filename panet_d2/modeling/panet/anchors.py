"""The anchors of the authors' released models."""

import math

import torch
from detectron2.modeling import ANCHOR_GENERATOR_REGISTRY
from detectron2.modeling.anchor_generator import BufferList, DefaultAnchorGenerator

__all__ = ["PANetRoundedAnchorGenerator"]


@ANCHOR_GENERATOR_REGISTRY.register()
class PANetRoundedAnchorGenerator(DefaultAnchorGenerator):
    """Each shape is rounded to whole pixels at the size of one stride, and only then enlarged."""

    def _calculate_anchors(self, sizes: list, aspect_ratios: list) -> BufferList:
        levels = []
        for stride, level_sizes, ratios in zip(self.strides, sizes, aspect_ratios, strict=True):
            widths = [round(stride / math.sqrt(ratio)) for ratio in ratios]
            shapes = torch.tensor([(w, round(w * r)) for w, r in zip(widths, ratios, strict=True)])
            halves = torch.cat([shapes * (size / stride / 2) for size in level_sizes])
            levels.append(torch.cat([-halves, halves], dim=1))
        return BufferList(levels)
