"""Label Studio's brush masks: an RGBA picture of the whole image, packed into a stream of bits."""

import numpy as np

__all__ = ["decode_brush"]


def decode_brush(packed: list[int], height: int, width: int) -> np.ndarray:
    """(H, W) booleans, from the picture's alpha.

    The stream begins with the number of values, their size in bits, and four sizes that a length
    can have. Each run then has a flag, the choice of one of those sizes, and its length less one.
    One value to repeat follows if the flag is set, and otherwise as many values as it is long.
    """
    if not isinstance(packed, list):
        raise ValueError("its brush mask is not a list of bytes")
    stream, position = bytes(packed), 0

    def take(bits: int) -> int:
        nonlocal position
        start, position = position // 8, position + bits
        stop = (position + 7) // 8
        if stop > len(stream):
            raise ValueError("its brush mask is cut short")
        return int.from_bytes(stream[start:stop]) >> (-position % 8) & ((1 << bits) - 1)

    count, value_bits = take(32), take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if count != 4 * height * width or value_bits != 8:
        raise ValueError(f"its brush mask is not for an image of {width}×{height}")
    alpha, done = np.zeros(height * width, np.uint8), 0
    while done < count:
        repeats = take(1)
        length = take(length_bits[take(2)]) + 1
        if done + length > count:
            raise ValueError("its brush mask is longer than it says")
        pixels = slice(done // 4, (done + length) // 4)  # Those whose fourth value is in this run.
        if not repeats:
            values = take(8 * length).to_bytes(length)
            alpha[pixels] = np.frombuffer(values[(3 - done) % 4 :: 4], np.uint8)
        elif value := take(8):
            alpha[pixels] = value
        done += length
    return (alpha > alpha.max() // 2).reshape(height, width)  # A stroke's edge fades out.
