"""AP image by image against tiled AP on a mosaic of the same images, with seams across them.

Usage: python benchmarks/mosaic.py MODEL DATA. It takes the images of the commonest size.
"""

import json
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from panet_d2 import Predictor, read_dataset
from panet_d2.data.images import read_record_image
from panet_d2.evaluation.loop import evaluate
from panet_d2.masks.rle import crop, from_patch, to_rle


def main(model: str, data: str) -> None:
    dataset = read_dataset(data)
    size = Counter((r["height"], r["width"]) for r in dataset.records).most_common(1)[0][0]
    records = [r for r in dataset.records if (r["height"], r["width"]) == size]
    columns = math.ceil(math.sqrt(len(records)))
    records = records[: len(records) // columns * columns]
    mosaic = np.zeros((len(records) // columns * size[0], columns * size[1], 3), np.uint8)
    annotations = []
    for number, record in enumerate(records):
        top, left = np.multiply(divmod(number, columns), size).tolist()
        mosaic[top : top + size[0], left : left + size[1]] = read_record_image(record)
        for annotation in record["annotations"]:
            patch, x, y = crop(to_rle(annotation["segmentation"], *size))
            mask = from_patch(patch, x + left, y + top, *mosaic.shape[:2])
            ids = {"image_id": 1, "category_id": annotation["category_id"]}
            annotations.append({**ids, "segmentation": mask})
    content = {
        "images": [{"id": 1, "file_name": "mosaic.png"}],
        "categories": [{"id": i, "name": name} for i, name in enumerate(dataset.classes)],
        "annotations": annotations,
    }
    with tempfile.TemporaryDirectory() as folder:
        cv2.imwrite(f"{folder}/mosaic.png", mosaic)
        Path(folder, "annotations.json").write_text(json.dumps(content))
        for name, tile, own in (
            (f"{len(records)} images", 0, dataset.with_records(records)),
            ("their mosaic, in tiles", min(size), read_dataset(folder)),
        ):
            predictor = Predictor(model, ["TEST.TILE.SIZE", tile])
            scores = evaluate(predictor.model, predictor.card, own)
            print(f"{name}: mask AP {scores['segm']['AP']:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
