import itertools

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.structures import BitMasks
from helpers import edit_coco, tiny_config

from panet_d2 import read_dataset
from panet_d2.data.loader import training_loader
from panet_d2.data.mapper import RecordMapper


@pytest.mark.parametrize("size", [(61, 61), (96, 96), (203, 203)])
@pytest.mark.parametrize("crop", [False, True])
def test_equals_the_stock_mapper(size, crop, data):
    edit_coco(data, lambda c: c["annotations"][0].update(segmentation=[[9.5, 8, 70, 12.2, 40, 80]]))
    cfg = tiny_config({"INPUT.MIN_SIZE_TRAIN": size, "INPUT.CROP.ENABLED": crop})
    for seed, record in enumerate(read_dataset(data).records):
        items = []
        for mapper in (RecordMapper, DatasetMapper):
            np.random.seed(seed)
            items.append(mapper(cfg, is_train=True)(record))
        ours, stock = (item["instances"] for item in items)
        assert torch.equal(items[0]["image"], items[1]["image"])
        assert torch.equal(ours.gt_classes, stock.gt_classes)
        # A pixel centre exactly on an edge may go either way.
        assert (
            ours.gt_masks.tensor != stock.gt_masks.tensor
        ).sum() <= 0.01 * stock.gt_masks.tensor.sum()
        torch.testing.assert_close(
            ours.gt_boxes.tensor, stock.gt_boxes.tensor, atol=float(crop), rtol=0
        )


def test_large_scale_jitter_keeps_masks_on_their_objects(shapes):
    cfg = tiny_config(
        {"INPUT.LARGE_SCALE_JITTER.ENABLED": True, "INPUT.LARGE_SCALE_JITTER.SCALES": (0.6, 2.0)}
    )
    for item in itertools.chain(*itertools.islice(training_loader(cfg, read_dataset(shapes)), 10)):
        masks = item["instances"].gt_masks.tensor
        assert item["image"].shape == (3, 96, 96)
        assert torch.equal(
            item["instances"].gt_boxes.tensor, BitMasks(masks).get_bounding_boxes().tensor
        )
        assert not len(masks) or item["image"][:, masks.any(0)].float().mean() > 100


def test_a_batch_depends_on_its_number_alone(shapes):
    cfg, dataset = tiny_config({"INPUT.MIN_SIZE_TRAIN": (60, 120)}), read_dataset(shapes)
    unbroken = list(itertools.islice(training_loader(cfg, dataset), 6))
    resumed = next(iter(training_loader(cfg, dataset, first_batch=5)))
    assert all(
        torch.equal(a["image"], b["image"]) for a, b in zip(unbroken[5], resumed, strict=True)
    )
    assert sorted(item["image_id"] for item in unbroken[0] + unbroken[1]) == [1, 2, 3, 4]
