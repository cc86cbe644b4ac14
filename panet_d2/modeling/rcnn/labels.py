"""Each stage's own rule for which boxes are its examples, from an (R, G) table of IoUs."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["class_overlaps", "fine_tuning_labels", "regression_examples", "sample_windows"]


def _best(overlaps: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's best IoU and that object's index; G where there is no object."""
    return F.pad(overlaps, (0, 1)).max(1)


def fine_tuning_labels(overlaps: Tensor, classes: Tensor, background: int) -> Tensor:
    best, owner = _best(overlaps)
    return torch.where(best >= 0.5, F.pad(classes, (0, 1))[owner], background)


def sample_windows(labels: Tensor, background: int, count: int) -> Tensor:
    """A quarter positives, which repeat if there are too few, and the rest background."""
    pools = (labels != background).nonzero()[:, 0], (labels == background).nonzero()[:, 0]
    drawn = [
        pool[torch.randperm(max(len(pool), wanted))[:wanted] % len(pool)]
        for pool, wanted in zip(pools, (count // 4, count - count // 4), strict=True)
        if len(pool)
    ]
    return torch.cat([pools[0][:0], *drawn])


def class_overlaps(overlaps: Tensor, classes: Tensor, count: int) -> Tensor:
    """(R, K): each box's best IoU with an object of each class."""
    table = overlaps.new_zeros(len(overlaps), count)
    return table.scatter_reduce_(1, classes.expand_as(overlaps), overlaps, "amax")


def regression_examples(overlaps: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes that lie close on an object, and those objects."""
    best, owner = _best(overlaps)
    return (best > 0.6).nonzero()[:, 0], owner[best > 0.6]
