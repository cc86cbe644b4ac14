"""TIFF files of any depth, layout and number of bands, as frames of (H, W, C)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from .intensity import to_8_bit

__all__ = ["Stack", "is_tiff", "stacks_of"]

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MOST_TRAILING_CHANNELS = 16
_COLOUR = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
# In these, every series is an image. A slide scanner's further ones are its label and overview.
_GENERAL_KINDS = ("generic", "uniform", "shaped", "imagej", "ome")


def is_tiff(start: bytes) -> bool:
    return start[:4] in _SIGNATURES


@dataclass
class Stack:
    """One series of a file.

    Attributes:
        axes: a letter for each axis of the series: Y, X, C for channels, and T for frames.
        unnamed_pages: it has several pages, and does not say if they are frames or channels.
    """

    series: Any
    axes: str
    unnamed_pages: bool

    def _length(self, axis: str) -> int:
        return math.prod(n for a, n in zip(self.axes, self.series.shape, strict=True) if a == axis)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Frames, height, width and channels, as stored."""
        return self._length("T"), self._length("Y"), self._length("X"), self._length("C")

    @property
    def orientation(self) -> int:
        return int(self.series.keyframe.tags.valueof("Orientation", 1))

    @property
    def has_alpha(self) -> bool:
        extra = tuple(self.series.keyframe.extrasamples)
        return extra in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))

    @property
    def needs_conversion(self) -> bool:
        """Its values are not yet brightnesses, as in a palette or CMYK file."""
        page = self.series.keyframe
        if page.photometric == PHOTOMETRIC.YCBCR:
            return page.compression != tifffile.COMPRESSION.JPEG
        plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
        return page.bitspersample < 8 or (page.bitspersample == 8 and not plain)

    def frames(self) -> Iterator[np.ndarray]:
        """Each as (H, W, C) uint8, upright and with the channels in the file's order."""
        page = self.series.keyframe
        count, height, width, channels = self.shape
        pixels = self.series.asarray(out="memmap" if count > 1 else None)
        order = sorted(range(len(self.axes)), key=lambda place: "TYXC".index(self.axes[place]))
        pixels = pixels.transpose(order)
        coloured = 3 if page.photometric in _COLOUR and channels <= 4 else 0
        for index in np.ndindex(pixels.shape[: self.axes.count("T")]):
            frame = np.asarray(pixels[index]).reshape(height, width, channels)
            if page.nodata:
                frame = np.where(frame == page.nodata, frame.dtype.type(0), frame)
            # Colours keep their balance. Other bands have no common unit, and each gets its scale.
            bands = [frame[..., :coloured]] * bool(coloured)
            bands += [frame[..., band : band + 1] for band in range(coloured, channels)]
            scaled = [to_8_bit(band) for band in bands]
            frame = scaled[0] if len(scaled) == 1 else np.concatenate(scaled, 2)
            inverted = page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample <= 8
            yield _upright(~frame if inverted else frame, self.orientation)


def _upright(frame: np.ndarray, orientation: int) -> np.ndarray:
    frame = frame.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else frame
    frame = frame[::-1] if orientation in (3, 4, 7, 8) else frame
    return frame[:, ::-1] if orientation in (2, 3, 6, 7) else frame


def stacks_of(file: tifffile.TiffFile, *, pages_are_channels: bool) -> list[Stack]:
    """The file's images, less its previews and the coarser levels of a pyramid."""
    if not file.series:
        raise ValueError("it holds no image")
    first, *rest = file.series
    rest = [s for s in rest if s.kind in _GENERAL_KINDS and not s.keyframe.subfiletype & 0b101]
    return [_stack(series, pages_are_channels) for series in (first, *rest)]


def _stack(series: Any, pages_are_channels: bool) -> Stack:
    axes, shape = series.axes.replace("S", "C"), series.shape
    if not {"Y", "X"} <= set(axes):
        raise ValueError(f"its axes are {series.axes}, and an image needs Y and X")
    # An (H, W, C) array that is saved with no further word becomes H pages of W × C.
    if axes == "QYX" and shape[2] <= _MOST_TRAILING_CHANNELS < min(shape[:2]):
        axes = "YXC"
    unnamed = axes in ("QYX", "IYX") and shape[0] > 1
    if unnamed and pages_are_channels:
        axes = "CYX"
    return Stack(series, "".join(axis if axis in "YXC" else "T" for axis in axes), unnamed)
