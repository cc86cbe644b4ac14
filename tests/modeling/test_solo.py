import copy

import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import BitMasks
from helpers import DEVICE, assert_trains, batch, solo_config, take_step

from panet_d2 import load_config
from panet_d2.bench.references import use_direct_form
from panet_d2.fast import use_plain_path
from panet_d2.inference.build import build_model
from panet_d2.layers.matrix_nms import mask_nms, point_nms
from panet_d2.masks.rectangles import RectangleMasks
from panet_d2.modeling.solo.decode import full_size_masks
from panet_d2.modeling.solo.heads import DecoupledHead, DynamicHead, VanillaHead
from panet_d2.modeling.solo.loss import class_loss, dice_loss
from panet_d2.modeling.solo.targets import claim_cells, mask_targets

VARIANTS = ["solo", "decoupled_solo", "solov2"]
CANVAS = (256, 320)


def count(*modules):
    return sum(p.numel() for module in modules for p in module.parameters())


def test_parameter_counts_are_the_published_ones():
    common = {"in_channels": 256, "num_classes": 80}
    vanilla, dynamic = VanillaHead(**common), DynamicHead(**common)
    assert (count(vanilla), count(vanilla.mask_outputs)) == (9_448_816, 995_104)
    assert count(DecoupledHead(**common)) == 13_176_144
    assert count(DecoupledHead(**common, depth=4, shared_tower=True)) == 5_501_776
    feature = count(dynamic.mask_feature, dynamic.mask_feature_output)
    assert (count(dynamic) - feature, feature) == (18_081_104, 1_659_392)


