"""Reading and checking a generated COCO-sized file, against detectron2's loader; and label maps."""

import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from detectron2.data.datasets import load_coco_json
from PIL import Image

from panet_d2 import read_dataset
from panet_d2.bench.timing import time_in_turns
from panet_d2.bench.workload import Stopwatch


def generate(folder: Path, images: int) -> Path:
    """As in COCO, 7.2 objects an image, and about 27 points a polygon."""
    random = np.random.default_rng(0)
    for number in range(images):
        if number % 10_000 == 0:  # A file system limits the links to one file.
            Image.new("RGB", (640, 480)).save(original := folder / f"{number}.jpg")
        else:
            os.link(original, folder / f"{number}.jpg")
    listed = [
        {"id": i, "file_name": f"{i}.jpg", "height": 480, "width": 640} for i in range(images)
    ]
    head = {
        "info": {},
        "images": listed,
        "categories": [{"id": i, "name": f"c{i}"} for i in range(1, 81)],
    }
    with (folder / "instances.json").open("w") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        for number in range(round(images * 860 / 120)):
            points = (
                random.random((random.integers(4, 51), 2)) * 90 + random.random(2) * 380
            ).round(2)
            ids = {"id": number + 1, "image_id": number % images, "category_id": number % 80 + 1}
            corner, sides = points.min(0), np.ptp(points, axis=0).round(2)
            rest = {"bbox": [*corner, *sides], "area": round(sides.prod() / 2, 4), "iscrowd": 0}
            file.write(
                "," * bool(number)
                + json.dumps({"segmentation": [points.ravel().tolist()], **ids, **rest})
            )
        file.write("]}")
    return folder / "instances.json"


def label_map_seconds(folder: Path, count: int) -> float:
    """The CPU time to read images that all have one name, each in a folder of its own."""
    labels = Image.fromarray(np.arange(32 * 32, dtype=np.uint16).reshape(32, 32) // 256)
    for number in range(count):
        for kind in ("images", "masks"):
            (folder / kind / f"p{number}").mkdir(parents=True)
            labels.save(folder / kind / f"p{number}" / "slice.png")
    start = time.process_time()
    assert len(read_dataset(folder).require_usable().records) == count
    return time.process_time() - start


def make(path: Path, stock: bool) -> Callable[[list], dict[str, float]]:
    def run(_: list) -> dict[str, float]:
        clock = Stopwatch(cuda=False)
        records = (
            load_coco_json(str(path), str(path.parent))
            if stock
            else read_dataset(path).require_usable().records
        )
        clock.lap("all")
        assert records
        return dict(clock.seconds)

    return run


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        path = generate(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 120_000)
        makers = {
            name: functools.partial(make, path, name != "ours") for name in ("detectron2", "ours")
        }
        for name, (stages, peak) in time_in_turns(dict(makers), [[]], cuda=False).items():
            print(f"{name}: {stages['all']:.1f} s, {peak / 1e6:.0f} MB more")
        for count in (800, 8000):
            seconds = label_map_seconds(Path(scratch, f"maps{count}"), count)
            print(f"{count} folders of label maps: {seconds:.2f} s")
