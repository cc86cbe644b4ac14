"""The padded, whole-batch logic against detectron2's, which takes an image at a time."""

import copy
import pickle

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage
from helpers import DEVICE
from padded import DEFAULT, R18, config, scene

from panet_d2 import accelerate
from panet_d2.fast import rcnn, use_plain_path
from panet_d2.fast.batched.inputs import pack_objects
from panet_d2.fast.batched.mask_targets import draw_targets
from panet_d2.fast.batched.sampling import sample
from panet_d2.modeling.panet import refining

# With room for every anchor and region, nothing is left to chance, and the losses must agree.
EVERYTHING = {
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 5000,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 14,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 48,
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5,
}
OTHER_RULES = {
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": "giou",
    "MODEL.RPN.BOUNDARY_THRESH": 5,
    "MODEL.RPN.LOSS_WEIGHT": 2.0,
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 6,
    "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA": 0.5,
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 0,
}
MODELS = {
    "panet": ("quick/panet", R18),
    "mask_rcnn": ("quick/mask_rcnn", R18 | OTHER_RULES),
    "boxes": ("quick/panet_box", R18 | {"MODEL.PANET.POOLING.INCLUSIVE_BOXES": True}),
    "default": ("auto/panet", DEFAULT | {"MODEL.REFINING.MASKS_PER_IMAGE": 24}),
}


def both_paths(name, settings=None):
    torch.manual_seed(0)
    source, own = MODELS[name]
    plain = use_plain_path(build_model(config(source, own | (settings or {}))))
    for key, tensor in plain.state_dict().items():
        if "bottom_up" in key and key.endswith("norm.weight"):
            tensor.uniform_(0.3, 0.7)
        elif key.endswith(("predictor.weight", "cls_score.weight", "logits.weight")):
            tensor.normal_(std=0.1)
    padded = accelerate(copy.deepcopy(plain))
    padded.pads_on_cpu = True
    return plain, padded


def step(model, inputs):
    with EventStorage() as storage:
        losses = model.train()(inputs)
    sum(losses.values()).backward()
    figures = {name: value for name, (value, _) in storage.latest().items()}
    return {name: loss.item() for name, loss in losses.items()}, figures


@pytest.mark.parametrize("name", MODELS)
def test_detections_equal_stock(name):
    plain, padded = both_paths(name, {"TEST.DETECTIONS_PER_IMAGE": 20})
    inputs = [item | {"height": 50, "width": 70} for item in scene()]
    with torch.no_grad():
        for a, b in zip(padded.eval()(inputs), plain.eval()(inputs), strict=True):
            assert len(a["instances"]) == len(b["instances"]) > 3
            assert a["instances"].image_size == b["instances"].image_size
        found = (model.inference(inputs, do_postprocess=False) for model in (padded, plain))
        for a, b in zip(*found, strict=True):
            fields = [x.get_fields() | {"pred_boxes": x.pred_boxes.tensor} for x in (a, b)]
            torch.testing.assert_close(*fields, atol=2e-3, rtol=1e-4)
        padded.roi_heads.box_predictor.test_score_thresh = 1.0
        assert [len(output["instances"]) for output in padded(inputs)] == [0, 0, 0]
    assert padded.pads()


@pytest.mark.parametrize("name", MODELS)
def test_losses_gradients_and_logged_figures_equal_stock(name, monkeypatch):
    # Jittered boxes would overfill the positive share, so all but the first four leave the image.
    far = 1.5 + 1000 * (torch.arange(99, device=DEVICE)[:, None] > 3)
    monkeypatch.setattr(refining, "jittered", lambda boxes: boxes + far[: boxes.shape[-2]])
    plain, padded = both_paths(name, EVERYTHING)
    inputs = scene()
    (losses, figures), expected = step(padded, inputs), step(plain, inputs)
    assert padded.pads() and list(losses) == list(expected[0])
    assert losses == pytest.approx(expected[0], rel=1e-3)
    assert figures == pytest.approx(expected[1], abs=2e-3)
    for (key, a), b in zip(padded.named_parameters(), plain.parameters(), strict=True):
        assert not b.requires_grad or (a.grad - b.grad).norm() <= 2e-2 * b.grad.norm() + 1e-4, key


