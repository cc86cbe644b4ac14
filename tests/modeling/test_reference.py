"""Against what the authors' own code computed from the same weights."""

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, ImageList, Instances
from helpers import ROOT, pairs, reference_weights

from panet_d2 import accelerate, load_config
from panet_d2.weights.official_panet import OFFICIAL_SETTINGS, convert_official, official_config


def continuous(boxes):
    return torch.from_numpy(boxes).float() + torch.tensor([0, 0, 1, 1])


@torch.no_grad()
def check_against(model, expected):
    def close(actual, name, rows=slice(None), atol=1e-4):
        np.testing.assert_allclose(
            actual.cpu().numpy(), expected[name][rows], atol=atol, err_msg=name
        )

    image = torch.from_numpy(np.random.RandomState(0).standard_normal((1, 3, 128, 160))).float()
    features = model.backbone(image.to(model.device))
    maps, heads = list(features.values()), model.roi_heads
    logits, _ = model.proposal_generator.rpn_head(maps)
    for level in range(2, 7):
        close(features[f"p{level}"][0, ::32].view(expected[f"n{level}"].shape), f"n{level}")
        close(logits[level - 2][0], f"rpn_logits{level}")

    def classify(boxes):
        scores, deltas = heads.box_predictor(heads.box_head(heads.box_pooler(maps[:4], [boxes])))
        return scores.softmax(1).roll(1, 1), deltas

    boxes = Boxes(continuous(expected["boxes"])).to(model.device)
    probabilities, deltas = classify(boxes)
    close(probabilities, "class_probs")
    close(deltas, "box_deltas", np.s_[:, 4:])
    for column, label in enumerate((1, 17, 80) if "mask_probs" in expected else ()):
        found = Instances((128, 160), pred_boxes=boxes)
        found.pred_classes = torch.full((len(boxes),), label - 1, device=model.device)
        close(
            heads.forward_with_given_boxes(features, [found])[0].pred_masks[:, 0],
            "mask_probs",
            np.s_[:, column],
        )

    # The authors keep their sixth proposal, which lies outside the image, as a strip.
    kept = np.delete(np.arange(20), 5)
    proposals = model.proposal_generator(ImageList(image, [(128, 160)]), features)[0][
        0
    ].proposal_boxes[:19]
    close(proposals.tensor.cpu() - torch.tensor([0, 0, 1, 1]), "top_proposals", kept, atol=5e-3)
    close(classify(proposals)[0], "top_class_probs", kept)


@pytest.mark.parametrize("name", ["mask_4conv1fc", "det_2fc"])
def test_matches_the_authors_outputs_plain_and_fast(name):
    state = reference_weights(name)
    model = build_model(
        load_config(official_config(convert_official(state)), pairs(OFFICIAL_SETTINGS))
    ).eval()
    model.load_state_dict(convert_official(state))
    expected = np.load(ROOT / f"tests/reference/{name}.npz")
    check_against(model, expected)
    check_against(accelerate(model), expected)


@pytest.mark.parametrize(
    ("name", "authors", "background_rows"),
    [
        ("COCO/panet_R_50_2x", 73_356_357, 4 * 1025 + 257),
        ("COCO/panet_box_R_50_1x", 48_385_508, 4 * 1025),
        ("COCO/panet_box_2fc_R_50_1x", 83_851_236, 4 * 1025),
    ],
)
def test_parameter_counts(name, authors, background_rows):
    with torch.device("meta"):
        state = build_model(load_config(name, ["MODEL.DEVICE", "meta"])).state_dict()
    counted = sum(v.numel() for k, v in state.items() if "running" not in k and "tracked" not in k)
    assert counted == authors - background_rows
