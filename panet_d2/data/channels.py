"""From the channels that an image has to those that a model takes.

Pixels are (H, W, C) uint8. With three channels they are BGR; any other number is in file order.
"""

from collections.abc import Callable, Sequence

import numpy as np

__all__ = ["as_picture", "in_threes", "is_transparency", "select_channels"]


def is_transparency(band: np.ndarray) -> bool:
    """Whether an alpha band only marks where the image is. Many files keep infrared there."""
    return bool(((band == 0) | (band == 255)).all())


def select_channels(
    pixels: np.ndarray, picked: Sequence[int], count: int, name: str | None = None
) -> np.ndarray:
    """The pixels for a model of ``count`` channels. ``picked`` is ``INPUT.CHANNELS``."""
    present = pixels.shape[2]
    if not picked and present == count:
        return pixels
    if not picked and count == 3 and present in (2, 4) and is_transparency(pixels[..., -1]):
        picked = range(present - 1)
    places = [2 - channel if present == 3 else channel for channel in picked]
    places *= 3 if len(places) == 1 else 1
    if len(places) != count or not all(0 <= place < present for place in places):
        raise ValueError(
            f"{name or 'The image'} has {present} channels, and the model takes {count}. "
            f"INPUT.CHANNELS picks some, counting from 0; it is {list(picked)}"
        )
    return pixels.take(places[::-1] if count == 3 else places, 2)


def in_threes(change: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray) -> np.ndarray:
    """Apply a change that is made for colour images. Pillow would take a fourth band for alpha."""
    count = pixels.shape[2]
    if count == 3:
        return change(pixels)
    groups = np.arange(-(-count // 3) * 3).reshape(-1, 3) % count
    changed = [change(np.ascontiguousarray(pixels[..., group])) for group in groups]
    return np.concatenate(changed, 2)[..., :count]


def as_picture(pixels: np.ndarray) -> np.ndarray:
    """BGR for people to look at. The channels take turns at red, green and blue."""
    if pixels.shape[2] == 3:
        return pixels
    if pixels.shape[2] == 4 and is_transparency(pixels[..., 3]):
        pixels = pixels[..., :3]
    return np.stack([pixels[..., first::3].max(2, initial=0) for first in (2, 1, 0)], 2)
