"""The steps around a model that a GPU does faster than its host: resizing and pasting masks.

They are plain tensor code, which never waits for the device. Each is compared with the host's way
when it is first used, and gives way to that if it fails or differs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
import torch
import torch.nn.functional as F
from detectron2.data.transforms import ResizeTransform
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..data.channels import in_threes
from ..fast.giving_way import give_way
from ..masks.paste import paste_as_edges, paste_as_rle, rles_from_edges
from ..masks.rle import subtract

__all__ = ["add_mask_edges", "can_resize", "on_host", "resized_on_host", "uploaded"]

_LARGEST_PINNED = 1 << 27  # Pinned memory is never given back, so more bytes take the slow way.


class _OnTrial:
    """A step that gives None from the moment that it fails, or differs on its first use."""

    def __init__(self, name: str, step: Callable[..., Tensor], agrees: Callable[..., bool]) -> None:
        self.name, self.step, self.agrees = name, step, agrees
        self.checked = self.failed = False

    def __call__(self, *arguments: Any) -> Tensor | None:
        if self.failed:
            return None
        try:
            result = self.step(*arguments)
            if not (self.checked or self.agrees(result.cpu(), *arguments)):
                raise ValueError("its result differs")
        except torch.OutOfMemoryError:  # The next image may be smaller.
            return None
        except Exception as error:
            give_way(self.name, error)
            self.failed = True
            return None
        self.checked = True
        return result


def can_resize(old: Sequence[int], new: Sequence[int]) -> bool:
    """Not an image too large to hold as float32, nor a line, which PyTorch resizes wrongly."""
    return old[0] * old[1] <= 1 << 25 and min(*old, *new) >= 8


def resized_on_host(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """(H, W, C) uint8, by Pillow, as in training."""
    if pixels.shape[:2] == tuple(size):
        return pixels
    return in_threes(ResizeTransform(*pixels.shape[:2], *size).apply_image, pixels)


def _host_resize(image: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    return torch.tensor(resized_on_host(image.permute(1, 2, 0).numpy(), size)).permute(2, 0, 1)


def _upload_and_resize(image: Tensor, size: Sequence[int], device: torch.device) -> Tensor:
    if device.type == "cuda" and image.nbytes <= _LARGEST_PINNED:
        image = image.pin_memory()
    planes = image.to(device, non_blocking=True)[None]
    # Pillow resizes one axis at a time, and rounds halves up after each.
    for step in ((image.shape[1], size[1]), tuple(size)):
        if planes.shape[2:] != step:
            planes = F.interpolate(planes.float(), step, mode="bilinear", antialias=True)
            planes = planes.add_(0.5).floor_()
    return planes[0].to(torch.uint8)


def _resizes_alike(result: Tensor, *arguments: Any) -> bool:
    return bool((result.short() - _host_resize(*arguments)).abs().max() <= 2)


_RESIZE = _OnTrial("Resizing on the GPU", _upload_and_resize, _resizes_alike)


def uploaded(item: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """An input whose image has been resized, if it still had to be."""
    if "resize_to" not in item:
        return item
    item = dict(item)
    arguments = item["image"], item.pop("resize_to"), device
    image = _RESIZE(*arguments)
    return item | {"image": _host_resize(*arguments) if image is None else image}


def _pastes_alike(edges: Tensor, grids: Tensor, boxes: Tensor, sizes: np.ndarray) -> bool:
    first = (sizes == sizes[0]).all(1)
    arguments = grids.cpu().numpy()[first], boxes.cpu().numpy()[first], *sizes[0].tolist()
    ours, hosts = rles_from_edges(edges.numpy()[first], *arguments), paste_as_rle(*arguments)
    # Rounding may move a pixel or two.
    return all(
        _area(subtract(a, b)) + _area(subtract(b, a)) <= 2 + 1e-3 * _area(b)
        for a, b in zip(ours, hosts, strict=True)
    )


def _area(mask: Any) -> int:
    return int(mask_util.area(mask))


_PASTE = _OnTrial("Pasting masks on the GPU", paste_as_edges, _pastes_alike)


def add_mask_edges(found: list[Instances], sizes: list[tuple[int, int]]) -> None:
    """Paste a batch's ``mask_grids`` into images of these sizes, as the field ``mask_edges``."""
    counts = [len(instances) for instances in found]
    if not (sum(counts) and found[0].has("mask_grids")):
        return
    mask_sizes = np.repeat(sizes, counts, 0)
    scales = mask_sizes / np.repeat([instances.image_size for instances in found], counts, 0)
    boxes = torch.cat([instances.pred_boxes.tensor for instances in found])
    limits = torch.tensor(np.tile([scales[:, ::-1], mask_sizes[:, ::-1]], 2), dtype=torch.float32)
    scale, end = limits.to(boxes.device, non_blocking=True)
    boxes = torch.minimum(boxes * scale, end).clamp(min=0)
    edges = _PASTE(torch.cat([instances.mask_grids for instances in found]), boxes, mask_sizes)
    for instances, part in zip(found, () if edges is None else edges.split(counts), strict=False):
        instances.mask_edges = part


def on_host(outputs: list[dict[str, Any]], device: torch.device) -> list[dict[str, Any]]:
    """A batch's instances on the CPU, after one wait for all of them.

    A semantic model's scores stay where they are, and its (H, W) ``labels`` come instead.
    """

    def fetched(value: Any) -> Any:
        if isinstance(value, Boxes):
            return Boxes(fetched(value.tensor))
        if not isinstance(value, Tensor):
            return value.to("cpu") if hasattr(value, "to") else value
        value = value.float() if value.is_floating_point() else value
        return value.to("cpu", non_blocking=value.is_cuda and value.nbytes <= _LARGEST_PINNED)

    for output in outputs:
        if (instances := output.get("instances")) is not None:
            fields = {name: fetched(value) for name, value in instances.get_fields().items()}
            output["instances"] = Instances(instances.image_size, **fields)
        elif "sem_seg" in output:
            # On the CPU, ``max`` finds the index several times faster than ``argmax``.
            output["labels"] = fetched(output["sem_seg"].max(0).indices.to(torch.int16))
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return outputs
