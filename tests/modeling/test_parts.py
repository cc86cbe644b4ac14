import itertools

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.structures import Boxes
from helpers import DEVICE, assert_trains, batch, take_step, tiny_config

from panet_d2 import add_adaptive_pooling
from panet_d2.config import flatten
from panet_d2.inference import build
from panet_d2.layers.level_fusion import LevelFusion
from panet_d2.layers.stand_ins import stock_type
from panet_d2.modeling.upgrade import without_panet

OFF = {
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_MASK_HEAD.NAME": "MaskRCNNConvUpsampleHead",
}
TWO_FC = {"MODEL.ROI_BOX_HEAD.NUM_CONV": 0, "MODEL.ROI_BOX_HEAD.NUM_FC": 2}
CASCADE = {
    "MODEL.ROI_HEADS.NAME": "PANetCascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
}
COMBINATIONS = [dict(off) for n in range(4) for off in itertools.combinations(OFF.items(), n)]
VARIANTS = [
    TWO_FC,
    TWO_FC | {"MODEL.PANET.POOLING.FUSION": "sum", "MODEL.PANET.POOLING.SHARED": True},
    TWO_FC | {"MODEL.ROI_BOX_HEAD.NAME": "PANetBoxHead", "MODEL.PANET.BOX_HEAD.FC_NORM": "GN"},
    {"MODEL.PANET.POOLING.FUSE_AFTER_FIRST_LAYER": False},
    {"MODEL.PANET.POOLING.BRANCHES": ("mask",), "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True},
    {"MODEL.PANET.MASK_FC.AFTER_CONV": 1, "MODEL.PANET.MASK_FC.MERGE": "prod"},
    {"MODEL.PANET.MASK_FC.AFTER_CONV": 2, "MODEL.PANET.MASK_FC.MERGE": "max"},
    {"MODEL.ROI_BOX_HEAD.NORM": "naiveSyncBN_N", "MODEL.ROI_MASK_HEAD.NORM": "naiveSyncBN_N"},
    {"MODEL.FPN.NORM": "", "MODEL.ROI_BOX_HEAD.NORM": "", "MODEL.ROI_MASK_HEAD.NORM": ""},
    CASCADE,
]


@pytest.mark.parametrize("builder", [build_model, build.build_model], ids=["stock", "fast"])
@pytest.mark.parametrize(
    "settings", COMBINATIONS + VARIANTS, ids=lambda s: "-".join(map(str, s.values()))
)
def test_trains_with_and_without_objects_and_infers(builder, settings):
    model = builder(tiny_config(settings))
    assert stock_type(model) is GeneralizedRCNN
    assert_trains(model, batch())
    assert_trains(model, batch(objects=(0, 0)))
    with torch.no_grad():
        found = model.eval()(batch())[0]["instances"]
    assert len(found) and found.pred_masks.shape[1:] == (64, 96)


def test_with_all_three_off_it_is_stock_mask_rcnn():
    ours, stock_cfg = without_panet(tiny_config()), get_cfg()
    known = dict(flatten(stock_cfg))
    stock_cfg.merge_from_list(
        [x for k, v in flatten(tiny_config(OFF)) if k in known for x in (k, v)]
    )
    stock, model = build_model(stock_cfg).eval(), build_model(ours).eval()
    model.load_state_dict(stock.state_dict())
    with torch.no_grad():
        first, second = (m(batch())[0]["instances"] for m in (stock, model))
    assert len(first) and torch.equal(first.scores, second.scores)
    assert torch.equal(first.pred_masks, second.pred_masks)


@pytest.mark.parametrize("branch", ["box", "mask"])
def test_one_region_sends_gradient_to_every_level(branch):
    heads = build_model(tiny_config()).roi_heads
    maps = [
        torch.randn(1, 32, 64 >> i, 64 >> i, device=DEVICE, requires_grad=True) for i in range(4)
    ]
    pooled = getattr(heads, f"{branch}_pooler")(
        maps, [Boxes(torch.tensor([[20.0, 20, 40, 40]])).to(DEVICE)]
    )
    output = heads.box_head(pooled) if branch == "box" else heads.mask_head.layers(pooled)
    output.square().sum().backward()
    assert all(level.grad.abs().sum() > 0 for level in maps)


@pytest.mark.parametrize("settings", [{}, TWO_FC, CASCADE])
def test_on_one_level_gradients_equal_the_stock_heads(settings):
    cfg = tiny_config(settings | {"MODEL.ROI_HEADS.IN_FEATURES": ["p3"], "MODEL.DEVICE": "cpu"})
    stock, ours = build_model(without_panet(cfg)), build_model(without_panet(cfg))
    add_adaptive_pooling(ours.roi_heads, ramp_steps=0)
    ours.load_state_dict(stock.state_dict())  # Stock keys fill the level's copy.
    assert take_step(ours, batch()) == pytest.approx(take_step(stock, batch()), rel=1e-4)
    gradients = [model.backbone.fpn_output3.weight.grad for model in (ours, stock)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_each_level_starts_with_weights_of_its_own():
    layers = build_model(tiny_config()).roi_heads.box_head.conv1
    assert len(layers) == 4 and not torch.equal(layers[0].weight, layers[3].weight)


@pytest.mark.parametrize("settings", [{}, TWO_FC], ids=["with a norm", "without"])
def test_coarse_levels_start_as_weak_as_the_gain_says(settings):
    def first_outputs(gain):
        torch.manual_seed(0)
        model = build_model(tiny_config(settings | {"MODEL.PANET.POOLING.COARSE_GAIN": gain}))
        (fusion,) = (m for m in model.roi_heads.box_head if isinstance(m, LevelFusion))
        grid = torch.randn(5, 32, 7, 7, device=DEVICE)
        return [fusion.run_level(level, grid) for level in range(4)]

    for weak, full, gain in zip(
        first_outputs(0.1), first_outputs(1.0), (1, 0.1, 0.1, 0.1), strict=True
    ):
        assert full.max() > 1
        torch.testing.assert_close(weak, gain * full, atol=1e-4, rtol=1e-3)


def test_adaptive_pooling_is_refused_twice_and_on_other_heads():
    with pytest.raises(ValueError, match="already"):
        add_adaptive_pooling(build_model(tiny_config()).roi_heads)
    heads = build_model(tiny_config(OFF)).roi_heads
    heads.mask_head, pooler = torch.nn.Conv2d(1, 1, 1), heads.box_pooler
    with pytest.raises(ValueError, match="sequential"):
        add_adaptive_pooling(heads)
    assert heads.box_pooler is pooler


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("POOLING.FUSION", "mean"),
        ("POOLING.BRANCHES", "boxes"),
        ("POOLING.COARSE_GAIN", 0.0),
        ("MASK_FC.MERGE", "cat"),
        ("MASK_FC.AFTER_CONV", 9),
    ],
)
def test_bad_choices_name_their_key(key, value):
    with pytest.raises(ValueError, match=key):
        build_model(tiny_config({f"MODEL.PANET.{key}": value}))
