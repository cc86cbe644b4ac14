"""Reading a label map's pixels, which are numbers and must never be scaled."""

import math
from pathlib import Path

import cv2
import numpy as np
import tifffile

from .images import MAX_PIXELS, has_16_bits, opened_image, read_with_opencv
from .tiff import is_tiff

__all__ = ["read_label_map"]

_SEVERAL_PAGES = "it has several pages or channels, and a label map must have one"


def read_label_map(path: str | Path, *, colours: bool = False) -> np.ndarray:
    """(H, W) integers: grey values, palette indices, or one number for each colour.

    Args:
        colours: give every pixel as 0xRRGGBB, even in a grey or palette image.
    """
    try:
        with open(path, "rb") as file:
            tiff = is_tiff(file.read(4))
    except OSError as error:
        raise ValueError(f"Cannot read the label map {path}: {error}") from error
    pixels = (_tiff_pixels if tiff else _other_pixels)(path, colours)
    if pixels.dtype.kind == "f":
        if not (np.abs(pixels) < 2.0**62).all() or (pixels != np.rint(pixels)).any():
            raise ValueError("it holds fractions, and a label map must hold whole numbers")
        pixels = pixels.astype(np.int64)
    elif pixels.dtype.kind == "b":
        pixels = (pixels > 0).astype(np.uint8) * np.uint8(255 if colours else 1)
    if pixels.ndim == 2:
        return pixels.astype(np.int32) * 0x010101 if colours else pixels
    return _one_number(pixels, colours)


def _one_number(pixels: np.ndarray, colours: bool) -> np.ndarray:
    """From (H, W, C) grey or RGB, with or without alpha."""
    bands = list(np.moveaxis(pixels, 2, 0))
    if len(bands) in (2, 4):
        alpha = bands.pop()
        if alpha.min() != alpha.max() and not any(band.any() for band in bands) and not colours:
            return alpha  # The mask is drawn in black on a clear ground.
        if alpha.any():  # Some tools leave alpha at 0 throughout.
            bands = [band * (alpha > 0) for band in bands]
    if not colours and all((band == bands[0]).all() for band in bands[1:]):
        return bands[0]
    if min(band.min() for band in bands) < 0 or (top := max(b.max() for b in bands)) >= 2**16:
        raise ValueError("its colours are outside 0 to 65535")
    bits, kind = (8, np.int32) if top < 256 else (16, np.int64)
    red, green, blue = (band.astype(kind) for band in (bands * 3)[:3])
    return red << 2 * bits | green << bits | blue


def _other_pixels(path: str | Path, colours: bool) -> np.ndarray:
    with opened_image(path) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ValueError(_SEVERAL_PAGES)
        several = len(image.getbands()) > 1
        if several and has_16_bits(image):
            deep = read_with_opencv(path, cv2.IMREAD_UNCHANGED)
            return deep[..., [2, 1, 0, 3][: deep.shape[2]]]
        if image.mode == "PA" or (image.mode == "P" and colours):
            return np.asarray(image.convert("RGB"))
        return np.asarray(image.convert("RGBA") if several and image.mode != "RGB" else image)


def _tiff_pixels(path: str | Path, colours: bool) -> np.ndarray:
    try:
        with tifffile.TiffFile(path) as tiff:
            series = tiff.series[0]
            sides = dict(zip(series.axes, series.shape, strict=True))
            height, width, samples = sides["Y"], sides["X"], sides.get("S", 1)
            if height * width > MAX_PIXELS:
                raise ValueError(f"{width}×{height} is over {MAX_PIXELS:,} pixels")
            pages = math.prod(series.shape) // (height * width * samples)
            if pages > 1 or samples > 4 or len(tiff.series) > 1:
                raise ValueError(_SEVERAL_PAGES)
            order = [series.axes.index(axis) for axis in "YXS" if axis in sides]
            pixels = np.moveaxis(series.asarray(), order, range(len(order)))
            pixels = pixels.reshape((height, width, samples) if samples > 1 else (height, width))
            palette = series.keyframe.colormap
            if colours and palette is not None and samples == 1:
                return (palette >> 8 if palette.max() > 255 else palette).T[pixels]
            if pixels.dtype.kind not in "biuf":
                raise ValueError(f"it holds {pixels.dtype} values")
            return pixels
    except Exception as error:  # Each of tifffile's codecs has errors of its own.
        raise ValueError(f"Cannot read the label map {path}: {error}") from error
