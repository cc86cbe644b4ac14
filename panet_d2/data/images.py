"""Reading images: the one way for training, evaluation and prediction."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import psutil
import tifffile
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence

from .channels import is_transparency
from .intensity import to_8_bit
from .tiff import Stack, is_tiff, stacks_of

__all__ = [
    "MAX_PIXELS",
    "Bands",
    "count_pages",
    "has_16_bits",
    "image_bands",
    "image_header",
    "is_image",
    "list_files",
    "opened_image",
    "pil_to_bgr",
    "read_image",
    "read_pages",
    "read_record_image",
    "read_with_opencv",
]

MAX_PIXELS = 2**30
_BAND = 512
_LARGE_IMAGE_BYTES = 1 << 26
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".tif", ".tiff", ".bmp", ".webp"}
_SUFFIXES |= {".ppm", ".pgm", ".jp2", ".avif", ".gif"}
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # A JPEG's further pictures are previews or depth maps.
_pillow_limit = threading.Lock()


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def list_files(folder: Path) -> list[Path]:
    """The files at any depth, in order, less hidden ones and the litter that macOS zips carry."""
    found = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        path, linked = folder / entry.name, entry.is_symlink()
        if not (os.path.isdir(path) if linked else entry.is_dir()):  # That raises on a loop.
            found.append(path)
        elif not (linked and folder.resolve().is_relative_to(path.resolve())):
            found += list_files(path)
    return found


@contextmanager
def _reading(path: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file can make a decoder raise almost anything.
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def _check_size(height: int, width: int, channels: int = 1) -> None:
    if height * width > MAX_PIXELS or height * width * channels > 4 * MAX_PIXELS:
        bands = f" in {channels} channels" if channels > 4 else ""
        raise ValueError(f"{width}×{height}{bands} is over {MAX_PIXELS:,} pixels")


def _open(path: str | Path) -> ImageFile.ImageFile:
    """With our pixel limit instead of Pillow's lower one, which is a global setting."""
    with _pillow_limit, warnings.catch_warnings(action="ignore"):  # They are about odd metadata.
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def opened_image(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """Pillow's view of a file. Whatever goes wrong in the block becomes an error that names it."""
    with _reading(path), _open(path) as image:
        _check_size(image.height, image.width)
        yield image


@contextmanager
def _opened(
    path: str | Path, pages_are_channels: bool
) -> Iterator[list[Stack] | ImageFile.ImageFile]:
    """A TIFF's stacks, or Pillow's view of any other file and of a TIFF that needs converting."""
    with _reading(path):
        try:
            image = _open(path)
        except (OSError, ValueError, SyntaxError):
            with open(path, "rb") as file:
                if not is_tiff(file.read(4)):
                    raise
        else:
            with image:
                if image.format != "TIFF":
                    _check_size(image.height, image.width)
                    yield image
                    return
        with tifffile.TiffFile(path) as tiff:
            stacks = stacks_of(tiff, pages_are_channels=pages_are_channels)
            for stack in stacks:
                _check_size(*stack.shape[1:])
            if stacks[0].needs_conversion and stacks[0].series.kind not in ("imagej", "ome"):
                with _open(path) as image:
                    yield image
            else:
                yield stacks


def _count(source: list[Stack] | ImageFile.ImageFile) -> int:
    if isinstance(source, list):
        return sum(stack.shape[0] for stack in source)
    return getattr(source, "n_frames", 1) if source.format in (*_ANIMATED, "TIFF") else 1


def _require_one_frame(source: list[Stack] | ImageFile.ImageFile) -> None:
    if (count := _count(source)) > 1:
        raise ValueError(f"it is a stack of {count} frames, where one image is needed")


def image_header(path: str | Path) -> tuple[int, int, int]:
    """Height and width as stored, and the EXIF orientation (1 is upright). It decodes nothing."""
    with _opened(path, pages_are_channels=True) as source:
        _require_one_frame(source)
        if isinstance(source, list):  # A TIFF is always read upright.
            _, height, width, _ = source[0].shape
            return (width, height, 1) if source[0].orientation > 4 else (height, width, 1)
        # For a PNG with no EXIF up front, getexif would decode the file in search of one.
        turn = source.getexif().get(ExifTags.Base.Orientation) if "exif" in source.info else 1
        return source.height, source.width, turn if turn and turn in range(9) else 1


class Bands(NamedTuple):
    """What a file holds, if it is one image."""

    channels: int  # Grey counts as 3, since it is read as colour.
    unnamed_pages: bool = False  # They are pages, which the file does not call channels.
    transparency: bool = False  # It has one more, an alpha band of nothing but on and off.


def image_bands(path: str | Path) -> Bands:
    with _opened(path, pages_are_channels=True) as source:
        if not isinstance(source, list):
            return Bands(3)
        stack = source[0]
        masked = stack.has_alpha and is_transparency(next(stack.frames())[..., -1])
        count = stack.shape[3] - masked
        return Bands(3 if count == 1 else count, stack.unnamed_pages, masked)


def count_pages(path: str | Path, *, pages_are_channels: bool = False) -> int:
    """How many frames :func:`read_pages` gives."""
    with _opened(path, pages_are_channels) as source:
        return _count(source)


def read_pages(path: str | Path, *, pages_are_channels: bool = False) -> Iterator[np.ndarray]:
    """Each frame of a stack or an animation, or a file's one image, as :func:`read_image` does.

    Args:
        pages_are_channels: what the pages of a TIFF are, if it does not say so itself.
    """
    with _opened(path, pages_are_channels) as source:
        yield from _frames(source, path, apply_exif=True)


def read_image(path: str | Path, *, apply_exif: bool = True) -> np.ndarray:
    """(H, W, 3) uint8 BGR; from a TIFF of two bands or over three, (H, W, C) in file order."""
    with _opened(path, pages_are_channels=True) as source:
        _require_one_frame(source)
        pixels = next(_frames(source, path, apply_exif))
    del source  # It holds the decoder's own copy, which the allocator would keep for this thread.
    if pixels.nbytes > _LARGE_IMAGE_BYTES and hasattr(psutil, "heap_trim"):
        psutil.heap_trim()
    return pixels


def read_record_image(record: Any) -> np.ndarray:
    """A dataset's image, in the frame that its labels were drawn in."""
    image = read_image(record["file_name"], apply_exif=not record.get("ignore_exif"))
    if image.shape[:2] != (record["height"], record["width"]):
        raise ValueError(
            f"The image {record['file_name']} is now {image.shape[1]}×{image.shape[0]}, but its "
            f"labels are for {record['width']}×{record['height']}"
        )
    return image


def _frames(
    source: list[Stack] | ImageFile.ImageFile, path: str | Path, apply_exif: bool
) -> Iterator[np.ndarray]:
    if isinstance(source, list):
        for frame in (frame for stack in source for frame in stack.frames()):
            order = {1: [0, 0, 0], 3: [2, 1, 0]}.get(frame.shape[2])
            yield np.ascontiguousarray(frame) if order is None else frame.take(order, 2)
    elif _count(source) > 1:
        yield from map(pil_to_bgr, ImageSequence.Iterator(source))
    elif source.mode in ("RGB", "RGBA", "LA") and has_16_bits(source):
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        flags |= 0 if apply_exif else cv2.IMREAD_IGNORE_ORIENTATION
        yield to_8_bit(read_with_opencv(path, flags))
    else:
        if apply_exif and "exif" in source.info:
            ImageOps.exif_transpose(source, in_place=True)
        yield pil_to_bgr(source)


def has_16_bits(image: ImageFile.ImageFile) -> bool:
    """Of such an image in colour, Pillow keeps only the high byte. OpenCV keeps both."""
    return any(";16" in str(tile[3]) for tile in image.tile)


def read_with_opencv(path: str | Path, flags: int) -> np.ndarray:
    if (pixels := cv2.imdecode(np.fromfile(path, np.uint8), flags)) is None:
        raise ValueError("it is damaged")
    return pixels


def pil_to_bgr(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return cv2.cvtColor(to_8_bit(np.asarray(image)), cv2.COLOR_GRAY2BGR)
    # In bands, since Pillow's conversion to an array holds two more copies.
    bgr = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, _BAND):
        band = image.crop((0, top, image.width, min(top + _BAND, image.height))).convert("RGB")
        cv2.cvtColor(np.asarray(band), cv2.COLOR_RGB2BGR, bgr[top : top + _BAND])
    return bgr
