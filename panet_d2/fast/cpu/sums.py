"""A sparse linear map over the pixels of channels-last maps, as one vectorised pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["WeightedSums", "steps"]


def steps(count: int, axes_after: int = 0) -> Tensor:
    """0, 1, ... as indices, shaped to broadcast over this many later axes."""
    return torch.arange(count, dtype=torch.int32).view(-1, *[1] * axes_after)


class WeightedSums:
    """Each output row is a weighted sum of K rows of a table.

    Args:
        rows, weights: they broadcast to (..., K). The leading axes order the output rows.
    """

    def __init__(self, rows: Tensor, weights: Tensor) -> None:
        self.rows, self.weights = (
            values.flatten(0, -2).contiguous() for values in torch.broadcast_tensors(rows, weights)
        )

    def __call__(self, table: Tensor) -> Tensor:
        """The table's last axis runs along a row."""
        table = table.reshape(-1, table.shape[-1])
        return F.embedding_bag(self.rows, table, mode="sum", per_sample_weights=self.weights)
