import math

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from helpers import DEVICE, needs_contrib

from panet_d2 import load_config
from panet_d2.data.dataset import Dataset
from panet_d2.evaluation.voc import voc_scores
from panet_d2.inference.build import build_model
from panet_d2.modeling.rcnn import proposals
from panet_d2.modeling.rcnn.labels import (
    class_overlaps,
    fine_tuning_labels,
    regression_examples,
    sample_windows,
)
from panet_d2.modeling.rcnn.linear import MinedSVM, feature_scale, fit_ridge, fit_svm
from panet_d2.modeling.rcnn.meta_arch import BOX_CODER
from panet_d2.modeling.rcnn.networks import build_network
from panet_d2.modeling.rcnn.pasting import chosen_count, tune_threshold
from panet_d2.modeling.rcnn.warp import Warp


def test_worked_examples_of_the_warp():
    image = torch.rand(3, 375, 500) + 1
    copied, corner, wide = Warp()(
        image, torch.tensor([[100.0, 100, 295, 295], [0, 0, 195, 195], [100, 50, 490, 245]])
    )
    assert torch.allclose(copied, image[:, 84:311, 84:311], atol=1e-4)
    assert (
        corner[:, :16].max() < 1e-3
        and corner[:, :, :16].max() < 1e-3
        and corner[:, 16:, 16:].min() > 0.99
    )
    assert not wide[:, :, -11:].any() and wide[:, :, :-11].min() > 0

    image, box = torch.arange(1.0, 17).view(1, 4, 4), torch.tensor([[0.0, 0, 4, 4]])
    assert Warp(2, 0)(image, box)[0, 0].tolist() == [[3.5, 5.5], [11.5, 13.5]]
    assert Warp(2, 0)(image, box, torch.ones(1, 4, 4).tril())[0, 0].tolist() == [
        [3, 0],
        [11.5, 10.5],
    ]


def test_the_square_modes_keep_the_shape():
    image, box = torch.rand(1, 8, 8) + 1, torch.tensor([[2.0, 3, 6, 5]])
    assert torch.allclose(Warp(4, 0, "square")(image, box)[0], image[:, 2:6, 2:6])
    bare = Warp(4, 0, "bare_square")(image, box)[0]
    assert torch.allclose(bare[:, 1:3], image[:, 3:5, 2:6]) and not bare[:, [0, 3]].any()


def test_worked_example_of_the_label_rules():
    boxes = Boxes(torch.tensor([[0, 0, 10, height] for height in (8, 6, 5, 3, 2)]))
    overlaps, classes = (
        pairwise_iou(boxes, Boxes(torch.tensor([[0, 0, 10, 10]]))),
        torch.tensor([1]),
    )
    assert fine_tuning_labels(overlaps, classes, 2).tolist() == [1, 1, 1, 2, 2]
    assert (class_overlaps(overlaps, classes, 2) < 0.3).T.tolist() == [
        [True] * 5,
        [False] * 4 + [True],
    ]
    assert regression_examples(overlaps)[0].tolist() == [0]
    labels = torch.tensor([0] * 5 + [2] * 500)
    assert labels[sample_windows(labels, 2, 128)].bincount().tolist() == [32, 0, 96]


def test_worked_examples_of_the_linear_models():
    assert feature_scale([np.array([[3, 4], [9, 12]])]) == 2
    weight, bias = fit_svm(np.array([[20.0]]), np.array([[-20.0]]), 0.001, tol=1e-10)
    assert (weight[0], bias) == pytest.approx((0.048, 0.04), abs=1e-6)
    moved = BOX_CODER.apply_deltas(
        torch.tensor([[0.15, -0.05, math.log(1.2), 0]]), torch.tensor([[10.0, 20, 50, 100]])
    )
    assert moved[0].tolist() == pytest.approx([12, 16, 60, 96])
    weight, bias = fit_ridge(np.array([[10.0], [20], [30]]), np.array([[0.1], [0.2], [0.6]]), 1000)
    assert (weight[0, 0], bias[0] - 0.3) == pytest.approx((0.00208645, -0.00012481), abs=1e-8)
    assert 30 * weight[0, 0] + bias[0] == pytest.approx(0.362469, abs=1e-6)


