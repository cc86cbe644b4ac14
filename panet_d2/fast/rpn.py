"""The stock RPN with less work on a CPU."""

import torch
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.structures import Boxes, Instances
from torch import Tensor

from .cpu.matching import best_overlaps
from .cpu.winograd import Winograd, best_tile
from .layers import runs_in_pieces
from .private import is_watched

__all__ = ["REPLACEMENTS"]


class FastRPNHead(StandardRPNHead):
    """In CPU inference, each band of the hidden map is used up while it is in the cache."""

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        conv, outputs = self.conv, (self.objectness_logits, self.anchor_deltas)
        usual = runs_in_pieces(conv, features[0]) and conv.is_ordinary_3x3 and conv.norm is None
        tile = usual and best_tile(features[0].shape, conv.out_channels)
        if not tile or any(map(is_watched, outputs)):
            return super().forward(features)
        hidden = Winograd(conv.weight, tile)
        logits, deltas = [], []
        for x in features:
            logits.append(x.new_empty(len(x), outputs[0].out_channels, *x.shape[2:]))
            deltas.append(x.new_empty(len(x), outputs[1].out_channels, *x.shape[2:]))
            x = x.contiguous(memory_format=torch.channels_last)
            for images, rows, piece in hidden.pieces(x):
                piece = conv.finish(piece, conv.bias)
                logits[-1][images, :, rows] = self.objectness_logits(piece)
                deltas[-1][images, :, rows] = self.anchor_deltas(piece)
        return logits, deltas


class FastRPN(RPN):
    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if not anchors[0].tensor.is_cpu or self.anchor_boundary_thresh >= 0:
            return super().label_and_sample_anchors(anchors, gt_instances)
        every, matcher = Boxes.cat(anchors), self.anchor_matcher
        cuts = torch.tensor(matcher.thresholds[1:-1])
        kinds = torch.tensor(matcher.labels, dtype=torch.int8)
        labels, matched = [], []
        for image in gt_instances:
            objects = image.gt_boxes if len(image) else Boxes(torch.zeros(1, 4))
            best, owner, favourites = best_overlaps(objects, every)
            label = kinds[torch.bucketize(best, cuts, right=True)]
            if matcher.allow_low_quality_matches:
                label[favourites] = 1
            labels.append(self._subsample_labels(label))
            matched.append(objects.tensor.index_select(0, owner))
        return labels, matched


REPLACEMENTS: dict[type, type] = {RPN: FastRPN, StandardRPNHead: FastRPNHead}
