import copy
from pathlib import Path

import pytest
import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg, instantiate
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_model
from detectron2.utils.events import EventStorage
from helpers import DEVICE, NARROW, assert_trains, batch, full_batch, tiny_config

from panet_d2 import accelerate, upgrade_config, upgrade_model
from panet_d2.config import apply_overrides, as_config
from panet_d2.layers.ramp import ramps_in
from panet_d2.modeling.upgrade import without_panet

ZOO = Path(model_zoo.__file__).parent / "configs"
ZOO = ZOO if ZOO.is_dir() else Path(model_zoo.get_config_file("Base-RCNN-FPN.yaml")).parent
STOCK_CONFIGS = sorted(
    p.relative_to(ZOO).as_posix() for p in ZOO.glob("*/*.yaml") if "quick" not in str(p)
)


def trains_and_infers(model):
    assert_trains(model, full_batch())
    with torch.no_grad():
        assert len(model.eval()(full_batch())) == 2


def narrowed(cfg):
    cfg, resnets = as_config(cfg), cfg.MODEL.RESNETS
    settings = {k: v for k, v in NARROW.items() if "RESNETS" not in k or resnets.NORM != "GN"}
    settings |= {"MODEL.RESNETS.DEPTH": 50, "MODEL.RESNETS.NUM_GROUPS": min(resnets.NUM_GROUPS, 2)}
    apply_overrides(cfg, settings | {"MODEL.DEVICE": DEVICE, "MODEL.PIXEL_STD": [500, 500, 500]})
    return cfg


@pytest.mark.parametrize("name", STOCK_CONFIGS)
def test_every_stock_config_upgrades_or_says_why_not(name):
    stock = get_cfg()
    stock.merge_from_file(str(ZOO / name))
    if not stock.MODEL.FPN.IN_FEATURES:
        with pytest.raises(ValueError, match="has no FPN"):
            upgrade_config(stock, None if "C4" in name else ["neck"])
        return
    model = build_model(narrowed(upgrade_config(stock)))
    assert hasattr(model.backbone, "pan_path") and "PANET" not in stock.MODEL
    heads = getattr(model, "roi_heads", None)
    assert len(ramps_in(model)) == 1 + bool(heads) * (
        1 + 2 * stock.MODEL.MASK_ON + stock.MODEL.KEYPOINT_ON
    )
    if DEVICE == "cuda" or not any(stock.MODEL.RESNETS.DEFORM_ON_PER_STAGE):
        assert_trains(model, full_batch())
        trains_and_infers(accelerate(model))


def test_pointrend_gets_the_parts_that_apply():
    point_rend = pytest.importorskip("detectron2.projects.point_rend")
    cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
    point_rend.add_pointrend_config(cfg)
    cfg.merge_from_list(
        ["MODEL.ROI_MASK_HEAD.NAME", "PointRendMaskHead", "MODEL.ROI_MASK_HEAD.POOLER_TYPE", ""]
    )
    cfg.MODEL.ROI_MASK_HEAD.POINT_HEAD_ON, cfg.TEST.DETECTIONS_PER_IMAGE = True, 3
    with pytest.raises(ValueError, match="mask_head: PointRendMaskHead"):
        upgrade_config(cfg, ["mask_head"])
    model = build_model(narrowed(upgrade_config(cfg)))
    assert len(ramps_in(model)) == 2
    trains_and_infers(model)


@pytest.mark.parametrize(
    ("name", "parts"), [("mask_rcnn_fpn", 4), ("cascade_rcnn", 4), ("retinanet", 1)]
)
def test_lazy_configs_upgrade(name, parts):
    model = instantiate(upgrade_config(model_zoo.get_config(f"common/models/{name}.py")).model)
    assert len(ramps_in(model)) == parts
    assert not ramps_in(instantiate(model_zoo.get_config(f"common/models/{name}.py").model))


@pytest.mark.parametrize("parts", [["neck"], ["pooling"], ["mask_head"], ["mask_head", "neck"]])
def test_any_subset_of_the_parts(parts):
    stock = without_panet(tiny_config())
    for model in (
        build_model(upgrade_config(stock, parts)),
        upgrade_model(build_model(stock), parts),
    ):
        keys = " ".join(model.state_dict())
        assert ["pan_path" in keys, "conv1.3." in keys, "fc_branch" in keys] == [
            part in parts for part in ("neck", "pooling", "mask_head")
        ]