def test_mining_finds_the_svm_of_all_negatives_from_few_of_them():
    features = np.random.default_rng(0).normal(0, 7, (30, 500, 8)).astype(np.float32)
    features[:, 0] += 14
    svm = MinedSVM(np.array([(image, 0) for image in range(30)]), lambda at: features[*at.T], 0.001)
    for image, rows in enumerate(features):
        svm.mine(image, rows, np.arange(500) > 0)
    svm.refit()
    weight, _ = fit_svm(features[:, 0], features[:, 1:].reshape(-1, 8), 0.001)
    assert len(svm.negatives) < 1500 and np.allclose(svm.model[0], weight, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "count"), [("caffenet", 56_954_261), ("alexnet", 57_089_877), ("vgg16", 134_346_581)]
)
def test_parameter_counts(name, count):
    with torch.device("meta"):
        network, widths = build_network(name, 227 - 3 * (name == "vgg16"))
    assert sum(p.numel() for p in network.parameters()) + 4097 * 21 == count
    assert widths["fc6"] == widths["fc7"] == 4096 and widths["pool5"] in (9216, 25088)


def test_worked_example_of_detection(monkeypatch):
    model = build_model(load_config("quick/rcnn", ["MODEL.CLASSIC_RCNN.NUM_CLASSES", 1])).eval()
    monkeypatch.setattr(
        model, "_scores", lambda _: torch.tensor([[0.5], [0.2], [-0.4]], device=DEVICE)
    )
    boxes = Boxes(torch.tensor([[0, 0, 10, 10], [5, 0, 15, 10], [10, 0, 20, 10]]))
    with torch.no_grad():
        (output,) = model(
            [
                {
                    "image": torch.zeros(3, 10, 20),
                    "proposals": Instances((10, 20), proposal_boxes=boxes),
                }
            ]
        )
    assert output["instances"].scores.tolist() == pytest.approx([0.5, -0.4])


def test_worked_example_of_voc_map():
    objects = [
        {"bbox": [20 * n, 0, 20 * n + 10, 10], "category_id": 0, "iscrowd": 0} for n in range(5)
    ]
    objects[4]["difficult"] = True
    ranked = [0, 80, 0, 20, 500, 40]  # hit, exempt, duplicate, hit, miss, hit
    found = [
        {"bbox": [x, 0, 10, 10], "class_index": 0, "score": -rank} for rank, x in enumerate(ranked)
    ]
    scores = voc_scores(Dataset("", [{"annotations": objects}], ["a"], {}), [found])
    assert scores == pytest.approx({"VOC07": 56.3636, "VOC12": 56.6667}, abs=1e-4)


def test_pasting_asks_more_of_each_further_region():
    assert chosen_count(np.array([0.5, 0.31, 0.31]), 0.28) == 2
    assert tune_threshold([np.array([0.9, 0.9, 0.505])]) == pytest.approx(0.47)


@needs_contrib
def test_proposals_are_repeatable_and_cached_by_content(shapes, monkeypatch, tmp_path):
    image = cv2.imread(shapes / "0001.jpg")
    first = proposals.selective_search(image)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert np.array_equal(first, proposals.selective_search(image)) and len(first) > 10
    assert (first[:, 2:] - first[:, :2]).min() >= 20 and not len(
        proposals.selective_search(image[:9])
    )

    monkeypatch.delattr(cv2, "ximgproc")
    assert len(proposals.selective_search(image.copy(), topk=5)) == 5
    with pytest.raises(ImportError, match="contrib"):
        proposals.selective_search(255 - image)
