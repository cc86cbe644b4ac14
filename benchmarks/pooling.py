"""All-level pooling against torchvision's ROIAlign: four levels of 256 channels, 800×1216."""

import functools

import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from timing import interleaved
from torch import Tensor, nn

from panet_d2.fast import use_plain_path
from panet_d2.layers.pooler import MultiLevelROIPooler

STRIDES = (4, 8, 16, 32)


def pool(pooler: nn.Module, maps: list[Tensor], boxes: Boxes, grad: Tensor | None) -> None:
    with torch.set_grad_enabled(grad is not None):
        for level, grid in zip(maps, pooler(maps, [boxes]).unbind(), strict=True):
            if grad is not None:
                torch.autograd.grad(grid, level, grad)


def main() -> None:
    torch.manual_seed(0)
    maps = [torch.randn(1, 256, 800 // stride, 1216 // stride) for stride in STRIDES]
    for count, side, backward in (
        (1000, 7, False),
        (100, 14, False),
        (512, 7, True),
        (128, 14, True),
    ):
        corners = torch.rand(count, 2, 2).sort(1).values * torch.tensor([1216, 800])
        stock = ROIPooler(side, [1 / stride for stride in STRIDES], 2, "ROIAlignV2")
        ours = MultiLevelROIPooler(stock)
        jobs = {}
        # Each gets the layout that its own model hands it.
        for name, pooler, layout in (
            ("torchvision", use_plain_path(MultiLevelROIPooler(stock)), torch.contiguous_format),
            ("ours", ours, torch.channels_last),
            ("ours from NCHW maps", ours, torch.contiguous_format),
        ):
            inputs = [level.clone(memory_format=layout).requires_grad_() for level in maps]
            grad = (
                torch.randn(count, 256, side, side).clone(memory_format=layout)
                if backward
                else None
            )
            jobs[name] = functools.partial(pool, pooler, inputs, Boxes(corners.flatten(1)), grad)
        seconds = interleaved(dict(jobs), 7)
        times = (
            f"{n} {1000 * s:.0f} ms ({seconds['torchvision'] / s:.1f}×)" for n, s in seconds.items()
        )
        print(f"{count} boxes, {side}×{side}{', with backward' * backward}: {', '.join(times)}")


if __name__ == "__main__":
    main()
