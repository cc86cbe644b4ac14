"""The parts of the loop outside the network, at one and ten times the work."""

import contextlib
import copy
import functools
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.data import DatasetMapper
from detectron2.modeling import build_model
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import interleaved

from panet_d2 import accelerate, load_config, read_dataset
from panet_d2.comparison.resampling import bootstrap_weights, resampled_scores
from panet_d2.data.dataset import Dataset
from panet_d2.data.mapper import RecordMapper
from panet_d2.data.synthetic import generate_shapes
from panet_d2.evaluation.scoring import score
from panet_d2.inference.overlay import labels_as_detections
from panet_d2.masks.rle import from_label_map

Jobs = dict[str, Callable[[], object]]


def report(title: str, jobs: Jobs, rounds: int = 2) -> None:
    print(title, ", ".join(f"{n} {1000 * s:.0f} ms" for n, s in interleaved(jobs, rounds).items()))


def crowded(folder: Path, count: int) -> None:
    """Mask targets and anchor matching for one 800×1200 image of ``count`` RLE objects."""
    record: dict = dict(read_dataset(generate_shapes(folder, 1, size=(800, 1200))).records[0])
    labels = np.kron(
        np.random.default_rng(0).permutation(1000).reshape(25, 40), np.ones((32, 30), int)
    )
    record["annotations"] = [
        {
            "category_id": 0,
            "iscrowd": 0,
            "segmentation": rle,
            "bbox_mode": 0,
            "bbox": [x, y, x + w, y + h],
        }
        for _, rle in list(from_label_map(labels))[:count]
        for x, y, w, h in [mask_util.toBbox(rle)]  # type: ignore[call-overload]
    ]
    cfg = load_config(
        "custom/panet_R_50", {"MODEL.DEVICE": "cpu", "INPUT.MIN_SIZE_TRAIN": (768, 768)}
    )
    mappers = {
        "detectron2": DatasetMapper(cfg, is_train=True),
        "ours": RecordMapper(cfg, is_train=True),
    }

    def targets(mapper: DatasetMapper) -> None:
        instances, sampled = mapper(record)["instances"], torch.randint(count, (512,))
        instances.gt_masks[sampled][:128].crop_and_resize(
            instances.gt_boxes.tensor[sampled[:128]], 28
        )

    report(
        f"Mask targets, {count} objects:",
        {n: functools.partial(targets, m) for n, m in mappers.items()},
    )
    rpn = build_model(cfg).proposal_generator
    anchors = rpn.anchor_generator([torch.zeros(1, 1, 768 >> i, 1152 >> i) for i in range(2, 7)])
    truth = [mappers["ours"](record)["instances"]]
    matchers = {"detectron2": rpn, "ours": accelerate(copy.deepcopy(rpn))}
    jobs: Jobs = {
        n: functools.partial(m.label_and_sample_anchors, anchors, truth)
        for n, m in matchers.items()
    }
    report(f"Anchor matching, {count} objects:", jobs)


def evaluation(base: Dataset, images: int) -> None:
    """Mask AP for 20 detections an image."""
    random = np.random.default_rng(0)
    dataset = base.with_records([{**base.records[i % 100], "image_id": i} for i in range(images)])
    found: list = [
        [{**d, "score": random.random()} for d in (labels_as_detections(r) * 20)[:20]]
        for r in dataset.records
    ]

    def reference() -> None:
        def coco(listed: list, key: str) -> COCO:
            flat = [(i, a) for i, own in enumerate(listed) for a in own]
            extra = {"iscrowd": 0, "area": 1}
            entries = [
                {**a, **extra, "id": n, "image_id": i, "category_id": a[key]}
                for n, (i, a) in enumerate(flat, 1)
            ]
            sizes = [
                {"id": i, "height": r["height"], "width": r["width"]}
                for i, r in enumerate(dataset.records)
            ]
            index = COCO()
            index.dataset = {
                "images": sizes,
                "annotations": entries,
                "categories": [{"id": i} for i in range(3)],
            }  # type: ignore[typeddict-item]
            index.createIndex()
            return index

        with contextlib.redirect_stdout(io.StringIO()):
            truth = coco([r["annotations"] for r in dataset.records], "category_id")
            matches = COCOeval(truth, coco(found, "class_index"), "segm")
            matches.evaluate()
            matches.accumulate()

    jobs: Jobs = {
        "pycocotools": reference,
        "ours": lambda: score(dataset, found, ["segm"]),
        "ours, 1,000 resamples": lambda: resampled_scores(
            dataset, found, "segm", bootstrap_weights(images, 1000)
        ),
    }
    report(f"Evaluation, {images} images:", jobs, rounds=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for size in (100, 1000):
            crowded(Path(scratch, "crowded"), size)
        shapes = read_dataset(generate_shapes(Path(scratch, "shapes"), 100))
        for size in (500, 5000):
            evaluation(shapes, size)
