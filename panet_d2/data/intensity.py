"""Scaling pixels of any depth to 8 bits, by the rule in docs/data.md."""

import numpy as np

__all__ = ["to_8_bit"]

_OUTLYING = 1000  # One value in so many may lie outside the range that is kept.
_SAMPLE = 1 << 24
_RANGES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_OVERSHOOT = 1.25  # Resampling leaves an image of 0 to 1 with values somewhat above 1.
_FAINT = 16  # Fractions that stay under this were not meant for a range of 255.


def to_8_bit(pixels: np.ndarray) -> np.ndarray:
    """All of ``pixels`` are scaled alike. A few outlying values are clipped, and set no scale."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "b":
        return pixels * np.uint8(255)
    if pixels.dtype.kind not in "iuf":
        raise ValueError(f"its values are {pixels.dtype}, and must be real numbers")
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    low, high = _range(pixels)
    with np.errstate(over="ignore"):
        scaled = (pixels.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def _range(pixels: np.ndarray) -> tuple[float, float]:
    """The values that become 0 and 255."""
    values = pixels.ravel()[:: pixels.size // _SAMPLE + 1]
    few = min(max(len(values) // _OUTLYING, 4), len(values) // 50)
    ends = np.partition(values, (few, len(values) - 1 - few))
    low, high = min(float(ends[few]), 0.0), float(ends[-1 - few])
    if low < 0 or high > _RANGES[-1]:
        return low, high if high > low else 0.0
    if pixels.dtype.kind == "f":
        if high <= _OVERSHOOT:
            return 0, 1
        if high < _FAINT and (values % 1).any():
            return 0, high
    elif high > 0:
        # An image widened from 8 bits goes back exactly, however dark it is.
        for factor in (257, 256):
            if np.count_nonzero(values.astype(np.int64) % factor) <= few:
                return 0, 255 * factor
    return 0, next(top for top in _RANGES if high <= top)
