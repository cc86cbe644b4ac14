import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlign
from detectron2.modeling import build_model
from detectron2.modeling.backbone.resnet import BasicStem
from detectron2.structures import Boxes, Instances
from helpers import DEVICE, tiny_config

from panet_d2 import accelerate
from panet_d2.fast import backbone
from panet_d2.fast.cpu import pooled_conv, winograd
from panet_d2.fast.cpu.group_norm import group_norm_
from panet_d2.fast.private import onednn
from panet_d2.layers.roi_align import FastROIAlign

needs_onednn = pytest.mark.skipif(not onednn(), reason="an x86 fast path")


def assert_same_function(ours, plain, inputs, tolerance):
    expected = plain()
    grad = torch.randn_like(expected)
    with torch.no_grad():
        untracked = ours()
    actual = [untracked, *torch.autograd.grad(ours(), inputs, grad)]
    for a, b in zip(actual, [expected, *torch.autograd.grad(expected, inputs, grad)], strict=True):
        assert (a - b).abs().max() <= tolerance * b.abs().max()


@needs_onednn
@pytest.mark.parametrize("tile", [4, 6, 7])
@pytest.mark.parametrize("shape", [(9, 7, 7), (5, 14, 14), (2, 13, 29), (3, 1, 1), (1, 50, 3)])
@pytest.mark.parametrize("chunk", [1, 40_000, 1 << 24])
def test_winograd_equals_direct_convolution(tile, shape, chunk, monkeypatch):
    monkeypatch.setattr(winograd, "_CHUNK_BYTES", chunk)
    x = torch.randn(shape[0], 8, *shape[1:], requires_grad=True)
    weight = torch.randn(12, 8, 3, 3, requires_grad=True)
    assert_same_function(
        lambda: winograd.winograd_conv(
            x, weight, tile, lambda y: y - y.mean((1, 2, 3), keepdim=True)
        ),
        lambda: (y := F.conv2d(x, weight, padding=1)) - y.mean((1, 2, 3), keepdim=True),
        [x, weight],
        2e-4,
    )


@needs_onednn
@pytest.mark.parametrize("size", [(40, 64), (80, 120), (88, 128)])
@torch.no_grad()
def test_winograd_never_makes_onednn_lay_out_its_kernels_again(size, capfd):
    x, convolve = torch.randn(1, 256, *size), winograd.Winograd(torch.randn(256, 256, 3, 3), 4)
    convolve(x)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        convolve(x)
    log = capfd.readouterr().out
    assert ",convolution," in log and ",reorder," not in log


def test_winograd_is_chosen_only_where_it_pays():
    assert winograd.best_tile(torch.Size([500, 256, 7, 7]), 256) == 7
    assert winograd.best_tile(torch.Size([1, 256, 200, 304]), 256) in (4, 6)
    assert not winograd.best_tile(torch.Size([3, 256, 7, 7]), 256)
    assert not winograd.best_tile(torch.Size([1, 32, 200, 304]), 32)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("shape", [(5, 64, 7, 7), (2, 96, 101, 67), (1, 64, 2, 1)])
def test_group_norm_equals_torchs(shape, relu):
    norm = torch.nn.GroupNorm(32, shape[1])
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    x = (torch.randn(shape) + 3).requires_grad_()
    finish = F.relu if relu else torch.clone
    inputs = [x, norm.weight, norm.bias]
    assert_same_function(
        lambda: group_norm_(x.clone(), norm, relu), lambda: finish(norm(x)), inputs, 1e-4
    )


