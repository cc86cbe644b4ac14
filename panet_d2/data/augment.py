"""The augmentation stage: what changes a training image, and its targets with it."""

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T

__all__ = ["QuarterTurns", "ResizeToFit", "training_augmentations"]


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
