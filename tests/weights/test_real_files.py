import argparse
import json
import zipfile

import numpy as np
import pytest
import timm
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from helpers import NARROW
from published_weights import NARROW_RESNET, as_numpy_1, narrow_resnet, write_caffe2
from safetensors.torch import save_file

from panet_d2 import load_config
from panet_d2.weights.architectures import is_plain_resnet
from panet_d2.weights.checkpoint import read_checkpoint
from panet_d2.weights.load import load_for_training
from panet_d2.weights.mask_rcnn import convert_torchvision


def narrow_model(name="COCO/panet_R_50_2x", width=8, settings=()):
    settings = {"MODEL.RESNETS.WIDTH_PER_GROUP": width, "MODEL.DEVICE": "cpu", **dict(settings)}
    return build_model(load_config(name, NARROW | NARROW_RESNET | settings))


@pytest.mark.parametrize("source", ["MSRA", "Detectron", "FAIR"])
def test_imagenet_pickles_load_as_in_detectron2(source, tmp_path):
    resnet, model = narrow_resnet("resnet50"), ()
    if source == "FAIR":
        resnet, model = narrow_resnet("resnext101_32x8d"), ("COCO/panet_X_101_32x8d_2x", 1)
    path = write_caffe2(tmp_path / "R.pkl", source, resnet)
    ours, stock = narrow_model(*model), narrow_model(*model)
    load_for_training(ours, read_checkpoint(path))
    DetectionCheckpointer(stock).load(str(path))
    loaded = ours.backbone.bottom_up.state_dict()
    torch.testing.assert_close(loaded, stock.backbone.bottom_up.state_dict())
    assert torch.equal(loaded["res5.2.conv3.weight"], resnet.layer4[2].conv3.weight)


def test_a_deeper_pickle_is_still_refused(tmp_path):
    path = write_caffe2(tmp_path / "R-101.pkl", "MSRA", narrow_resnet("resnet101"))
    with pytest.raises(ValueError, match=r"Not in the model: res4\.10"):
        load_for_training(narrow_model(), read_checkpoint(path))


def test_a_checkpoint_of_torchvisions_reference_script_loads(tmp_path):
    resnet = narrow_resnet("resnet50")
    optimizer = torch.optim.SGD(resnet.parameters(), 0.1, momentum=0.9)
    content = {
        "model": resnet.state_dict(),
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [16, 22]).state_dict(),
        "args": argparse.Namespace(lr_steps=[16, 22], weights=None, output_dir=tmp_path),
        "epoch": 25,
    }
    torch.save(content, tmp_path / "checkpoint.pth")
    model = narrow_model()
    load_for_training(model, read_checkpoint(tmp_path / "checkpoint.pth"))
    assert torch.equal(model.backbone.bottom_up.stem.conv1.weight, resnet.conv1.weight)


@pytest.mark.parametrize(("weights", "variance"), [(None, 1), ("COCO_V1", 1 - 1e-5)])
def test_only_torchvisions_released_detector_runs_without_an_epsilon(weights, variance):
    state = {
        "backbone.body.bn1.running_var": torch.ones(1, dtype=torch.float64),
        "roi_heads.box_predictor.cls_score.bias": torch.zeros(91),
    }
    converted = convert_torchvision(state, argparse.Namespace(weights=weights))
    assert converted["backbone.bottom_up.stem.conv1.norm.running_var"].item() == variance


@pytest.mark.parametrize("value", [np.float64(1), np.float32(1), np.int32(1), np.arange(3.0)])
def test_values_that_numpy_1_saved_load(value, tmp_path):
    torch.save({"model": {"a.weight": torch.ones(2)}, "best": value}, tmp_path / "new.pth")
    with (
        zipfile.ZipFile(tmp_path / "new.pth") as new,
        zipfile.ZipFile(tmp_path / "old.pth", "w") as old,
    ):
        for name in new.namelist():
            old.writestr(name, as_numpy_1(new.read(name)))
    assert b"numpy.core.multiarray" in (tmp_path / "old.pth").read_bytes()
    for name in ("old.pth", "new.pth"):
        assert read_checkpoint(tmp_path / name).weights["a.weight"].tolist() == [1, 1]


def test_a_class_in_a_checkpoint_is_named_and_damage_is_told_apart(tmp_path):
    torch.save({"model": torchvision.ops.MLP(1, [1])}, tmp_path / "whole.pth")
    with pytest.raises(ValueError, match=r"torchvision\.ops\.misc\.MLP.*could run code"):
        read_checkpoint(tmp_path / "whole.pth")
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match="is damaged"):
        read_checkpoint(tmp_path / "page.pth")


def test_anti_aliased_resnets_are_not_plain():
    plain = ["resnet18", "resnet50", "resnext50_32x4d", "wide_resnet50_2", "someone's own"]
    assert all(map(is_plain_resnet, plain))
    assert not any(map(is_plain_resnet, ["resnetblur18", "resnetblur50", "resnetaa50"]))


@pytest.mark.parametrize("saved_by", ["hub", "training script"])
def test_a_local_resnetblur_loads_into_its_own_architecture_alone(saved_by, tmp_path):
    state = narrow_resnet("resnetblur50").state_dict()
    path = tmp_path / ("model.safetensors" if saved_by == "hub" else "last.pth.tar")
    if saved_by == "hub":
        save_file(state, path)
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnetblur50"}))
    else:
        torch.save({"arch": "resnetblur50", "state_dict": state}, path)
    checkpoint = read_checkpoint(path)
    with pytest.raises(ValueError, match="does not fit"):
        load_for_training(narrow_model(), checkpoint)
    model = torch.nn.Module()
    model.backbone = torch.nn.Module()
    model.backbone.bottom_up = torch.nn.Module()
    model.backbone.bottom_up.model = own = narrow_resnet("resnetblur50", features_only=True)
    load_for_training(model, checkpoint)
    assert torch.equal(own.layer2[0].conv2.weight, state["layer2.0.conv2.weight"])


def test_a_first_layer_of_three_channels_starts_a_model_of_five(tmp_path):
    resnet = narrow_resnet("resnet50")
    five = {"MODEL.PIXEL_MEAN": [0.0] * 5, "MODEL.PIXEL_STD": [1.0] * 5}
    model = narrow_model(settings=five)
    load_for_training(model, read_checkpoint(write_caffe2(tmp_path / "R.pkl", "MSRA", resnet)))
    first = model.backbone.bottom_up.stem.conv1.weight
    torch.testing.assert_close(first.sum(1), resnet.conv1.weight.sum(1))


def test_a_hub_resnetblur_keeps_timms_keys(tmp_path, monkeypatch):
    save_file(timm.create_model("resnetblur18").state_dict(), tmp_path / "model.safetensors")
    card = {"architecture": "resnetblur18", "num_classes": 1000}
    (tmp_path / "config.json").write_text(json.dumps(card))
    monkeypatch.setattr("panet_d2.weights.timm.hub_file", lambda _, file: tmp_path / file)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)
    weights = read_checkpoint("hf://timm/resnetblur18.made_up").weights
    assert "bottom_up.model.conv1.weight" in weights and "stem.conv1.weight" not in weights
