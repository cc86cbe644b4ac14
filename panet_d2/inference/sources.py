"""Whatever a user hands to a ``Predictor``, as frames."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image, ImageOps

from ..data.images import pil_to_bgr
from ..data.inputs import Frame, Input, files_in, read_frames
from ..data.intensity import to_8_bit

__all__ = ["Source", "frames_of", "is_one_image"]

Source = str | os.PathLike | np.ndarray | torch.Tensor | Image.Image | Iterable[Any]


def is_one_image(source: Source) -> bool:
    """As opposed to a folder, a video, a batch or a list."""
    if isinstance(source, str | os.PathLike):
        return not (Path(source).is_dir() or Input(Path(source)).is_video)
    if isinstance(source, np.ndarray | torch.Tensor):
        return source.ndim != 4
    return isinstance(source, Image.Image)


def frames_of(
    source: Source, cfg: CfgNode, threads: int, in_sequence: bool = False
) -> Iterator[Frame]:
    """The threads decode the files of a folder, or of a list of paths."""
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths):
        inputs = [Input(file) for path in paths for file in files_in(Path(path), in_sequence)]
        if paths and not inputs:
            raise ValueError(f"No images or videos in {', '.join(map(str, paths))}")
        as_channels = cfg.INPUT.PAGES_ARE_CHANNELS
        yield from read_frames(inputs, pages_are_channels=as_channels, threads=threads)
    elif isinstance(source, Image.Image):
        yield Frame(Input(), pil_to_bgr(ImageOps.exif_transpose(source)))
    elif isinstance(source, np.ndarray | torch.Tensor) and source.ndim != 4:
        array = _from_tensor(source, cfg) if isinstance(source, torch.Tensor) else source
        yield Frame(Input(), _as_read(array, cfg))
    elif isinstance(source, Iterable) and not isinstance(source, bytes | dict):
        for one in source:
            # A camera's loop may fill the same array again.
            reused = isinstance(source, Iterator) and isinstance(one, np.ndarray)
            yield from frames_of(np.array(one) if reused else one, cfg, 0, in_sequence)
    else:
        raise ValueError(
            f"Cannot predict on {type(source).__name__}; give a path, an array, a tensor, a PIL "
            "image, or a list of these"
        )


def _has_usable_bands(bands: int, cfg: CfgNode) -> bool:
    return bool(cfg.INPUT.CHANNELS) or bands in (1, 3, 4, len(cfg.MODEL.PIXEL_MEAN))


def _from_tensor(image: torch.Tensor, cfg: CfgNode) -> np.ndarray:
    """From torchvision's (C, H, W) RGB or RGBA to OpenCV's (H, W, C) BGR or BGRA."""
    planes, wanted = image[None] if image.ndim == 2 else image, len(cfg.MODEL.PIXEL_MEAN)
    if planes.ndim != 3 or not _has_usable_bands(len(planes), cfg):
        raise ValueError(f"A tensor must be (H, W) or ({wanted}, H, W), not {tuple(image.shape)}")
    planes = planes.detach().float() if planes.is_floating_point() else planes
    pixels = planes.permute(1, 2, 0).cpu().numpy()
    return pixels[..., [2, 1, 0]] if _is_colour(len(planes), cfg) else pixels.copy()


def _is_colour(bands: int, cfg: CfgNode) -> bool:
    """A fourth band is alpha, unless the model has a use for it."""
    return bands == 3 or (bands == 4 and len(cfg.MODEL.PIXEL_MEAN) == 3 and not cfg.INPUT.CHANNELS)


def _as_read(image: np.ndarray, cfg: CfgNode) -> np.ndarray:
    """An array of any depth, as its file would be read."""
    bands, wanted = np.atleast_3d(image).shape[2], len(cfg.MODEL.PIXEL_MEAN)
    if not (image.size and image.ndim in (2, 3) and _has_usable_bands(bands, cfg)):
        raise ValueError(f"An image must be (H, W) or (H, W, {wanted}), not {image.shape}")
    if bands == 1:
        return to_8_bit(np.atleast_3d(image)).repeat(3, axis=2)
    if _is_colour(bands, cfg):
        return to_8_bit(image[..., :3])
    # Bands other than colours have no common unit, so each gets its own scale.
    return np.stack([to_8_bit(image[..., band]) for band in range(bands)], 2)
