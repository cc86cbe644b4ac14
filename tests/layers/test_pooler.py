"""Levels that are mixed with each region's own, in inference and as training computes them."""

import pytest
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes

from panet_d2.layers.pooler import MultiLevelROIPooler, PooledLevels

SIDES = (20, 400, 130, 900, 60, 250)


@pytest.mark.parametrize("regions", [0, len(SIDES)])
@pytest.mark.parametrize(("gate", "ramping"), [(0.3, False), (0.3, True), (0.0, True)])
def test_inference_mixes_a_few_regions_at_a_time_to_the_same_grids(gate, ramping, regions):
    stock = ROIPooler(7, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 2, "ROIAlignV2")
    pooler = MultiLevelROIPooler(stock, gate=gate).eval()
    if gate:
        pooler.gates.data.uniform_()
    if ramping:
        pooler.ramp.begin()
    maps = [torch.randn(1, 8, 256 >> level, 256 >> level) for level in range(4)]
    boxes = [Boxes(torch.tensor([[5.0, 9, side, side] for side in SIDES])[:regions])]
    expected = pooler(maps, boxes).detach()
    with torch.no_grad():
        levels = pooler(maps, boxes)
        assert isinstance(levels, PooledLevels) and levels.shape == expected.shape
        torch.testing.assert_close(torch.stack([*levels.unbind()]), expected)
        torch.testing.assert_close(
            torch.stack([*levels.narrow(1, 2, 3).unbind()]), expected[:, 2:5]
        )
