import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from detectron2.modeling import build_model
from helpers import DEVICE, batch, take_step, tiny_config

from panet_d2 import Predictor, accelerate, read_dataset
from panet_d2.evaluation.loop import evaluate
from panet_d2.fast import apply_speed_settings, heads, layers, private, rpn, use_plain_path

FROZEN = {"MODEL.RESNETS.NORM": "FrozenBN"}
R18 = {
    "MODEL.RESNETS.DEPTH": 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
}
TWO_CONVS = {"MODEL.ROI_BOX_HEAD.NUM_CONV": 2}
STOCK = {
    "MODEL.FPN.NORM": "",
    "MODEL.ROI_MASK_HEAD.NORM": "",
    "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 0,
}


def both_paths(settings, name="quick/panet"):
    plain = use_plain_path(build_model(tiny_config(settings, name)))
    for key, tensor in plain.state_dict().items():
        if "bottom_up" in key and key.endswith("norm.weight"):
            tensor.uniform_(0.3, 0.7)
        elif key.endswith(("predictor.weight", "cls_score.weight", "logits.weight", "deconv.bias")):
            tensor.normal_(std=0.1)
    return plain, accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize("tile", [0, 4])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("quick/panet", FROZEN),
        ("quick/panet", FROZEN | R18 | TWO_CONVS),
        ("quick/mask_rcnn", FROZEN | STOCK),
    ],
)
def test_same_results_losses_and_gradients(name, settings, tile, monkeypatch):
    for module in (layers, rpn):
        monkeypatch.setattr(module, "best_tile", lambda *_: tile)
    monkeypatch.setattr(heads, "_CELLS_IN_THE_CACHE", 200)
    monkeypatch.setattr(heads, "_CHUNK_BYTES", 50_000)
    plain, fast = both_paths(settings, name)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=0, rtol=0)
    inputs = batch(size=(71, 101))
    with torch.no_grad():
        expected, actual = (
            m.eval().inference(inputs, do_postprocess=False)[0] for m in (plain, fast)
        )
    assert len(expected) > 10
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.pred_masks, expected.pred_masks, atol=1e-3, rtol=0)
    assert take_step(fast, inputs) == pytest.approx(take_step(plain, inputs), rel=1e-3)
    for (key, a), b in zip(fast.named_parameters(), plain.parameters(), strict=True):
        assert (a.grad - b.grad).norm() <= 2e-2 * b.grad.norm() + 1e-4, key


def test_no_detections():
    _, fast = both_paths({"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1.0})
    with torch.no_grad():
        assert fast.eval()(batch())[0]["instances"].pred_masks.shape == (0, 64, 96)


@pytest.mark.parametrize("dtype", [torch.bfloat16, *[torch.float16] * (DEVICE == "cuda")])
def test_mixed_precision_stays_close(dtype):
    plain, fast = both_paths(FROZEN)
    with torch.autocast(DEVICE, dtype):
        mixed = take_step(fast, batch())
    assert sum(mixed.values()) == pytest.approx(sum(take_step(plain, batch()).values()), rel=0.15)
    assert all(parameter.grad.isfinite().all() for parameter in fast.parameters())


def test_hooks_see_maps_that_are_not_overwritten():
    seen = []
    for model in both_paths(FROZEN):
        for module in (model.backbone.bottom_up.res3[1], model.backbone.fpn_lateral3):
            module.register_forward_hook(lambda _, __, output: seen.append(output))
        with torch.no_grad():
            model.eval()(batch())
    torch.testing.assert_close(seen[:2], seen[2:], atol=1e-4, rtol=1e-4)


def test_it_pickles_and_goes_back_to_stock_modules():
    plain, fast = both_paths(FROZEN)
    kinds = [[type(m) for m in model.modules()] for model in (plain, fast)]
    assert kinds[0] != kinds[1]
    assert [type(m) for m in use_plain_path(pickle.loads(pickle.dumps(fast))).modules()] == kinds[0]


def test_a_trained_model_scores_the_same_on_both_paths(trained, shapes):
    predictors = [Predictor(trained, ["SPEED.ACCELERATE", fast]) for fast in (True, False)]
    fast, plain = (
        evaluate(p.model, p.card, read_dataset(shapes))["segm"]["AP"] for p in predictors
    )
    assert fast == pytest.approx(plain, abs=0.05) and plain > 30
    scores = [predictor(shapes / "0001.jpg")["instances"].scores for predictor in predictors]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


def test_results_stay_when_torchs_private_names_are_gone(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(layers, "onednn", private.onednn.__wrapped__)
    monkeypatch.setattr(torch, "_dynamo", object(), raising=False)
    assert layers.onednn() is None and private.is_watched(object())
    tensor = SimpleNamespace(is_inference=lambda: False)
    assert private.write_count(tensor) != private.write_count(tensor)
    assert private.mark_dynamic(tensor, 0) is tensor
    monkeypatch.undo()
    monkeypatch.setattr(layers, "onednn", lambda: None)
    with torch.no_grad():
        scores = [model.eval()(batch())[0]["instances"].scores for model in both_paths(FROZEN)]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


def test_the_trunk_alone_in_bfloat16():
    settings = FROZEN | {"SPEED.PRECISION": "bfloat16-trunk"}
    exact = both_paths(FROZEN)[1]
    half = copy.deepcopy(apply_speed_settings(copy.deepcopy(exact), tiny_config(settings)))
    assert take_step(half, batch()) == pytest.approx(take_step(exact, batch()), rel=1e-5)
    x = torch.randn(1, 3, 64, 64, device=DEVICE)
    with torch.no_grad():
        actual, expected = (model.eval().backbone(x)["p3"] for model in (half, exact))
    assert (
        actual.dtype == torch.float32 and 1e-4 < (actual - expected).norm() / expected.norm() < 0.1
    )
    with pytest.raises(ValueError, match="needs a backbone with a neck"):
        apply_speed_settings(torch.nn.Identity(), tiny_config(settings))


@pytest.mark.skipif(DEVICE != "cpu", reason="A GPU takes all regions at once")
def test_a_batch_gives_the_heads_no_more_regions_at_once_than_one_image(monkeypatch):
    monkeypatch.setattr(heads, "_SMALLEST_CHUNK_BYTES", 1)
    _, fast = both_paths({})
    at_once = {"box": [], "mask": []}
    for name, layer in (("box", "fc1"), ("mask", "mask_fcn2")):
        watched = fast.get_submodule(f"roi_heads.{name}_head.{layer}")
        watched.register_forward_hook(lambda _, __, y, name=name: at_once[name].append(len(y)))
    with torch.no_grad():
        fast.eval()(batch(objects=(1,)) * 3)
    for counts in at_once.values():
        assert len(counts) == 3 and len(set(counts)) == 1 and counts[0] > 0
