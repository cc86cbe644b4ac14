import copy
import math

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from helpers import DEVICE, SMALL_STLNET, TINY, assert_trains, pairs, take_step

from panet_d2 import TextureBranch, load_config
from panet_d2.bench.references import use_direct_form
from panet_d2.inference.build import build_model
from panet_d2.layers.resize import average_to
from panet_d2.modeling import STLNetHead
from panet_d2.modeling.stlnet.counting import co_occurrence, histogram, quantize, similarity
from panet_d2.modeling.stlnet.loss import hard_pixel_loss
from panet_d2.modeling.stlnet.texture import PyramidTexture

FOUR = [(1, 0), (4, 3), (3, -4), (0, 1)]
EIGHT = [*FOUR, (4, -3), (3, 4), (0, -1), (1, 0)]


def encode(pixels, levels, kind="code"):
    pixels = torch.tensor([pixels], dtype=torch.float64)
    centres, encoding = quantize(
        similarity(pixels, pixels.mean(1, keepdim=True))[..., 0], levels, kind
    )
    return centres[0], encoding[0]


def close(tensor, expected):
    return torch.allclose(tensor, torch.tensor(expected).to(tensor), atol=1e-5)


def test_worked_examples_of_the_histogram():
    centres, encoding = encode(FOUR, 4)
    assert close(centres, [0.125, 0.375, 0.625, 0.875])
    assert close(
        encoding, [[0, 0, 0, 0.875], [0, 0, 0.825, 0.925], [0, 0.775, 0.975, 0], [0.875, 0, 0, 0]]
    )
    assert close(histogram(encoding), [0.166667, 0.147619, 0.342857, 0.342857])
    assert close(encoding @ torch.arange(1.0, 5).double(), [3.5, 6.175, 4.475, 0.875])
    centres, encoding = encode(FOUR, 4, "paper")
    assert close(centres, [0.25, 0.5, 0.75, 1]) and not encoding[3].any()
    assert close(histogram(encoding), [0, 0.315789, 0.333333, 0.350877])


def test_worked_examples_of_co_occurrence():
    centres, encoding = encode(EIGHT, 2)
    assert close(centres, [0.25, 0.75])
    assert close(co_occurrence(encoding.view(2, 4, 2)), [[0, 0.164557], [0.405063, 0.430380]])
    assert close(
        co_occurrence(encoding.view(2, 4, 2), (0, 1)), [[0.152941, 0.088235], [0.393725, 0.365098]]
    )


@pytest.mark.parametrize("levels", [4, 128])
def test_identical_pixels_count_as_nothing(levels):
    centres, encoding = encode([(3, 4)] * 4, levels)
    assert close(centres, [1] * levels) and not encoding.any()
    assert not histogram(encoding).any() and not co_occurrence(encoding.view(2, 2, -1)).any()


@pytest.mark.parametrize(("least", "expected"), [(1, 0.857399), (3, 0.645981), (10, 0.510826)])
def test_worked_example_of_the_hard_pixel_loss(least, expected):
    right = torch.tensor([0.9, 0.8, 0.6, 0.3, 0.01])
    logits, labels = (
        torch.stack([right, 1 - right]).log()[None, :, None],
        torch.tensor([[[0, 0, 0, 0, 255]]]),
    )
    assert hard_pixel_loss(logits, labels, 255, 0.7, least).item() == pytest.approx(
        expected, abs=1e-5
    )


def test_the_size_rule():
    rule = {(97, 97): (96, 96), (128, 256): (126, 252), (32, 32): (30, 30), (4, 4): (6, 6)}
    for size, expected in rule.items():
        assert PyramidTexture(8, 8).divisible(torch.zeros(1, 1, *size)).shape[2:] == expected
    assert TextureBranch()(torch.randn(1, 768, 4, 7)).shape == (1, 768, 4, 7)


def test_a_traced_average_follows_the_input_size():
    traced = torch.jit.trace(
        lambda x, like: average_to(x, like.shape), (torch.rand(1, 1, 4, 4), torch.zeros(2, 2))
    )
    x = torch.rand(1, 2, 13, 5)
    assert torch.allclose(traced(x, torch.zeros(7, 6)), F.adaptive_avg_pool2d(x, (7, 6)))


def test_parameter_counts_are_the_measured_ones():
    shapes = {f"res{n}": ShapeSpec(channels=64 << n, stride=8) for n in range(2, 6)}
    head = STLNetHead(shapes, num_classes=19, texture={})
    parts = head.texture, head.texture.tem, head.texture.ptfem, head.classifier, head.context
    counts = [sum(p.numel() for p in part.parameters()) for part in parts]
    assert counts == [1_504_384, 746_880, 560_384, 4_723_987, 15_206_656]


@pytest.mark.parametrize("size", [(13, 25), (24, 18)])
@pytest.mark.parametrize("options", [{}, {"quantizer": "paper"}])
def test_fast_and_direct_forms_agree_in_float64(size, options):
    fast = TextureBranch(
        12, 16, tem=options, ptfem=options | {"offset": (0, 1)} if options else {}
    ).double()
    x, weights = torch.randn(2, 12, *size).double(), torch.randn(2, 48, *size).double()
    results = []
    for branch in (use_direct_form(copy.deepcopy(fast)), fast):
        output = branch(x.requires_grad_())
        results.append(
            [output, *torch.autograd.grad((output * weights).sum(), [x, *branch.parameters()])]
        )
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-8)


def small(**settings):
    own = {f"MODEL.STLNET.{key}": value for key, value in settings.items()}
    return build_model(
        load_config("quick/stlnet", pairs(SMALL_STLNET | {"MODEL.RESNETS.NORM": "FrozenBN"} | own))
    )


def one_image(size, label=1, constant=False):
    image = torch.full((3, *size), 7.0) if constant else torch.rand(3, *size) * 255
    return [{"image": image, "sem_seg": torch.full(size, label)}]


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("size", "label", "constant"),
    [((32, 32), 1, True), ((100, 150), 255, False), ((33, 97), 0, False)],
)
def test_awkward_input_gives_finite_results(size, label, constant, mixed):
    model, inputs = small(), one_image(size, label, constant)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
        assert_trains(model, inputs)
        with torch.no_grad():
            logits = model.eval()(inputs)[0]["sem_seg"]
    assert logits.shape == (4, *size) and logits.isfinite().all()


def test_logits_are_resized_to_the_input_not_to_whole_strides():
    model = small(OUTPUT_STRIDE=8).eval()
    features = model.backbone(torch.randn(1, 3, 65, 41, device=DEVICE))
    assert features["res5"].shape[2:] == (9, 6) and model.sem_seg_head(features)[0].shape[2:] == (
        65,
        41,
    )


def test_it_runs_on_pafpn_from_32_pixels():
    assert_trains(
        build_model(
            load_config("quick/stlnet_pafpn", pairs(TINY | {"MODEL.RESNETS.NORM": "FrozenBN"}))
        ),
        one_image((32, 32)),
    )


@pytest.mark.parametrize(
    "switch",
    [
        {"TEXTURE.ENABLED": False},
        {"TEM.ENABLED": False},
        {"PTFEM.ENABLED": False},
        {"TEM.ATTENTION": False},
        {"TEM.LEVELS": 16},
        {"PTFEM.SCALES": (1, 2, 4, 8)},
        {"LOSS.TYPE": "top_share"},
    ],
)
def test_each_switch_changes_the_loss(switch):
    def loss(settings):
        torch.manual_seed(0)
        inputs = one_image((64, 64))
        return take_step(small(**settings), inputs)["loss_sem_seg"]

    assert loss({}) != loss(switch) < math.inf
