import os
import pickle

import numpy as np
import pytest
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from helpers import pairs, tiny_config

from panet_d2 import Predictor, load_config
from panet_d2.config import apply_overrides
from panet_d2.weights.checkpoint import read_checkpoint
from panet_d2.weights.load import load_for_training
from panet_d2.weights.settings import input_settings


def assert_equals_torchvision(cfg, resnet, load):
    model = build_model(cfg).eval()
    load(model)
    rgb = torch.rand(3, 64, 96) * 255
    normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    with torch.no_grad():
        ours = model.backbone.bottom_up(model.preprocess_image([{"image": rgb}]).tensor)["res5"]
        theirs = torch.nn.Sequential(*list(resnet.eval().children())[:-2])(
            normalize(rgb / 255)[None]
        )
    assert cfg.INPUT.FORMAT == "RGB"
    torch.testing.assert_close(ours.cpu(), theirs, atol=1e-3, rtol=1e-3)


def test_a_torchvision_file_sets_normalisation_and_stride(tmp_path):
    resnet = torchvision.models.resnet50()
    resnet(torch.randn(2, 3, 64, 64))  # Gives BN statistics of its own.
    torch.save(resnet.state_dict(), tmp_path / "r50.pth")
    cfg, checkpoint = load_config("COCO/mask_rcnn_R_50_2x"), read_checkpoint(tmp_path / "r50.pth")
    apply_overrides(cfg, input_settings(cfg, checkpoint))
    assert_equals_torchvision(cfg, resnet, lambda model: load_for_training(model, checkpoint))
    with pytest.raises(ValueError, match="does not fit"):
        load_for_training(build_model(load_config("quick/panet")), checkpoint)


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="needs the Hugging Face hub")
def test_hub_weights_load_here_and_in_the_stock_checkpointer():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    cfg, resnet = load_config("quick/panet"), torchvision.models.resnet18()
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")))
    name = cfg.MODEL.WEIGHTS
    assert_equals_torchvision(
        cfg, resnet, lambda model: load_for_training(model, read_checkpoint(name))
    )
    assert_equals_torchvision(cfg, resnet, lambda model: DetectionCheckpointer(model).load(name))


def test_caffe2_imagenet_files_load_as_in_detectron2(tmp_path):
    cfg, blobs = (
        tiny_config({"MODEL.RESNETS.NORM": "FrozenBN"}),
        {"fc1000_w": np.zeros((2, 2), "f")},
    )
    ours, stock = build_model(cfg), build_model(cfg)
    parts = {"shortcut": "branch1", "conv1": "branch2a", "conv2": "branch2b", "conv3": "branch2c"}
    endings = {"weight": "w", "norm.weight": "bn_s", "norm.bias": "bn_b"}
    for key, tensor in ours.backbone.bottom_up.state_dict().items():
        *layer, ending = key.split(".", 2 if key.startswith("stem") else 3)
        name = "conv1" if layer[0] == "stem" else f"{layer[0]}_{layer[1]}_{parts[layer[2]]}"
        if ending in endings:
            name = "res_conv1" if name == "conv1" and "norm" in ending else name
            blobs[f"{name}_{endings[ending]}"] = torch.randn(tensor.shape).numpy()
    (tmp_path / "R.pkl").write_bytes(pickle.dumps(blobs, protocol=2))
    checkpoint = read_checkpoint(tmp_path / "R.pkl")
    load_for_training(ours, checkpoint)
    DetectionCheckpointer(stock).load(str(tmp_path / "R.pkl"))
    torch.testing.assert_close(
        ours.backbone.bottom_up.state_dict(), stock.backbone.bottom_up.state_dict()
    )
    assert input_settings(cfg, checkpoint)["INPUT.FORMAT"] == "BGR"


def test_the_stock_checkpointer_loads_ours(trained):
    predictor = Predictor(trained)
    stock = build_model(predictor.cfg)
    DetectionCheckpointer(stock).load(str(trained / "model_final.pth"))
    torch.testing.assert_close(stock.state_dict(), predictor.model.state_dict())


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("name", ["a.pkl", "a.pth", "a.yaml"])
def test_files_cannot_run_code(name, train, shapes, tmp_path):
    path, marker = tmp_path / name, tmp_path / "ran"
    if name == "a.yaml":
        path.write_text(f"SEED: !!python/object/apply:os.mkdir ['{marker}']")
        done = train(shapes, config=path)
    else:
        content = {"model": Payload(marker)}
        torch.save(content, path) if name == "a.pth" else path.write_bytes(pickle.dumps(content))
        done = train(shapes, {"MODEL.WEIGHTS": path})
    assert done.status == 2 and "could run code" in done.err and not marker.exists()


def changed_copy(trained, tmp_path, change):
    content = torch.load(trained / "model_best.pth", weights_only=True)
    change(content)
    torch.save(content, tmp_path / "changed.pth")
    return tmp_path / "changed.pth"


CHANGES = {
    "Not in the checkpoint": lambda c: c.update(model={f"{k}_": v for k, v in c["model"].items()}),
    "NaN": lambda c: c["model"]["backbone.fpn_output2.weight"].fill_(float("nan")),
    "format version 99": lambda c: c["panet_d2"].update(format_version=99),
}


@pytest.mark.parametrize("message", CHANGES)
def test_bad_checkpoints_fail_everywhere(
    message, trained, shapes, config_file, tmp_path, panet, script
):
    path = changed_copy(trained, tmp_path, CHANGES[message])
    settings = pairs(
        {
            "MODEL.WEIGHTS": path,
            "DATASETS.TEST": shapes,
            "DATASETS.TRAIN": shapes,
            "OUTPUT_DIR": tmp_path,
        }
    )
    for done in (
        panet("eval", path, "--data", shapes),
        script("--config-file", config_file, "--eval-only", *settings),
        script("--config-file", config_file, *settings),
    ):
        assert done.status == 2 and message in done.err


def test_a_stock_checkpoint_with_a_numpy_score_needs_only_its_config(
    trained, shapes, config_file, tmp_path, panet
):
    path = changed_copy(
        trained, tmp_path, lambda c: (c.pop("panet_d2"), c.update(best=np.float64(1)))
    )
    assert "--config" in panet("eval", path, "--data", shapes).err
    words = ["--data", shapes, "--threshold", 0.5]  # Only the card has validation's thresholds.
    bare, whole = (
        panet("eval", path, *words, "--config", config_file),
        panet("eval", trained, *words),
    )
    assert bare.status == 0 and bare.out == whole.out
