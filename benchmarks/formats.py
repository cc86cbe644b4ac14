"""Writing a dataset in each format and reading it back: the CPU time, and how far masks move.

Give it any datasets with masks. With none, it generates 200 images of 20 RLE masks each.
"""

import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pycocotools.mask as mask_util
from PIL import Image

from panet_d2 import read_dataset
from panet_d2.data.dataset import Dataset
from panet_d2.data.writers import FORMATS, write_dataset
from panet_d2.masks.rle import Rle, from_patch, to_rle


def generate(folder: Path, images: int = 200, objects: int = 20) -> Path:
    """Blobs of 16 to 200 pixels across, some with holes and parts."""
    random, annotations = np.random.default_rng(0), []
    folder.mkdir()
    Image.new("RGB", (640, 480)).save(folder / "0.jpg")
    for number in range(1, images):
        os.link(folder / "0.jpg", folder / f"{number}.jpg")
    for number in range(images * objects):
        side = int(16 * 12.5 ** random.random())
        coarse = np.pad(random.random((4, 4)) + 0.3, 1)
        patch = cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC) > 0.5
        left, top = random.integers(280, size=2).tolist()
        mask = from_patch(patch, left, top, 480, 640)
        ids = {"id": number, "image_id": number % images, "category_id": 1}
        annotations.append({**ids, "segmentation": mask})
    listed = [{"id": number, "file_name": f"{number}.jpg"} for number in range(images)]
    content = {"images": listed, "annotations": annotations}
    content["categories"] = [{"id": 1, "name": "blob"}]
    (folder / "annotations.json").write_text(json.dumps(content))
    return folder


def masks_of(dataset: Dataset) -> list[Rle]:
    """Those that cover any pixel."""
    masks = [
        to_rle(annotation["segmentation"], record["height"], record["width"])
        for record in sorted(dataset.records, key=lambda r: os.path.basename(r["file_name"]))
        for annotation in record["annotations"]
        if not annotation["iscrowd"]
    ]
    return [mask for mask in masks if mask_util.area(mask)]  # type: ignore[call-overload]


def measure(source: Path, scratch: Path) -> None:
    dataset = read_dataset(source).require_usable()
    before = masks_of(dataset)
    print(f"{source}: {len(dataset.records)} images, {len(before)} masks")
    for format in FORMATS:
        start = time.process_time()
        write_dataset(dataset, scratch / format, format)
        written = time.process_time()
        back = read_dataset(scratch / format).require_usable()
        times = f"write {written - start:.2f} s, read {time.process_time() - written:.2f} s"
        pairs = zip(before, masks_of(back), strict=True)
        worst = min(1 if a == b else mask_util.iou([a], [b], [0])[0, 0] for a, b in pairs)  # type: ignore[list-item]
        print(f"  {format}: {times}, lowest IoU {worst:.3f}", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for source in list(map(Path, sys.argv[1:])) or [generate(Path(scratch, "blobs"))]:
            measure(source, Path(scratch))