@pytest.mark.parametrize("name", ["panet", "default"])
def test_half_precision_and_a_batch_without_objects(name):
    _, padded = both_paths(name)
    for inputs in (scene(), scene((0, 0))):
        with torch.autocast(padded.device.type, torch.bfloat16):
            losses, _ = step(padded, inputs)
            with torch.no_grad():
                found = padded.eval().inference(inputs, do_postprocess=False)[0]
        assert padded.pads() and np.isfinite(list(losses.values())).all()
        assert found.scores.dtype == found.pred_masks.dtype == torch.float32
    assert losses["loss_mask"] == losses["loss_box_reg"] == 0
    assert all(p.grad.isfinite().all() for p in padded.parameters() if p.requires_grad)


def test_sampling_is_fair_and_fills_up_with_negatives():
    label = torch.tensor([[1] * 20 + [0] * 20, [1, -1] + [0] * 38, [0] * 3 + [-1] * 37])
    drawn = sample(label.repeat(2000, 1), 8, 0.25)
    assert drawn.positive[:3].sum(1).tolist() == [2, 1, 0]
    assert drawn.valid[:3].sum(1).tolist() == [8, 8, 3]
    assert all(len(set(row)) == 8 for row in drawn.places[:30:3].tolist())
    shares = drawn.places[::3].flatten().bincount() / 2000
    assert shares.tolist() == pytest.approx([0.1] * 20 + [0.3] * 20, abs=0.05)
    rivals = torch.tensor([1.0] + [19.0] * 39)  # The first weighs as much as the others together.
    first = sample(label[:1].repeat(2000, 1), 8, 0.25, rivals).places[:, 0]
    assert (first == 0).float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("whole_pixels", [False, True])
def test_mask_targets_equal_stock(whole_pixels):
    random, side = np.random.default_rng(0), 28
    outlines = [
        [random.random(2 * count) * 70 - 5 for count in counts]
        for counts in ([3], [5, 4, 9], [200], [6])
    ]
    outlines = [[part.round() if whole_pixels else part for part in own] for own in outlines]
    bitmaps = torch.from_numpy(random.random((4, 37, 45)) > 0.4)
    targets = [
        Instances(size, gt_boxes=Boxes(torch.ones(4, 4)), gt_classes=torch.zeros(4), gt_masks=masks)
        for size, masks in (((60, 60), PolygonMasks(outlines)), ((37, 45), BitMasks(bitmaps)))
    ]
    packed = pack_objects(targets, True, torch.device("cpu")).masks
    for image, objects in enumerate(targets):
        corners = torch.from_numpy(random.random((200, 2, 2), np.float32)).sort(1).values
        corners[:20, 1] = 1
        boxes = (corners * torch.tensor(objects.image_size[::-1])).flatten(1)
        boxes, owner = boxes.round() if whole_pixels and not image else boxes, torch.arange(200) % 4
        actual = draw_targets(boxes, packed.spans[image, owner], *packed[1:], side)
        wrong = (actual != objects.gt_masks[owner].crop_and_resize(boxes, side)).sum()
        assert actual.any() and wrong <= 2 * image  # A bitmap's average may round either way.


def test_what_padding_would_change_takes_the_stock_path():
    _, padded = both_paths("panet")
    assert padded.pads() and pickle.loads(pickle.dumps(padded)).pads()
    with padded.roi_heads.box_pooler.register_forward_hook(print):
        assert not padded.pads()
    padded.roi_heads.label_and_sample_proposals = print
    assert not padded.pads()
    cascade = {"ROI_HEADS.NAME": "PANetCascadeROIHeads", "ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True}
    for settings in ({"ROI_MASK_HEAD.NORM": "BN"}, {"KEYPOINT_ON": True}, cascade):
        assert not both_paths("panet", {f"MODEL.{k}": v for k, v in settings.items()})[1].pads()


def test_a_failure_gives_way_but_bad_input_does_not(monkeypatch):
    _, padded = both_paths("panet")
    lines, unlabelled = [], scene()
    monkeypatch.setattr(rcnn, "give_way", lambda *line: lines.append(line))
    unlabelled[0]["instances"].remove("gt_masks")
    with pytest.raises(AttributeError, match="gt_masks"):
        step(padded, unlabelled)
    assert padded.pads()
    monkeypatch.setattr(rcnn, "training_losses", lambda *_: 1 / 0)
    assert all(step(padded, scene())[0]["loss_mask"] > 0 for _ in range(2)) and len(lines) == 1
