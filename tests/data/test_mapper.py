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
from panet_d2.data.semantic import as_task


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


@pytest.mark.parametrize("name", ["quick/panet_keypoints", "quick/panet", "quick/stlnet"])
def test_turns_keep_targets_on_their_objects(name, shapes):
    dataset = as_task(read_dataset(shapes), semantic="stlnet" in name)
    dataset.metadata["keypoint_names"] = ["centre"]
    for annotation in dataset.objects():
        annotation["keypoints"] = [*np.reshape(annotation["bbox"], (2, 2)).mean(0), 2]
    settings = {"INPUT.QUARTER_TURNS": True, "MODEL.MASK_ON": True, "INPUT.CROP.ENABLED": False}
    cfg = tiny_config(settings, name)
    items = list(itertools.chain(*itertools.islice(training_loader(cfg, dataset), 6)))
    assert {item["image"].shape[1] for item in items} == {96, 128}
    for item in items:
        if "sem_seg" in item:
            objects = item["sem_seg"] > 0
        else:
            targets, objects = item["instances"], item["instances"].gt_masks.tensor.any(0)
            tight = targets.gt_masks.get_bounding_boxes().tensor
            torch.testing.assert_close(targets.gt_boxes.tensor, tight, atol=2, rtol=0)
            if cfg.MODEL.KEYPOINT_ON:
                points = targets.gt_keypoints.tensor[:, 0, :2]
                torch.testing.assert_close(points, targets.gt_boxes.get_centers())
        brightness = item["image"].float().mean(0)
        assert brightness[objects].mean() > brightness[~objects].mean() + 40


def test_colour_jitter_changes_the_pixels_alone(shapes):
    plain, jittered = (
        next(iter(training_loader(tiny_config({"INPUT.COLOUR_JITTER": s}), read_dataset(shapes))))[
            0
        ]
        for s in (0.0, 0.4)
    )
    assert torch.equal(plain["instances"].gt_masks.tensor, jittered["instances"].gt_masks.tensor)
    pixels = torch.stack([plain["image"][0].flatten(), jittered["image"][0].flatten()]).float()
    assert not torch.equal(*pixels) and torch.corrcoef(pixels)[0, 1] > 0.95
