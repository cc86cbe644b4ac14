import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from folders import snapshot
from helpers import doc_example, tiny_config
from PIL import Image

from panet_d2 import Predictor
from panet_d2.exporting import rcnn
from panet_d2.exporting.graph import _resample
from panet_d2.inference.build import build_model
from panet_d2.output_folder import output_file
from panet_d2.weights.checkpoint import ModelCard, write_checkpoint

WITHOUT_US = "import sys; sys.modules.update(detectron2=None, panet_d2=None{})\n"


def run_example(marker, folder, blocked=""):
    code = WITHOUT_US.format(blocked) + doc_example("predict.md", marker)
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Resize(torch.nn.Module):
    def forward(self, image, size):
        return _resample(_resample(image, 1, size[0]), 0, size[1])


def test_onnx_resizes_as_pillow_does_to_the_bit(tmp_path):
    image, path = torch.randint(256, (160, 111, 3), dtype=torch.uint8), str(tmp_path / "a.onnx")
    names = {"input_names": ["image", "size"], "dynamic_axes": {"image": [0, 1]}}
    torch.onnx.export(Resize(), (image[:9, :8], torch.tensor([5, 6])), path, dynamo=False, **names)
    session = onnxruntime.InferenceSession(path)
    for size in [(96, 135), (333, 200), (11, 7), (111, 160)]:
        (resized,) = session.run(None, {"image": image.numpy(), "size": np.array(size)})
        assert np.array_equal(resized, Image.fromarray(image.numpy()).resize(size, Image.BILINEAR))


def test_onnx_scores_as_pytorch_does_and_runs_without_us(panet, trained, data):
    model = data / "model.onnx"
    assert panet("export", trained, "--format", "onnx", "--output", model).status == 0
    ours, exported = (
        json.loads(panet("eval", m, "--data", data, "--json").out) for m in (trained, model)
    )
    assert exported["segm"]["AP"] == pytest.approx(ours["segm"]["AP"], abs=0.1)
    assert panet("predict", model, data, "--output", data / "out", "--threshold", 0.3).status == 0
    bench = panet("bench", model, "--data", data, "--batches", 1, "--runs", 1, "--models", "ours")
    assert "whole graph" in bench.out

    photo = (data / "0001.jpg").rename(data / "photo.jpg")
    predictor = Predictor(trained)
    best = predictor.classes[predictor(photo)["instances"].pred_classes[0]]
    assert run_example("onnxruntime", data, ", torch=None").startswith(best)


def test_torchscript_runs_without_us(panet, trained, data):
    assert (
        panet("export", trained, "--format", "torchscript", "--output", data / "model.pt").status
        == 0
    )
    (data / "0001.jpg").rename(data / "photo.jpg")
    assert "96, 128" in run_example("torch.jit.load", data)


@pytest.mark.parametrize(
    "settings",
    [
        {"MODEL.MASK_ON": False},
        {
            "MODEL.ROI_HEADS.NAME": "PANetCascadeROIHeads",
            "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
        },
    ],
)
def test_box_only_and_cascade_models_pass_the_check(panet, trained, tmp_path, settings):
    cfg = tiny_config(settings)
    model = build_model(cfg)
    weights = torch.load(trained / "model_final.pth")["model"]
    model.load_state_dict(
        {k: v for k, v in weights.items() if "roi_heads.box" not in k}, strict=False
    )
    write_checkpoint(
        tmp_path / "model.pth", model.state_dict(), ModelCard(cfg, list("abc"), [1, 2, 3])
    )
    done = panet("export", tmp_path / "model.pth", "--output", tmp_path / "model.onnx")
    assert done.status == 0 and ("masks" in done.err) == cfg.MODEL.MASK_ON, done.err


def test_an_export_that_differs_writes_nothing(panet, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(rcnn, "_within", lambda boxes, _: boxes + 2)
    with output_file(tmp_path / "model.pt") as draft:
        draft.write_text("earlier")
    done = panet("export", trained, "--output", tmp_path / "model.pt")
    assert done.status == 2 and "differs from PyTorch" in done.err
    assert snapshot(tmp_path) == {"model.pt": b"earlier"}


def test_int8_reports_its_loss_and_is_refused_beyond_the_limit(
    panet, trained, shapes, tmp_path, monkeypatch
):
    monkeypatch.setattr("panet_d2.exporting.export._MOST_LOSS", -100)
    done = panet("export", trained, "--output", tmp_path / "model.onnx", "--int8", "--data", shapes)
    assert (
        done.status == 2 and "int8 takes segm AP from" in done.err and not list(tmp_path.iterdir())
    )


def test_a_precision_that_the_file_would_not_have_is_refused(panet, trained, tmp_path):
    done = panet("export", trained, "--output", tmp_path / "m.onnx", "SPEED.PRECISION", "float16")
    assert done.status == 2 and "SPEED.PRECISION float16 would have no effect" in done.err
    assert not list(tmp_path.iterdir())


def test_validation_data_that_nothing_would_score_is_refused(panet, trained, shapes, tmp_path):
    done = panet("export", trained, "--output", tmp_path / "m.onnx", "--val", shapes)
    assert done.status == 2 and "add --int8" in done.err
    assert not list(tmp_path.iterdir())
