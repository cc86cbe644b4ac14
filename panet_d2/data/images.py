"""Reading images: the one way for training, evaluation and prediction."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

__all__ = [
    "MAX_PIXELS",
    "image_header",
    "is_image",
    "list_files",
    "opened_image",
    "pil_to_bgr",
    "read_image",
    "to_8_bit",
]

MAX_PIXELS = 2**30
_BAND = 512
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".tif", ".tiff", ".bmp", ".webp"}
_SUFFIXES |= {".ppm", ".pgm", ".jp2", ".avif", ".gif"}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def list_files(folder: Path) -> list[Path]:
    """The files at any depth, in order, less hidden ones and the litter that macOS zips carry."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if not path.is_dir():
            found.append(path)
        elif not (path.is_symlink() and folder.resolve().is_relative_to(path.resolve())):
            found += list_files(path)
    return found


@contextmanager
def opened_image(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own, about size and odd metadata.
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"{image.width}×{image.height} is over {MAX_PIXELS:,} pixels")
                yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, cv2.error) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def image_header(path: str | Path) -> tuple[int, int, int]:
    """Height and width as stored, and the EXIF orientation (1 is upright). It decodes nothing."""
    with opened_image(path) as image:
        # For a PNG with no EXIF up front, getexif would decode the file in search of one.
        orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else 1
        return (
            image.height,
            image.width,
            orientation if orientation and orientation in range(9) else 1,
        )


def read_image(path: str | Path, *, apply_exif: bool = True) -> np.ndarray:
    """(H, W, 3) uint8 BGR, from a file of any mode and depth."""
    with opened_image(path) as image:
        if image.mode in ("RGB", "RGBA", "LA") and any(";16" in str(t[3]) for t in image.tile):
            # Pillow keeps only the high byte of 16-bit colour.
            flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
            flags |= 0 if apply_exif else cv2.IMREAD_IGNORE_ORIENTATION
            deep = cv2.imdecode(np.fromfile(path, np.uint8), flags)
            if deep is None:
                raise ValueError("it is damaged")
            return to_8_bit(deep)
        if apply_exif and "exif" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
        return pil_to_bgr(image)


def pil_to_bgr(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return cv2.cvtColor(to_8_bit(np.asarray(image)), cv2.COLOR_GRAY2BGR)
    # In bands, since Pillow's conversion to an array holds two more copies.
    bgr = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, _BAND):
        band = image.crop((0, top, image.width, min(top + _BAND, image.height))).convert("RGB")
        cv2.cvtColor(np.asarray(band), cv2.COLOR_RGB2BGR, bgr[top : top + _BAND])
    return bgr


def to_8_bit(pixels: np.ndarray) -> np.ndarray:
    """Scale the smallest usual range that holds the image to 0–255; see docs/data.md."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    low, high = min(float(pixels.min()), 0.0), float(pixels.max())
    ranges = [1] * (pixels.dtype.kind in "fb") + [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
    if low == 0 and high <= ranges[-1]:
        # An image widened from 8 bits goes back exactly, however dark it is.
        for factor in (257, 256) if pixels.dtype.kind in "iu" else ():
            if not (pixels % factor).any():
                return (pixels // factor).astype(np.uint8)
        high = next(top for top in ranges if high <= top)
    return np.rint((pixels.astype(np.float32) - low) * (255 / ((high - low) or 1))).astype(np.uint8)
