"""The augmentation stage: what changes one training image, and what joins several."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances, Keypoints

from ..masks.rectangles import RectangleMasks

__all__ = ["Mosaic", "QuarterTurns", "ResizeToFit", "training_augmentations"]

Item = dict[str, Any]


class ResizeToFit(T.ResizeShortestEdge):
    """The stock resize, but that an image as thin as a line stays one pixel thick."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        resize = super().get_transform(image)
        if isinstance(resize, T.ResizeTransform):
            resize.new_h, resize.new_w = max(resize.new_h, 1), max(resize.new_w, 1)
        return resize


class QuarterTurns(T.Transform):
    """Anticlockwise, of an image of this height and width."""

    def __init__(self, height: int, width: int, count: int) -> None:
        self.height, self.width, self.count = height, width, count

    def apply_image(self, img: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.rot90(img, self.count))

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        for width in (self.width, self.height, self.width)[: self.count]:
            coords = np.stack([coords[:, 1], width - coords[:, 0]], 1)
        return coords


class RandomQuarterTurns(T.Augmentation):
    def get_transform(self, image: np.ndarray) -> T.Transform:
        return QuarterTurns(image.shape[0], image.shape[1], np.random.randint(4))


class RandomLevels(T.Augmentation):
    """Brightness, contrast and a little tint, as one table of values for each channel."""

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def get_transform(self, image: np.ndarray) -> T.Transform:
        gain, gamma = np.exp(np.random.uniform(-self.strength, self.strength, 2))
        tint = np.exp(np.random.uniform(-self.strength, self.strength, 3) / 4)
        table = 255 * (np.arange(256)[:, None] / 255) ** gamma * gain * tint
        table = table.clip(0, 255).round().astype(np.uint8)
        return T.ColorTransform(lambda pixels: table[pixels, np.arange(3)])


def training_augmentations(cfg: CfgNode, geometry: list, *, dense: bool) -> list:
    """``geometry`` is what detectron2 builds from the config: a crop, a resize and a flip.

    Args:
        dense: the targets are label maps.
    """
    jitter = cfg.INPUT.LARGE_SCALE_JITTER
    if jitter.ENABLED:
        size = jitter.SIZE or max(cfg.INPUT.MIN_SIZE_TRAIN)
        geometry = [
            T.ResizeScale(*jitter.SCALES, size, size),
            # Padding would add labels, with a value that differs between versions.
            T.RandomCrop("absolute", (size, size)) if dense else T.FixedSizeCrop((size, size)),
            *(step for step in geometry if isinstance(step, T.RandomFlip)),
        ]
    elif dense:  # As in DeepLab, the crop follows the resize.
        geometry = sorted(geometry, key=lambda step: not isinstance(step, T.ResizeShortestEdge))
    turns = [RandomQuarterTurns()] if cfg.INPUT.QUARTER_TURNS else []
    levels = [RandomLevels(cfg.INPUT.COLOUR_JITTER)] if cfg.INPUT.COLOUR_JITTER else []
    return [*geometry, *turns, *levels]


class Mosaic:
    """Now and then, four images at half their size in the place of one."""

    def __init__(self, share: float, void: int) -> None:
        if not 0 <= share <= 1:
            raise ValueError(f"INPUT.MOSAIC is {share}; it must be from 0 to 1")
        self.share, self.void = share, void

    def __call__(self, load: Callable[..., Item], index: int, others: np.ndarray) -> Item:
        """``load(index, scale)`` gives an augmented image; ``others`` are those it may join."""
        if np.random.random() >= self.share:
            return load(index, 1.0)
        parts = [load(one, 0.5) for one in (index, *np.random.choice(others, 3).tolist())]
        sizes = np.array([part["image"].shape[1:] for part in parts]).reshape(2, 2, 2)
        # The four meet in the middle, so that all padding is at the border.
        middle = sizes[0, :, 0].max(), sizes[:, 0, 1].max()
        size = int(middle[0] + sizes[1, :, 0].max()), int(middle[1] + sizes[:, 1, 1].max())
        corners = (middle - sizes * [[[1, 1], [1, 0]], [[0, 1], [0, 0]]]).reshape(4, 2)
        item = {**parts[0], "image": _tiled([part["image"] for part in parts], corners, size, 114)}
        if "sem_seg" in item:
            item["sem_seg"] = _tiled([part["sem_seg"] for part in parts], corners, size, self.void)
        if "instances" in item:
            item["instances"] = _joined([part["instances"] for part in parts], corners, size)
        return item


def _tiled(parts: list, corners: np.ndarray, size: tuple[int, int], fill: int) -> torch.Tensor:
    whole = parts[0].new_full((*parts[0].shape[:-2], *size), fill)
    for part, (top, left) in zip(parts, corners.tolist(), strict=True):
        whole[..., top : top + part.shape[-2], left : left + part.shape[-1]] = part
    return whole


def _joined(parts: list[Instances], corners: np.ndarray, size: tuple[int, int]) -> Instances:
    shifts = torch.from_numpy(corners[:, ::-1].copy())
    each = shifts.repeat_interleave(torch.tensor([len(part) for part in parts]), 0)
    whole = Instances(size, gt_classes=torch.cat([part.gt_classes for part in parts]))
    whole.gt_boxes = Boxes(torch.cat([part.gt_boxes.tensor for part in parts]) + each.repeat(1, 2))
    if parts[0].has("gt_masks"):
        masks = [RectangleMasks.of(part.gt_masks, part.image_size) for part in parts]
        whole.gt_masks = RectangleMasks.joined(masks, shifts, size)
    if parts[0].has("gt_keypoints"):
        points = torch.cat([part.gt_keypoints.tensor for part in parts])
        points[..., :2] += each[:, None]
        whole.gt_keypoints = Keypoints(points)
    return whole