def test_folded_weights_follow_every_change():
    def layer():
        conv = Conv2d(4, 6, 3, norm=FrozenBatchNorm2d(6)).to(DEVICE)
        conv.norm.running_var.uniform_(0.5, 2), conv.norm.bias.normal_()
        return conv.eval()

    def agree(dtype=torch.float32):
        with torch.no_grad():
            torch.testing.assert_close(fast(x.to(dtype)), plain(x.to(dtype)), atol=1e-5, rtol=1e-5)

    x, fast = torch.randn(1, 4, 9, 9, device=DEVICE), accelerate(layer())
    for _ in range(2):
        plain = layer()
        fast.load_state_dict(plain.state_dict())
        agree()
    for conv in (fast, plain):
        conv.train()(x).sum().backward()
        conv.weight.data -= 0.01 * conv.weight.grad
        conv.eval()
    agree()
    fast.double(), plain.double()
    agree(torch.float64)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_anchor_labels_equal_stock(count):
    rpn = build_model(tiny_config({"MODEL.DEVICE": "cpu"})).proposal_generator
    anchors = rpn.anchor_generator(
        [torch.zeros(1, 1, 300 // s + 1, 420 // s + 1) for s in (4, 8, 16, 32, 64)]
    )
    corner = (torch.rand(count, 2) * 280).round()  # Whole pixels make ties.
    boxes = Boxes(torch.cat([corner, corner + torch.randint(2, 120, (count, 2))], 1))
    rpn.batch_size_per_image, results = 10**6, []
    for model in (lambda: rpn, lambda: accelerate(rpn)):
        results.append(
            model().label_and_sample_anchors(anchors, [Instances((300, 420), gt_boxes=boxes)])
        )
    torch.testing.assert_close(*results, atol=0, rtol=0)


@needs_onednn
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sum_cost", [-1e9, 1e9], ids=["conv first", "pooling first"])
@torch.no_grad()
def test_pooling_and_convolving_in_either_order(aligned, sum_cost, monkeypatch):
    monkeypatch.setattr(pooled_conv, "_SUM_COST", sum_cost)
    monkeypatch.setattr(pooled_conv, "_SUMS_BYTES", 20_000)
    features, weight = torch.randn(3, 8, 9, 13), torch.randn(6, 8, 3, 3)
    corners = (torch.rand(40, 2, 2) * 90 - 20).sort(1).values.flatten(1)  # Some lie outside.
    corners[0, 2:] = corners[0, :2]
    rois = torch.cat([torch.randint(1, 3, (40, 1)), corners], 1)
    settings = (7, 5), 0.25, 2, aligned
    pool, pieces = FastROIAlign(*settings), [slice(0, 25), slice(25, 50)]
    expected = F.conv2d(ROIAlign(*settings)(features, rois), weight, padding=1)
    actual = torch.full_like(expected, torch.nan)
    for rows, values in pooled_conv.pooled_conv(onednn(), features, rois, pool, weight, pieces):
        assert len(values) <= 25
        actual[rows] = values
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("height", [64, 65, 67, 130, 199])
@torch.no_grad()
def test_the_stem_in_bands_equals_the_whole(height, monkeypatch):
    monkeypatch.setattr(backbone, "_STEM_PIXELS_AT_ONCE", 1)
    stem, x = BasicStem(3, 8, "FrozenBN"), torch.randn(2, 3, height, 21)
    expected = stem(x)
    torch.testing.assert_close(accelerate(stem)(x), expected, atol=1e-5, rtol=1e-5)


@needs_onednn
@torch.no_grad()
def test_any_number_of_regions_reaches_onednn_in_a_few_sizes(monkeypatch):
    library, weight, sizes = onednn(), torch.randn(8, 8, 3, 3), set()
    convolve = library._conv
    monkeypatch.setattr(library, "_conv", lambda x, *rest: sizes.add(len(x)) or convolve(x, *rest))
    for count in range(1, 101):
        x = torch.randn(count, 8, 14, 14).contiguous(memory_format=torch.channels_last)
        output = library.conv(x, weight, None, ([1, 1], [1, 1], [1, 1], 1))
        assert output.is_contiguous(memory_format=torch.channels_last)
        assert torch.allclose(output, F.conv2d(x, weight, padding=1), atol=1e-4)
    assert sizes == {*range(1, 9), 16, 32, 64}
