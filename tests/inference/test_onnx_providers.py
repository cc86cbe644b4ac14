"""The choice between ONNX Runtime's providers. A stand-in plays the one for CUDA."""

import json

import numpy as np
import onnxruntime
import pytest
from helpers import tiny_config
from onnx import TensorProto, helper, save

from panet_d2.config import dump_config
from panet_d2.inference.onnx_model import OnnxModel

CUDA, IMAGE = "CUDAExecutionProvider", np.ones((2, 2, 3), np.uint8)


@pytest.fixture
def path(tmp_path):
    def value(name, kind=TensorProto.UINT8):
        return helper.make_tensor_value_info(name, kind, None)

    inputs = [value("image"), value("threshold", TensorProto.FLOAT)]
    nodes = [helper.make_node("Identity", ["image"], ["same"])]
    graph = helper.make_graph(nodes, "same", inputs, [value("same")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    about = {"config": dump_config(tiny_config()), "classes": ["a"], "category_ids": [1]}
    about["thresholds"] = [0.7]
    helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("fails", ["never", "starting", "running"])
def test_cuda_is_used_where_it_works(fails, path, monkeypatch, caplog):
    runs, real = [], onnxruntime.InferenceSession

    class Session(real):
        def __init__(self, path, options, providers):
            self.gpu = providers[0][0] == CUDA
            if self.gpu and fails == "starting":
                raise RuntimeError("no cuDNN")
            super().__init__(path, options, providers[-1:])

        def get_providers(self):
            return [CUDA] * self.gpu + super().get_providers()

        def run(self, *arguments):
            if self.gpu and fails == "running":
                raise RuntimeError("no kernel image")
            runs.append(self.gpu)
            return super().run(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"]
    )
    model = OnnxModel(path)
    for one in (model, model, OnnxModel(path, "cpu")):
        assert np.array_equal(one.run(IMAGE, 0.5)[0], IMAGE)
    assert runs == [fails == "never"] * 2 + [False]
    assert len(caplog.records) == (fails != "never")
    assert model.card.thresholds == [0.7]


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="has the provider")
def test_a_gpu_that_was_asked_for_is_not_given_up_in_silence(path):
    with pytest.raises(ValueError, match="needs onnxruntime-gpu"):
        OnnxModel(path, "cuda")
