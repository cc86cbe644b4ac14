"""ROIAlign over a pyramid of channels-last maps of any precision, with no copy of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layers.roi_align import FastROIAlign
from .checked import CHECKS, assert_same_function, example, launch, usable

__all__ = ["pool_levels"]


def pool_levels(
    maps: list[Tensor], rois: Tensor, levels: Tensor | None, pools: Any, use_kernel: bool
) -> Tensor:
    """(R, 5) ``rois`` from every map, as (L, R, C, H, W), or from their ``levels``, as (1, R, ...).

    Args:
        pools: each map's ``ROIAlign``. They differ in their scale alone.
    """
    first, scales = pools[0], [pool.spatial_scale for pool in pools]
    settings = tuple(first.output_size), first.sampling_ratio, first.aligned
    maps = [x.to(maps[0].dtype) for x in maps]
    kind = maps[0].dtype, int(maps[0].shape[1]), levels is not None, *settings
    # The backward adds in whatever order the threads arrive.
    repeatable = torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled()
    if use_kernel and not repeatable and usable("ROIAlign", rois.device, *kind):
        return _by_kernel(maps, rois, levels, scales, *settings)
    return _plain(maps, rois, levels, pools)


def _plain(maps: Sequence[Tensor], rois: Tensor, levels: Tensor | None, pools: Any) -> Tensor:
    grids = []
    for level, (pool, x) in enumerate(zip(pools, maps, strict=True)):
        if levels is None:
            grids.append(FastROIAlign.forward(pool, x, rois))
        else:  # The other levels' boxes are emptied, as a large one would take long on a fine map.
            on_level = (levels == level)[:, None]
            grids.append(
                FastROIAlign.forward(pool, x, rois * on_level) * on_level[:, :, None, None]
            )
    return torch.stack(grids) if levels is None else sum(grids[1:], grids[0])[None]


def _by_kernel(maps: Sequence[Tensor], rois: Tensor, *settings: Any) -> Tensor:
    tables = [x.permute(0, 2, 3, 1) for x in maps]
    return _forward(tables, rois.float(), *settings).permute(0, 1, 4, 2, 3)


def _launch(
    maps: list[Tensor],
    cells: Tensor,
    rois: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    **constants: Any,
) -> None:
    _, regions, rows, columns, channels = cells.shape
    lanes, rois = 1 << (channels - 1).bit_length(), rois.contiguous()
    constants |= {"ROWS": rows, "COLUMNS": columns, "CHANNELS": channels, "LANES": lanes}
    constants |= {"OWN_LEVEL": levels is not None, "num_warps": min(max(lanes // 128, 1), 8)}
    for level, (x, scale) in enumerate(zip(maps, scales, strict=True)):
        tensors = (
            (cells[level], rois, rois) if levels is None else (cells, rois, levels.contiguous())
        )
        grid = (regions * rows * columns,)
        launch("roi_align", grid, x, *tensors, level, *x.shape[:3], scale, **constants)


@torch.library.custom_op("panet_d2::roi_align", mutates_args=())
def _forward(
    maps: list[Tensor],
    rois: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    size: Sequence[int],
    samples: int,
    aligned: bool,
) -> Tensor:
    cells = _empty_cells(maps, rois, levels, scales, size)
    cells = cells if levels is None else cells.zero_()
    maps = [x.contiguous() for x in maps]
    _launch(maps, cells, rois, levels, scales, SAMPLES=samples, ALIGNED=aligned, BACKWARD=False)
    return cells


@_forward.register_fake
def _empty_cells(
    maps: list[Tensor], rois: Tensor, levels: Tensor | None, scales: Any, size: Any, *_: Any
) -> Tensor:
    count = len(maps) if levels is None else 1
    return maps[0].new_empty(count, rois.shape[0], *size, maps[0].shape[3])


@torch.library.custom_op("panet_d2::roi_align_backward", mutates_args=())
def _backward(
    grad: Tensor,
    map_sizes: Sequence[int],
    rois: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    samples: int,
    aligned: bool,
) -> list[Tensor]:
    sums = [x.zero_() for x in _empty_maps(grad, map_sizes, dtype=torch.float32)]
    grad = grad.contiguous()
    _launch(sums, grad, rois, levels, scales, SAMPLES=samples, ALIGNED=aligned, BACKWARD=True)
    return [x.to(grad.dtype) for x in sums]


@_backward.register_fake
def _empty_maps(grad: Tensor, map_sizes: Sequence[int], *_: Any, dtype: Any = None) -> list[Tensor]:
    """``map_sizes`` has N, H and W of one map after another."""
    starts = range(0, len(map_sizes), 3)
    return [grad.new_empty(*map_sizes[i : i + 3], grad.shape[4], dtype=dtype) for i in starts]


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    maps, rois, levels, scales, _, *settings = inputs
    ctx.save_for_backward(rois, levels)
    ctx.map_sizes, ctx.settings = [side for x in maps for side in x.shape[:3]], (scales, *settings)


def _gradients(ctx: Any, grad: Tensor) -> tuple:
    return _backward(grad, ctx.map_sizes, *ctx.saved_tensors, *ctx.settings), *[None] * 6


_forward.register_autograd(_gradients, setup_context=_remember)


def _check(
    device: torch.device,
    dtype: torch.dtype,
    channels: int,
    own_level: bool,
    size: tuple[int, int],
    samples: int,
    aligned: bool,
) -> None:
    maps = [example(2, channels, side, side + 3, device=device).to(dtype) for side in (9, 5)]
    # One box is ordinary, one is empty, and one reaches far outside.
    boxes = [[1, 3.3, 2.1, 19.4, 15.2], [0, 7.3, 7.3, 7.3, 7.3], [0, -9.1, 5.2, 33.7, 29.9]]
    rois, scales = torch.tensor(boxes, device=device), [0.5, 0.25]
    levels = torch.tensor([0, 1, 1], device=device) if own_level else None
    pools = [FastROIAlign(size, scale, samples, aligned) for scale in scales]
    assert_same_function(
        lambda *maps: _by_kernel(maps, rois, levels, scales, size, samples, aligned),
        lambda *maps: _plain(maps, rois, levels, pools),
        maps,
    )


CHECKS["ROIAlign"] = _check
