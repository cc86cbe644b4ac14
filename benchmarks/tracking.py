"""`panet predict --track` on a generated clip in which objects cross, against no tracking.

Usage: python benchmarks/tracking.py MODEL DATA [FOLDER]. The objects are cut from DATA's images,
and FOLDER keeps the clip and the outputs.
"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from panet_d2 import Predictor, read_dataset
from panet_d2.data.images import read_record_image
from panet_d2.masks.rle import crop, to_rle
from panet_d2.prediction.predict import predict

SIDE, FRAMES, PAIRS = 256, 60, 4


def write_clip(data: str, path: Path) -> None:
    """In each of four lanes, two objects pass through each other."""
    record = next(r for r in read_dataset(data).records if len(r["annotations"]) >= 4 * PAIRS)
    image, size = read_record_image(record), (record["height"], record["width"])
    masks = [crop(to_rle(a["segmentation"], *size)) for a in record["annotations"]]
    masks = sorted(masks, key=lambda mask: -mask[0].sum())[: 2 * PAIRS]
    clip = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 25, (SIDE, SIDE))
    for share in np.linspace(0, 1, FRAMES):
        frame = np.full((SIDE, SIDE, 3), np.median(image, (0, 1)), np.uint8)
        for number, (mask, left, top) in enumerate(masks):
            (height, width), (lane, back) = mask.shape, divmod(number, 2)
            x = round(abs(back - share) * (SIDE - width))
            y = round((lane + 0.5) * SIDE / PAIRS - height / 2 + (share - 0.5) * 12)
            patch = image[top : top + height, left : left + width]
            np.copyto(frame[y : y + height, x : x + width], patch, where=mask[..., None])
        clip.write(frame)
    clip.release()


def main(model: str, data: str, keep: str = "") -> None:
    predictor = Predictor(model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(keep or scratch)
        write_clip(data, folder / "clip.avi")
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for track in (False, True) * 3:
            start = time.process_time()
            done = predict(predictor, folder / "clip.avi", folder / "out", track=track)
            seconds[track].append(time.process_time() - start)
    print(f"{2 * PAIRS} objects; tracked: {done.distinct}")
    plain, tracked = (min(own) / FRAMES for own in seconds.values())
    print(f"{1000 * tracked:.0f} ms of CPU a frame, {plain / tracked:.0%} of the untracked speed")


if __name__ == "__main__":
    main(*sys.argv[1:])
