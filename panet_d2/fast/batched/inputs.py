"""From detectron2's list of dicts to a few padded tensors, packed on the host and sent once."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.structures import Instances, PolygonMasks
from torch import Tensor

from ...masks.polygons import polygon_edges
from ...masks.rectangles import RectangleMasks

__all__ = ["Images", "Masks", "Objects", "pack_images", "pack_objects"]


class Images(NamedTuple):
    """The padding in ``pixels`` is not initialised.

    Attributes:
        pixels: (N, C, H / D, D, W / D, D), for the backbone's divisibility D. The compiler then
            knows that every level's size is a whole number.
        extents: (N, 2): each image's own width and height.
    """

    pixels: Tensor
    extents: Tensor

    def normalized(self, mean: Tensor, std: Tensor) -> Tensor:
        """(N, C, H, W), with zeros for padding."""
        pixels = self.pixels.flatten(4, 5).flatten(2, 3)
        rows, columns = (torch.arange(side, device=pixels.device) for side in pixels.shape[2:])
        width, height = self.extents[:, None, None, None].unbind(4)
        return torch.where((rows[:, None] < height) & (columns < width), (pixels - mean) / std, 0)


class Masks(NamedTuple):
    """All objects' masks, each as polygon edges or as rectangles.

    Attributes:
        spans: (N, G, 4): an object's first edge and count of edges, and the same for rectangles.
        limits: on the host: the most edges, parts and rectangles of any object, and then a height
            and width that hold every rectangle.
    """

    spans: Tensor
    edges: Tensor
    rectangles: Tensor
    limits: Tensor


class Objects(NamedTuple):
    """``boxes`` is (N, G, 4) and ``classes`` (N, G). Padding has no area, and class -1."""

    boxes: Tensor
    classes: Tensor
    masks: Masks | None


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()  # From other memory, a copy may wait for the device.
    return tensor.to(device, non_blocking=True)


def pack_images(images: list[Tensor], backbone: Any, device: torch.device) -> Images:
    """On the canvas that detectron2 would give them: GroupNorm and attention see the padding."""
    constraints = getattr(backbone, "padding_constraints", {})
    step = max(constraints.get("size_divisibility", backbone.size_divisibility), 1)
    sides = (
        constraints.get("square_size") or max(x.shape[axis] for x in images) for axis in (1, 2)
    )
    down, across = (math.ceil(side / step) for side in sides)
    place = images[0].device if all(x.is_cpu for x in images) else device
    canvas = torch.empty(
        (len(images), len(images[0]), down * step, across * step),
        dtype=torch.uint8 if all(x.dtype == torch.uint8 for x in images) else torch.float32,
        device=place,
        pin_memory=place.type == "cpu" and device.type == "cuda",
    )
    for slot, image in zip(canvas, images, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = image
    extents = torch.tensor([[x.shape[2], x.shape[1]] for x in images], dtype=torch.float32)
    pixels = _upload(canvas.view(*canvas.shape[:2], down, step, across, step), device)
    return Images(pixels, _upload(extents, device))


def _padded(rows: list[Tensor], value: int = 0) -> Tensor:
    slots = max(*map(len, rows), 2)  # The compiler would treat 0 and 1 as cases of their own.
    return torch.stack(
        [F.pad(x.cpu(), [0, 0] * (x.dim() - 1) + [0, slots - len(x)], value=value) for x in rows]
    )


def pack_objects(targets: list[Instances], with_masks: bool, device: torch.device) -> Objects:
    boxes = _padded([objects.gt_boxes.tensor for objects in targets])
    classes = _padded([objects.gt_classes.long() for objects in targets], -1)
    masks = _pack_masks(targets, device) if with_masks else None
    return Objects(_upload(boxes, device), _upload(classes, device), masks)


def _pack_masks(targets: list[Instances], device: torch.device) -> Masks:
    # Neither table is ever shorter than two rows, and that of the rectangles ends in an empty one.
    edges, rectangles = [np.zeros((2, 5))], [torch.zeros(1, 4, dtype=torch.long)]
    spans = [torch.zeros(len(objects), 4, dtype=torch.long) for objects in targets]
    for span, objects in zip(spans, targets, strict=True):
        if len(objects) and isinstance(objects.gt_masks, PolygonMasks):
            by_object = [polygon_edges(parts) for parts in objects.gt_masks.polygons]
            span[:, 1] = torch.tensor([len(outline) for outline in by_object])
            span[:, 0] = span[:, 1].cumsum(0) - span[:, 1] + sum(map(len, edges))
            edges.append(np.concatenate(by_object))
        elif len(objects):
            masks = RectangleMasks.of(objects.gt_masks, objects.image_size).to("cpu")
            span[:, 2:] = masks.spans + torch.tensor([sum(map(len, rectangles)), 0])
            # ROIAlign repeats an image's last row and column. A larger canvas must hold that.
            at_border = masks.rectangles[:, 2:] == torch.tensor(masks.image_size[::-1])
            rectangles.append(masks.rectangles + F.pad(at_border.long(), (2, 0)))
    table, all_spans = torch.from_numpy(np.concatenate(edges)), _padded(spans)
    most = all_spans[..., 1].max(), table[:, 4].max() + 1, all_spans[..., 3].max()
    canvas = (max(objects.image_size[axis] for objects in targets) + 1 for axis in (0, 1))
    tensors = all_spans, table, torch.cat([*rectangles, rectangles[0]])
    sent = (_upload(tensor, device) for tensor in tensors)
    return Masks(*sent, limits=torch.tensor([*map(int, most), *canvas]))  # type: ignore[misc]
