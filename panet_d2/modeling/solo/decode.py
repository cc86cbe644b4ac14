"""From a grid's scores to final masks. While tracing, no step depends on how many there are."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...layers.resize import bilinear, bilinear_matrix

__all__ = ["candidates", "full_size_masks", "maskness"]

_MASKS_AT_ONCE = 16


def candidates(scores: Tensor, threshold: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From (K, S, S): the cells that pass, and for each candidate its place among them, its class
    and its score. A cell's mask is thus computed once, however many of its classes pass."""
    table = scores.flatten(1).transpose(0, 1)
    table = table * (table > threshold)
    passing = table > 0
    if torch.jit.is_tracing():  # Runtimes cannot take an empty batch, so one stays, at score 0.
        passing = passing | (torch.arange(table.numel()) == 0).view_as(table)
    cells = passing.any(1).nonzero()[:, 0]
    place, classes = passing[cells].nonzero().unbind(1)
    return cells, place, classes, table[cells[place], classes]


def maskness(soft: Tensor, least_area: int) -> Tensor:
    """The mean value inside each of (R, H, W) masks, or 0 for one of too few pixels."""

    def of(part: Tensor) -> Tensor:
        inside = (part > 0.5).to(part.dtype)
        area = inside.sum((1, 2))
        return (part * inside).sum((1, 2)) / area.clamp(min=1) * (area > least_area)

    if torch.jit.is_tracing() or not soft.is_cpu:
        return of(soft)
    return torch.cat([of(part) for part in soft.split(_MASKS_AT_ONCE)])


def full_size_masks(
    soft: Tensor, canvas: Sequence[Any], image: Sequence[Any], original: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """Resize (R, H, W) to the canvas, crop the image, resize to the original size and cut at 0.5.

    Returns:
        The boolean masks, and their (R, 4) boxes. An empty mask's box has no area.
    """

    def along(axis: int) -> Tensor:
        side = soft.shape[1 + axis]
        cropped = bilinear_matrix(side, canvas[axis], soft)[: image[axis]]
        return bilinear(cropped[None, None], (original[axis], side))[0, 0]

    down, across = along(0), along(1)
    if soft.is_cpu and not torch.jit.is_tracing():
        return _inside_their_boxes(soft, down, across)
    masks = down @ soft @ across.transpose(0, 1) > 0.5
    (x0, x1), (y0, y1) = (_extent(masks.any(axis)) for axis in (1, 2))
    return masks, torch.stack([x0, y0, x1, y1], 1).float()


def _extent(filled: Tensor) -> tuple[Tensor, Tensor]:
    steps = torch.arange(1, filled.shape[1] + 1, device=filled.device)
    return filled.float().argmax(1), (filled * steps).float().amax(1).long()


def _inside_their_boxes(soft: Tensor, down: Tensor, across: Tensor) -> tuple[Tensor, Tensor]:
    """A pixel can pass 0.5 only if it draws on a cell that does, so the rest are skipped."""
    # numpy's zeros take memory only where they are written to.
    masks = np.zeros((len(soft), len(down), len(across)), bool)
    boxes = np.zeros((len(soft), 4), np.float32)
    drawn_on = [matrix.numpy() > 0 for matrix in (down, across)]
    for mask, box, grid in zip(masks, boxes, soft, strict=True):
        x, y, width, height = cv2.boundingRect((grid > 0.5).numpy().view(np.uint8))
        rows = _span(drawn_on[0][:, y : y + height].any(1))
        columns = _span(drawn_on[1][:, x : x + width].any(1))
        ys, xs = _span(drawn_on[0][rows].any(0)), _span(drawn_on[1][columns].any(0))
        patch = (down[rows, ys] @ grid[ys, xs] @ across[columns, xs].T > 0.5).numpy()
        mask[rows, columns] = patch
        x, y, width, height = cv2.boundingRect(patch.view(np.uint8))
        box[:] = np.array([x, y, x + width, y + height]) + [columns.start, rows.start] * 2
    return torch.from_numpy(masks), torch.from_numpy(boxes)


def _span(flags: ArrayLike) -> slice:
    places = np.flatnonzero(flags)
    return slice(places[0], places[-1] + 1) if len(places) else slice(0, 0)
