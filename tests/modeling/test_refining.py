"""The ROI heads for short runs, and the gates that start PANet close to Mask R-CNN."""

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances
from helpers import SMALL_VIT, batch, pairs

from panet_d2 import load_config
from panet_d2.inference.build import build_model
from panet_d2.modeling.panet.refining import QualityOutputLayers, by_mask_quality
from panet_d2.modeling.upgrade import without_panet
from panet_d2.training.muon import Muon, orthogonalized


def config(settings=None):
    return load_config("auto/panet", pairs(SMALL_VIT | {"MODEL.DEVICE": "cpu"} | (settings or {})))


def test_the_best_score_for_a_region_is_the_iou_of_its_box():
    layers = QualityOutputLayers(
        ShapeSpec(channels=1), box2box_transform=Box2BoxTransform((1, 1, 1, 1)), num_classes=2
    )
    regions = Instances((50, 50), proposal_boxes=Boxes(torch.tensor([[0.0, 0, 10, 8]] * 2)))
    regions.gt_boxes = Boxes(torch.tensor([[0.0, 0, 10, 10]] * 2))
    regions.gt_classes = torch.tensor([1, 2])
    logits = torch.tensor([[1e-9, 0.8, 0.2], [1e-9, 1e-9, 1]]).log().requires_grad_()
    losses = layers.losses((logits, torch.zeros(2, 8)), [regions])
    losses["loss_cls"].backward()
    assert logits.grad.abs().max() < 1e-6 and losses["loss_box_reg"] == pytest.approx(0.2)


def test_an_unsure_mask_lowers_its_score():
    masks = torch.tensor([[[0.6, 0.6], [0.4, 0.4]], [[1.0, 1], [0, 0]], [[0.1, 0.1], [0.1, 0.1]]])
    order, scores = by_mask_quality(torch.tensor([0.9, 0.7, 0.9]), masks, 0.05)
    assert order.tolist() == [1, 0] and scores.tolist() == pytest.approx([0.7, 0.9 * 1.2 / 2.8])


def test_a_rare_object_gets_its_share_of_the_positive_regions():
    heads = build_model(config({"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16})).roi_heads
    owner = torch.tensor([0] * 500 + [1] * 10 + [0] * 100)
    positive = torch.tensor([1] * 510 + [0] * 100)
    draws = [heads._sample_proposals(owner, positive, torch.tensor([2, 0])) for _ in range(50)]
    chosen, classes = (torch.stack(column) for column in zip(*draws, strict=True))
    assert torch.equal(classes, torch.where(chosen < 500, 2, torch.where(chosen < 510, 0, 3)))
    assert 0.35 < (classes[:, :8] == 0).float().mean() < 0.55


def test_a_higher_threshold_only_removes_detections():
    model, found = build_model(config({"TEST.DETECTIONS_PER_IMAGE": 1000})).eval(), []
    model.roi_heads.mask_head.predictor.bias.data.fill_(1.0)
    model.roi_heads.box_predictor.cls_score.weight.data *= 30
    for threshold in (0.06, 0.2):
        model.roi_heads.box_predictor.test_score_thresh = threshold
        with torch.no_grad():
            found.append(model(batch((0,)))[0]["instances"].scores)
    assert 0 < len(found[1]) < len(found[0])
    assert torch.allclose(found[0][found[0] > 0.2], found[1])


def test_with_shut_gates_panet_computes_what_its_baseline_does():
    keys = ("BOTTOM_UP.GATE", "POOLING.GATE", "MASK_FC.GAIN")
    shut, scores = config({f"MODEL.PANET.{key}": 1e-9 for key in keys}), []
    for cfg in (without_panet(shut), shut, config()):
        torch.manual_seed(0)
        with torch.no_grad():
            scores.append(build_model(cfg).eval()(batch((0,)))[0]["instances"].scores[:5])
    torch.testing.assert_close(scores[0], scores[1])
    assert len(scores[0]) == 5 and not torch.allclose(scores[0], scores[2])


def test_orthogonalising_equals_the_plain_iteration():
    matrices = [torch.randn(32, 200) * torch.logspace(0, -2, 32)[:, None], torch.randn(32, 70) * 9]
    for matrix, actual in zip(matrices, orthogonalized(matrices), strict=True):
        x = matrix.double() / matrix.norm()
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        torch.testing.assert_close(actual, x.float(), atol=1e-3, rtol=0)


def test_muon_leaves_other_groups_to_adamw_and_moves_its_own_at_adamws_size():
    kernel, bias, twin = (torch.zeros(s, requires_grad=True) for s in ((64, 8, 3, 3), 9, 9))
    kernel.grad, bias.grad = torch.randn_like(kernel) * 1e-4, torch.randn(9)
    twin.grad = bias.grad
    groups = [{"params": [kernel], "orthogonal": True}, {"params": [bias]}]
    Muon(groups, momentum=0.9, lr=1.0).step()
    torch.optim.AdamW([twin], lr=1.0).step()
    assert torch.equal(bias, twin) and (kernel * kernel.grad).sum() < 0
    assert kernel.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.3)
