"""Non-maximum suppression of masks (SOLOv2, section 3.3), and of a grid's neighbouring cells."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .full_precision import full_precision

__all__ = ["NMS_KINDS", "mask_nms", "point_nms"]

_DUPLICATE_IOU = 0.5


def point_nms(scores: Tensor) -> Tensor:
    """Zero the cells of (N, K, S, S) that score below their left, upper or upper-left neighbour."""
    return scores * (F.max_pool2d(scores, 2, stride=1, padding=1)[..., :-1, :-1] == scores)


def _gaussian(overlap: Tensor) -> Tensor:
    return torch.exp(-2 * overlap * overlap)  # As the code has it; the paper divides by its sigma.


def _matrix(kernel: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def decay(overlaps: Tensor, scores: Tensor) -> Tensor:
        survival = kernel(overlaps.amax(0)).clamp(min=1e-6)
        # Only a mask that overlaps another may lower its score, even if it is itself a duplicate.
        ratios = torch.where(overlaps > 0, kernel(overlaps) / survival[:, None], 1.0)
        return scores * ratios.amin(0).clamp(max=1)

    return decay


def _fast(overlaps: Tensor, scores: Tensor) -> Tensor:
    return scores * (overlaps.amax(0) <= _DUPLICATE_IOU)


def _hard(overlaps: Tensor, scores: Tensor) -> Tensor:
    kept = torch.ones_like(scores, dtype=torch.bool)
    for index, duplicates in enumerate(overlaps > _DUPLICATE_IOU):
        kept &= ~(duplicates & kept[index])
    return scores * kept


def _soft(overlaps: Tensor, scores: Tensor) -> Tensor:
    decay, waiting = _gaussian(overlaps + overlaps.T), torch.ones_like(scores, dtype=torch.bool)
    for _ in range(len(scores)):
        best = torch.where(waiting, scores, -1).argmax()
        waiting[best] = False
        scores = torch.where(waiting, scores * decay[best], scores)
    return scores


NMS_KINDS = {
    "gaussian": _matrix(_gaussian),
    "linear": _matrix(lambda overlap: 1 - overlap),
    "fast": _fast,
    "hard": _hard,
    "soft": _soft,
}


def mask_nms(masks: Tensor, classes: Tensor, scores: Tensor, kind: str = "gaussian") -> Tensor:
    """New scores for R boolean masks, which must come by falling score.

    "gaussian" and "linear" are Matrix NMS. The others are the paper's comparisons.
    """
    if not torch.jit.is_tracing() and not len(scores):
        return scores
    with full_precision(masks.device):
        pixels = masks.flatten(1).float()
        shared, areas = pixels @ pixels.transpose(0, 1), pixels.sum(1)
    rank = torch.arange(scores.shape[0], device=scores.device)
    rivals = (rank[:, None] < rank) & (classes[:, None] == classes)
    overlaps = shared / (areas[:, None] + areas - shared).clamp(min=1) * rivals
    return NMS_KINDS[kind](overlaps, scores)