def positives(*boxes):
    """{(level, row, column): (object, ones in its target)} for masks that fill these boxes."""
    bitmaps = torch.zeros(len(boxes), *CANVAS, dtype=torch.bool)
    for bitmap, (x0, y0, x1, y1) in zip(bitmaps, boxes, strict=True):
        bitmap[y0:y1, x0:x1] = True
    masks, solo = (
        RectangleMasks.of(BitMasks(bitmaps), CANVAS),
        load_config("COCO/solo_R_50_1x").MODEL.SOLO,
    )
    found = {}
    for level, (grid, span, stride) in enumerate(
        zip(solo.GRIDS, solo.RANGES, solo.STRIDES, strict=True), 2
    ):
        claims = claim_cells(
            torch.tensor(boxes), masks.centroids(), canvas=CANVAS, grid=grid, size_range=span
        )
        objects, cells = claims.objects[claims.won], claims.cells[claims.won]
        for index, cell, target in zip(
            objects, cells, mask_targets(masks, objects, CANVAS, stride // 2), strict=True
        ):
            found[level, *divmod(int(cell), grid)] = int(index), int(target.sum())
    return found


def square(level, row, column, ones):
    return {(level, row + i, column + j): (0, ones) for i in range(3) for j in range(3)}


def test_worked_examples_of_targets():
    medium, small = (100, 60, 180, 140), (132, 92, 148, 108)
    alone = square(2, 14, 16, 400) | square(3, 12, 14, 400)
    assert positives(medium) == alone
    assert positives((16, 16, 304, 240)) == square(4, 10, 10, 1008) | square(5, 6, 6, 252)
    assert positives(medium, small) == alone | {(2, 15, 17): (1, 16)}
    assert {index for index, _ in positives(small, medium).values()} == {1}


@pytest.mark.parametrize("stride", [2, 4, 8, 16])
def test_targets_are_a_bilinear_resize_of_the_padded_mask(stride):
    bitmaps = torch.rand(3, 45, 70) < 0.4
    resized = F.interpolate(
        F.pad(bitmaps, (0, 26, 0, 19))[None].float(), scale_factor=1 / stride, mode="bilinear"
    )
    order = torch.tensor([2, 0, 2])
    targets = mask_targets(RectangleMasks.of(BitMasks(bitmaps), (45, 70)), order, (64, 96), stride)
    assert torch.equal(targets, resized[0, order] >= 0.5)


def test_worked_examples_of_losses():
    masks = torch.tensor([[0.9, 0.6, 0.2, 0.1], [0.9, 0.6 * 0.5, 0.8 * 0.25, 0.1]])[:, None]
    targets = torch.tensor([True, True, False, False]).expand(2, 1, 4)
    assert dice_loss(masks, targets).tolist() == pytest.approx([0.068901, 0.186992], abs=1e-6)
    loss = class_loss(torch.tensor([[2.0, -1], [0, -2]]), torch.tensor([0, -1]))
    assert loss.item() == pytest.approx(0.074381, abs=1e-6)


def test_worked_example_of_point_nms():
    scores = torch.tensor([[[[0.2, 0.5, 0.3], [0.6, 0.4, 0.7], [0.1, 0.7, 0.7]]]])
    assert torch.equal(
        point_nms(scores)[0, 0], torch.tensor([[0.2, 0.5, 0], [0.6, 0, 0.7], [0, 0.7, 0.7]])
    )


@pytest.mark.parametrize(
    ("starts", "kind", "expected"),
    [
        ((0, 1, 2, 0), "gaussian", [0.9, 0.389402, 0.560516, 0.6]),
        ((0, 1, 2, 0), "linear", [0.9, 0.32, 0.466667, 0.6]),
        ((0, 0, 0), "gaussian", [0.9, 0.108268, 0.094735]),
        ((0, 0, 0), "linear", [0.9, 0, 0]),
        ((0, 1, 2, 0), "hard", [0.9, 0, 0.7, 0.6]),
        ((0, 1, 2, 0), "fast", [0.9, 0, 0, 0.6]),
        ((0, 1, 2, 0), "soft", [0.9, 0.189542, 0.560516, 0.6]),
    ],
)
def test_worked_examples_of_mask_nms(starts, kind, expected):
    masks = torch.tensor([[[s <= x < s + 4 for x in range(8)]] for s in starts])
    classes, scores = torch.tensor([0, 0, 0, 1]), torch.tensor([0.9, 0.8, 0.7, 0.6])
    decayed = mask_nms(masks, classes[: len(masks)], scores[: len(masks)], kind)
    assert decayed.tolist() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("original", [(200, 131), (23, 17)])
def test_full_size_masks_equal_two_resizes(original):
    soft = F.interpolate(torch.randn(6, 1, 4, 5), (24, 16), mode="bicubic").sigmoid()
    soft[0] = 0
    cropped = F.interpolate(soft, (96, 64), mode="bilinear")[..., :90, :59]
    expected = F.interpolate(cropped, original, mode="bilinear")[:, 0] > 0.5
    masks, boxes = (
        x.cpu() for x in full_size_masks(soft[:, 0].to(DEVICE), (96, 64), (90, 59), original)
    )
    assert (masks != expected).sum() <= 2
    assert torch.equal(boxes, BitMasks(masks).get_bounding_boxes().tensor)


@pytest.mark.parametrize("name", VARIANTS)
def test_chosen_rows_equal_the_dense_form(name):
    model = use_plain_path(build_model(solo_config(name)))
    for key, parameter in model.head.named_parameters():  # So that there is something to find.
        if "output" in key or "cls_score" in key:
            torch.nn.init.normal_(parameter, std=0.1)
    dense = use_direct_form(copy.deepcopy(model))
    assert take_step(model, batch()) == pytest.approx(take_step(dense, batch()), rel=1e-4)
    for ours, theirs in zip(model.head.parameters(), dense.head.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 2e-2 * theirs.grad.norm() + 1e-7
    ours, theirs = (m.eval()(batch(size=(70, 101)))[1]["instances"] for m in (model, dense))
    assert len(ours) > 2 and torch.allclose(ours.scores[:3], theirs.scores[:3], atol=2e-3)
    assert (ours.pred_masks[0] != theirs.pred_masks[0]).sum() <= 3


@pytest.mark.parametrize("name", VARIANTS)
def test_bad_input_trains_and_no_detections_have_a_shape(name):
    model = build_model(solo_config(name, {"MODEL.BACKBONE.NAME": "build_resnet_pafpn_backbone"}))
    assert_trains(model, batch((0, 0)))
    (item,) = batch((2,))
    item["instances"] = item["instances"][[0, 0, 1, 1]]
    masks = item["instances"].gt_masks.tensor
    masks[2:], masks[2, 24, 48] = False, True  # One vanishes at every stride, and one is empty.
    assert_trains(model, [item])
    model.test_score_thresh = 0.999
    found = model.eval()([{**item, "height": 50, "width": 75}])[0]["instances"]
    assert found.pred_masks.shape == (0, 50, 75) and found.pred_boxes.tensor.shape == (0, 4)


@pytest.mark.parametrize(
    "switch",
    [
        {"COORDINATES": False},
        {"MASK_LOSS": "focal"},
        {"MASK_LOSS": "bce"},
        {"ALIGNMENT": "max"},
        {"ALIGNMENT": "samples"},
        {"IN_FEATURES": ("p3",), "STRIDES": (8,), "GRIDS": (12,), "RANGES": ([1, 2048],)},
    ],
)
def test_each_switch_changes_the_losses(switch):
    def losses(settings):
        torch.manual_seed(0)
        return take_step(
            build_model(solo_config("solo", {f"MODEL.SOLO.{k}": v for k, v in settings.items()})),
            batch(),
        )

    coarse = {"GRIDS": (5, 4, 3, 2, 2)}
    changed = losses(coarse | switch)
    assert changed != losses(coarse) and all(0 < value < 100 for value in changed.values())
