"""Finding images that are copies of each other, or nearly so, as the frames of a video are."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from ..progress import progress_bar
from .dataset import Record
from .identity import image_digest
from .images import opened_image, read_image
from .names import natural_key

__all__ = ["alike", "contents", "copies_among", "in_name_order", "thumbnails"]

_SIDE = 16
_ALIKE = 0.98  # The correlation of two thumbnails.
_ALIKE_IN_SEQUENCE = 0.9
_COMPARISONS_AT_ONCE = 2**24


def _size(file: str) -> int:
    return os.path.getsize(file) if os.path.isfile(file) else 0


def contents(files: Sequence[str]) -> list[str]:
    """For each file, a key that only its copies and links share. Few files need to be read."""
    sizes = {file: _size(file) for file in files}
    counts = Counter(sizes.values())
    return [image_digest(f) if sizes[f] and counts[sizes[f]] > 1 else f for f in files]


def copies_among(records: Sequence[Record], others: Sequence[Record]) -> list[str]:
    """The image files of ``records`` that ``others`` has too, under any name."""
    files, other_files = ([record["file_name"] for record in side] for side in (records, others))
    sizes, other_sizes = (list(map(_size, side)) for side in (files, other_files))
    shared = set(sizes) & set(other_sizes) - {0}
    known = {image_digest(f) for f, n in zip(other_files, other_sizes, strict=True) if n in shared}
    return [
        f for f, n in zip(files, sizes, strict=True) if n in shared and image_digest(f) in known
    ]


def in_name_order(files: Sequence[str]) -> list[int]:
    """The files' indices, with frame9 before frame10."""
    return sorted(range(len(files)), key=lambda index: natural_key(files[index]))


def _thumbnail(file: str) -> np.ndarray:
    try:
        if file.lower().endswith((".jpg", ".jpeg")):
            with opened_image(file) as image:
                image.draft("L", (4 * _SIDE, 4 * _SIDE))  # This decodes several times faster.
                pixels = np.asarray(image.convert("L"))
        else:
            pixels = read_image(file, apply_exif=False)
    except ValueError:  # Training names a damaged image when it gets to it.
        return np.zeros(_SIDE**2, np.float32)
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    small = [cv2.resize(band, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA) for band in bands]
    return np.mean(small, axis=0, dtype=np.float32).ravel()


def thumbnails(files: Sequence[str]) -> np.ndarray:
    """(N, 256) grey values."""
    with ThreadPoolExecutor(4) as threads:
        small = threads.map(_thumbnail, files)
        return np.array(list(progress_bar(small, "looking for near-copies", total=len(files))))


def alike(small: np.ndarray, files: Sequence[str]) -> Iterator[tuple[int, np.ndarray]]:
    """Each image that has near-copies, with those. Neighbours in a sequence need be less alike.

    Args:
        small: the files' thumbnails.
    """
    centred = small - small.mean(1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    # An image with hardly any contrast is like no other.
    units = np.where(lengths > _SIDE / 2, centred / np.maximum(lengths, 1), 0)
    order = in_name_order(files)
    for one, other in itertools.pairwise(order):
        sequence = re.sub(r"\d+", "", files[one]) == re.sub(r"\d+", "", files[other])
        if sequence and units[one] @ units[other] > _ALIKE_IN_SEQUENCE:
            yield one, np.array([other])
    step = max(_COMPARISONS_AT_ONCE // len(units), 1)
    for start in range(0, len(units), step):
        close = np.triu(units[start : start + step] @ units[start:].T > _ALIKE, 1)
        for row in np.flatnonzero(close.any(1)):
            yield start + int(row), start + np.flatnonzero(close[row])
