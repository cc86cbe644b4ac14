import cv2
import numpy as np
import pycocotools.mask as mask_util
import pytest
import torch
from detectron2.layers import paste_masks_in_image
from detectron2.structures import BitMasks, PolygonMasks
from helpers import DEVICE

from panet_d2.masks import rle
from panet_d2.masks.paste import paste_as_rle
from panet_d2.masks.polygons import BatchedPolygonMasks
from panet_d2.masks.rectangles import RectangleMasks


def bitmaps(height, width):
    random = np.random.default_rng(0)
    blobs = [cv2.resize(random.random((5, 6)), (width, height)) > t for t in (0.3, 0.5, 0.7)]
    columns = np.zeros((height, width), bool)
    columns[:, 3:9] = columns[5:, 2] = columns[:4, 9] = True
    return np.stack(
        [*blobs, columns, random.random((height, width)) > 0.5, columns & False, columns | True]
    )


def encode(masks):
    return [rle.to_rle(mask_util.encode(np.asfortranarray(m, np.uint8)), *m.shape) for m in masks]


@pytest.mark.parametrize("size", [(37, 53), (400, 301)])
def test_rectangle_masks_equal_bit_masks(size):
    masks = bitmaps(*size)
    ours = RectangleMasks(*rle.rectangles(encode(masks), size[0]), len(masks), size).to(DEVICE)
    stock = BitMasks(masks)
    assert torch.equal(ours.tensor.cpu(), stock.tensor)
    assert torch.equal(ours.nonempty().cpu(), stock.nonempty())
    assert torch.equal(ours.get_bounding_boxes().tensor.cpu(), stock.get_bounding_boxes().tensor)
    chosen = torch.randint(len(masks), (40,))
    boxes = (torch.rand(40, 2, 2).sort(1).values * torch.tensor(size[::-1])).flatten(1)
    boxes[0] = torch.tensor([0, 0, size[1], size[0]])
    with torch.autocast(DEVICE, torch.bfloat16):
        targets = ours[chosen].crop_and_resize(boxes, 28).cpu()
    # A cell that is covered by exactly a half may round either way.
    assert (targets != stock[chosen].crop_and_resize(boxes, 28)).float().mean() < 5e-4
    assert ours[chosen[:0]].crop_and_resize(boxes[:0], 28).shape == (0, 28, 28)


def test_crop_is_the_mask_inside_its_box():
    masks = bitmaps(41, 29)
    for mask, code in zip(masks, encode(masks), strict=True):
        patch, left, top = rle.crop(code)
        assert patch.sum() == mask.sum()
        assert (mask[top : top + patch.shape[0], left : left + patch.shape[1]] == patch).all()


def test_a_label_map_gives_each_values_mask():
    labels = np.random.default_rng(0).choice([0, 3, 70000], (9, 11))
    found = dict(rle.from_label_map(labels))
    assert found == {value: encode([labels == value])[0] for value in (0, 3, 70000)}


@pytest.mark.parametrize("size", [(61, 47), (480, 641)])
def test_pasting_as_rle_equals_stock(size):
    grids = torch.nn.functional.interpolate(torch.randn(30, 1, 6, 6) * 4, 28, mode="bicubic")[
        :, 0
    ].sigmoid()
    boxes = (torch.rand(30, 2, 2).sort(1).values * torch.tensor(size[::-1])).flatten(1)
    boxes[:2] = torch.tensor([[0, 0, size[1], size[0]], [5.2, 5.2, 5.9, 6.4]])
    grids[2], grids[0] = 0, 1
    stock = paste_masks_in_image(grids, boxes, size).numpy()
    ours = paste_as_rle(grids.numpy(), boxes.numpy(), *size)
    assert (mask_util.decode(ours).transpose(2, 0, 1) != stock).sum() <= 1e-5 * stock.sum()


def test_batched_polygon_targets_equal_stock():
    random = np.random.default_rng(0)
    polygons = [
        [random.random(2 * n) * 90 for n in sizes] for sizes in ([3], [9, 4], [30], [3, 3, 5])
    ]
    chosen = torch.randint(4, (200,), device=DEVICE)
    boxes = (torch.rand(200, 2, 2).sort(1).values * 90).flatten(1).to(DEVICE)
    ours, stock = (kind(polygons)[chosen] for kind in (BatchedPolygonMasks, PolygonMasks))
    assert torch.equal(ours.crop_and_resize(boxes, 28), stock.crop_and_resize(boxes, 28))
    assert ours[chosen < 0].crop_and_resize(boxes[:0], 28).shape == (0, 28, 28)
