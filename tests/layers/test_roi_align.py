import pytest
import torch
import torchvision

from panet_d2.exporting.pooling import MatrixROIAlign
from panet_d2.layers.roi_align import roi_align

AWKWARD = [
    [0, -30, -30, 20, 25],  # partly outside
    [1, 300, 300, 400, 420],  # wholly outside
    [0, 10, 10, 10, 10],  # empty
    [1, 5, 7, 60, 7],  # flat
    [1, 0, 0, 92, 68],  # the whole image
    [0, -200, -200, 300, 300],  # so large that an adaptive grid falls back
]


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [0, 1, 2, 3])
@pytest.mark.parametrize("size", [(7, 7), (14, 5)])
def test_equals_torchvision_in_values_and_gradients(aligned, ratio, size):
    features = torch.randn(2, 6, 17, 23, requires_grad=True)
    corners = (torch.rand(30, 2, 2).sort(1).values * 90).flatten(1)
    rois = torch.cat([torch.cat([torch.randint(2, (30, 1)), corners], 1), torch.tensor(AWKWARD)])
    ours = roi_align(features, rois, size, 0.25, ratio, aligned)
    theirs = torchvision.ops.roi_align(features, rois, size, 0.25, ratio, aligned)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    grad = torch.randn_like(theirs)
    gradients = [torch.autograd.grad(output, features, grad) for output in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize(("size", "ratio"), [((7, 7), 2), ((14, 5), 3)])
def test_the_exported_form_equals_torchvision_on_another_size(aligned, size, ratio):
    rois = torch.tensor([*AWKWARD, [0, 20.3, 11.7, 55.1, 40.2]]) * torch.tensor([0, 1, 1, 1, 1])
    example = torch.randn(1, 6, 9, 5), rois[:2]
    traced = torch.jit.trace(MatrixROIAlign(size, 0.25, ratio, aligned), example)
    features = torch.randn(1, 6, 17, 23)
    theirs = torchvision.ops.roi_align(features, rois, size, 0.25, ratio, aligned)
    torch.testing.assert_close(traced(features, rois), theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("ratio", [0, 2])
def test_no_boxes_still_reach_the_features(ratio):
    features = torch.randn(1, 4, 8, 8, requires_grad=True)
    pooled = roi_align(features, torch.zeros(0, 5), (7, 7), 0.25, ratio, True)
    pooled.sum().backward()
    assert pooled.shape == (0, 4, 7, 7) and not features.grad.any()


def test_half_precision_features_do_not_move_the_boxes():
    ramp = torch.arange(300.0).remainder(2).expand(1, 1, 4, 300)
    rois = torch.tensor([[0, 1027.0, 0, 1055, 8]])
    exact = roi_align(ramp, rois, (7, 7), 0.25, 2, True)
    rounded = roi_align(ramp.bfloat16(), rois, (7, 7), 0.25, 2, True)
    torch.testing.assert_close(rounded.float(), exact, atol=0.01, rtol=0)