def test_a_part_that_cannot_apply_is_refused():
    box_only = without_panet(tiny_config({"MODEL.MASK_ON": False}))
    with pytest.raises(ValueError, match="MASK_ON"):
        upgrade_config(box_only, ["mask_head"])
    with pytest.raises(ValueError, match="mask head is None"):
        upgrade_model(build_model(box_only), ["mask_head"])


class Stack(Backbone):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList(
            torch.nn.Conv2d(8 if i else 3, 8, 3, 2, 1) for i in range(6)
        )
        self._out_features = [f"s{i}" for i in range(1, 7)]
        self._out_feature_strides = {f"s{i}": 2**i for i in range(1, 7)}
        self._out_feature_channels = dict.fromkeys(self._out_features, 8)

    def forward(self, x):
        return {
            name: (x := conv(x)) for name, conv in zip(self._out_features, self.convs, strict=True)
        }


@BACKBONE_REGISTRY.register()
def build_stack_backbone(cfg, input_shape):
    return Stack()


@pytest.mark.parametrize("levels", [(4, 5, 6), (1, 2, 3, 4, 5, 6)])
def test_any_registered_backbone_with_three_to_six_levels(levels):
    settings = {
        "MODEL.BACKBONE.NAME": "build_stack_backbone",
        "MODEL.FPN.IN_FEATURES": [f"s{level}" for level in levels],
        "MODEL.ROI_HEADS.IN_FEATURES": [f"p{level}" for level in levels],
        "MODEL.RPN.IN_FEATURES": [f"p{level}" for level in (*levels, 7)],
        "MODEL.ANCHOR_GENERATOR.SIZES": [[32]],
    }
    model = build_model(upgrade_config(tiny_config(settings)))
    assert len(model.roi_heads.box_head.conv1) == len(levels)
    trains_and_infers(accelerate(model))


@pytest.mark.parametrize(
    "name", ["convnext_atto", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224"]
)
def test_timm_backbones(name):
    settings = {"MODEL.BACKBONE.NAME": "build_timm_pafpn_backbone", "MODEL.TIMM.NAME": name}
    settings["MODEL.TIMM.ARGUMENTS"] = [("strict_img_size", False)] * name.startswith("swin")
    trains_and_infers(accelerate(build_model(tiny_config(settings))))


def outputs(model):
    with torch.no_grad():
        found = model.eval().inference(batch(), do_postprocess=False)[0]
    return found.scores, found.pred_boxes.tensor, found.pred_masks


NO_NORM = {"MODEL.FPN.NORM": "", "MODEL.ROI_MASK_HEAD.NORM": "", "MODEL.ROI_BOX_HEAD.NUM_CONV": 0}
CASCADE = {
    "MODEL.ROI_HEADS.NAME": "PANetCascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
}


@pytest.mark.parametrize("settings", [{}, NO_NORM, CASCADE, {"MODEL.PANET.POOLING.FUSION": "sum"}])
def test_stock_weights_keep_their_function_and_end_as_plain_panet(settings, tmp_path):
    cfg = tiny_config(settings | {"MODEL.PANET.RAMP_STEPS": 3})
    source, model = build_model(without_panet(cfg)), build_model(cfg)
    source.roi_heads.mask_head.predictor.weight.data.normal_(std=0.1)
    plain_keys, expected = set(model.state_dict()), outputs(source)
    DetectionCheckpointer(source, tmp_path).save("source")
    DetectionCheckpointer(model).load(str(tmp_path / "source.pth"))
    for upgraded in (model, upgrade_model(copy.deepcopy(source))):
        torch.testing.assert_close(outputs(upgraded), expected, atol=1e-3, rtol=1e-4)
    with EventStorage(700) as storage:
        for share in (0, 1 / 3, 2 / 3, 1):
            model.train()(batch()), model(batch())  # Two passes in one step count once.
            storage.step()
            reloaded = build_model(cfg)
            reloaded.load_state_dict(model.state_dict())
            assert {ramp.share for m in (model, reloaded) for ramp in ramps_in(m)} == {share}
    assert set(model.state_dict()) == plain_keys


def test_upgrading_and_accelerating_commute():
    stock = build_model(without_panet(tiny_config()))
    first = upgrade_model(accelerate(copy.deepcopy(stock)))
    second = accelerate(upgrade_model(copy.deepcopy(stock)))
    assert len(ramps_in(first)) == 4
    assert [type(m) for m in first.modules()] == [type(m) for m in second.modules()]
    torch.testing.assert_close(outputs(first), outputs(second), atol=1e-3, rtol=1e-4)
    trains_and_infers(first)
