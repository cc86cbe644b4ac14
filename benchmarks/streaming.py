"""`panet predict` on a folder and a video against the model alone, and on one very large image.

Usage: python benchmarks/streaming.py MODEL FOLDER_OF_IMAGES [FRAMES [SIDE [TILE]]]
"""

import itertools
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import cv2
import numpy as np
import psutil

import panet_cli
from panet_d2 import Predictor
from panet_d2.data.images import is_image, list_files, read_image


def predict(*words: object) -> tuple[float, list[float]]:
    """The seconds, and the resident MB twice a second."""
    sizes, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            sizes.append(psutil.Process().memory_info().rss / 1e6)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    if status := panet_cli.main(["predict", *map(str, words)]):
        sys.exit(status)
    done.set()
    return time.perf_counter() - start, sizes


def model_alone(predictor: Predictor, images: list[np.ndarray]) -> float:
    start = time.perf_counter()
    predictor.detect(images)
    return (time.perf_counter() - start) / len(images)


def main(model: str, source: str, frames: int = 1000, side: int = 10_000, tile: int = 320) -> None:
    paths = filter(is_image, list_files(Path(source)))
    images = [cv2.resize(read_image(path), (256, 256)) for path in itertools.islice(paths, 25)]
    predictor = Predictor(model)
    with tempfile.TemporaryDirectory() as scratch:
        folder, video, output = (Path(scratch, name) for name in ("in", "in.mp4", "out"))
        folder.mkdir()
        writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"mp4v"), 25, (256, 256))
        for number, image in enumerate(itertools.islice(itertools.cycle(images), frames)):
            writer.write(image)
            if number < frames // 10:
                cv2.imwrite(str(folder / f"{number}.png"), image)
        writer.release()
        model_alone(predictor, images[:3])
        for path, count in ((folder, frames // 10), (video, frames)):
            alone = model_alone(predictor, images)
            seconds, sizes = predict(model, path, "--output", output)
            quarter = len(sizes) // 4 + 1
            print(
                f"{path.name}: {1000 * seconds / count:.0f} ms a frame,",
                f"{alone * count / seconds:.0%} of the model's own speed;",
                f"{max(sizes[:quarter]):.0f} MB at first, {max(sizes[-quarter:]):.0f} MB at last",
            )

        block = np.vstack(
            [np.hstack((images * 25)[first : first + 5]) for first in range(0, 25, 5)]
        )
        block = cv2.resize(block, (5 * tile, 5 * tile))
        margins = ((0, max(side - 5 * tile, 0)),) * 2
        cv2.imwrite(str(folder / "large.jpg"), np.pad(block, (*margins, (0, 0)), "wrap"))
        # In a process of its own, so that this script's memory does not count.
        words = "-m", "panet_cli", "predict", model, folder / "large.jpg", "--tile", tile
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, words), "--output", output], check=True)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
        print(f"{side}×{side} in tiles of {tile}: {seconds:.0f} s, {peak:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
