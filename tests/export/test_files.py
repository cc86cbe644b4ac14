import zipfile

import numpy as np
import onnx
import pytest
import tifffile
import torch
from helpers import ROOT, tiny_config

from panet_d2 import read_dataset
from panet_d2.exporting import as_graph
from panet_d2.exporting.files import quantize, write_onnx, write_torchscript
from panet_d2.inference.build import build_model
from panet_d2.inference.onnx_model import OnnxModel
from panet_d2.weights.checkpoint import ModelCard

PRIVATE = {
    "OUTPUT_DIR": "/home/alice/run",
    "MODEL.WEIGHTS": "/home/alice/start.pth",
    "DATASETS.TRAIN": ("/home/alice/train", "../alice"),
    "DATASETS.MASKS": "C:\\Users\\alice",
    "MODEL.CLASSIC_RCNN.SEGMENTATION.REGIONS": "/home/alice/regions",
}


@pytest.fixture
def parts():
    cfg = tiny_config(PRIVATE | {"MODEL.DEVICE": "cpu", "SPEED.ACCELERATE": False})
    return as_graph(build_model(cfg).eval(), cfg), ModelCard(cfg, list("abc"), [1, 2, 3])


def test_torchscript_needs_no_no_grad_and_holds_no_paths(parts, tmp_path):
    write_torchscript(*parts, tmp_path / "model.pt")
    outputs = torch.jit.load(tmp_path / "model.pt")(torch.zeros(50, 60, 3, dtype=torch.uint8))
    assert not any(output.requires_grad for output in outputs)
    with zipfile.ZipFile(tmp_path / "model.pt") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"short_side" in content
    assert b"alice" not in content and bytes(ROOT / "panet_d2") not in content


def test_onnx_holds_no_paths_and_its_int8_weights_cannot_saturate(parts, shapes, tmp_path):
    path = tmp_path / "model.onnx"
    write_onnx(*parts, path)
    quantize(path, read_dataset(shapes).records[:1])
    for private in (b"alice", bytes(tmp_path), bytes(ROOT / "panet_d2")):
        assert private not in path.read_bytes()
    assert OnnxModel(path).source_cfg.INPUT.MIN_SIZE_TEST == 96
    assert PRIVATE["OUTPUT_DIR"] == parts[1].cfg.OUTPUT_DIR
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert max(np.abs(a.astype(int)).max() for a in arrays if a.dtype == np.int8) in (63, 64)


def test_a_model_of_five_channels_exports_and_quantizes(tmp_path):
    five = {"MODEL.PIXEL_MEAN": [100.0] * 5, "MODEL.PIXEL_STD": [50.0] * 5, "MODEL.DEVICE": "cpu"}
    cfg, path = tiny_config(five | {"SPEED.ACCELERATE": False}), tmp_path / "model.onnx"
    pixels = np.random.default_rng(0).integers(0, 256, (40, 50, 5), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", planarconfig="contig")
    graph = as_graph(build_model(cfg).eval(), cfg)
    write_onnx(graph, ModelCard(cfg, list("abc"), [1, 2, 3]), path)
    quantize(path, [{"file_name": str(tmp_path / "a.tif"), "height": 40, "width": 50}])
    exported = OnnxModel(path)
    assert len(exported.run(pixels, 0.0)[0]) > 0
    assert "(height, width, 5)" in exported.session.get_modelmeta().custom_metadata_map["input"]
