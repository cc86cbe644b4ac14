"""``coco`` and ``hf://owner/name``. Every download here is from this process's own server."""

import dataclasses
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch
from detectron2 import model_zoo
from helpers import NARROW, pairs
from published_weights import zoo_mask_rcnn

from panet_d2 import Predictor
from panet_d2.files import cache_folder
from panet_d2.weights import checkpoint
from panet_d2.weights.checkpoint import read_checkpoint
from panet_d2.weights.published import PUBLISHED

REAL = PUBLISHED["coco"]


@pytest.fixture(scope="module")
def zoo():
    torch.manual_seed(0)
    return zoo_mask_rcnn(pairs({k: v for k, v in NARROW.items() if "PANET" not in k and v != ""}))


@pytest.fixture
def server(zoo, tmp_path, monkeypatch):
    """It serves ``server.content`` as the model ``coco``, and counts ``server.requests``."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(200 if server.content else 404)
            self.end_headers()
            self.wfile.write(server.content)

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.content, server.requests = zoo[0], 0
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/model_final_f10217.pkl"
    facts = {"url": url, "size": len(zoo[0]), "sha256": hashlib.sha256(zoo[0]).hexdigest()}
    monkeypatch.setitem(PUBLISHED, "coco", dataclasses.replace(REAL, **facts))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    checkpoint._say_once.cache_clear()
    yield server
    server.shutdown()
    server.server_close()


def test_the_address_is_the_model_zoos():
    config = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml"
    assert REAL.url == model_zoo.get_checkpoint_url(config)


def test_predicting_with_coco_downloads_it_once(server, shapes, panet):
    small = pairs({"INPUT.MIN_SIZE_TEST": 96, "MODEL.RPN.POST_NMS_TOPK_TEST": 20})
    done = panet("predict", "coco", shapes / "0001.jpg", "--output", "out", *small)
    assert done.status == 0 and done.err.count("CC BY-SA 3.0") == 1, done.err
    assert Predictor("coco").classes[0] == "person" and server.requests == 1
    (cached,) = cache_folder("weights").glob("*.pkl")
    cached.write_bytes(b"spoilt")
    assert read_checkpoint("coco").weights and server.requests == 2


def test_training_from_coco_brings_in_the_parts_of_panet(server, zoo, shapes, panet):
    settings = {"SOLVER.MAX_ITER": 3, "SOLVER.IMS_PER_BATCH": 1, "INPUT.MIN_SIZE_TRAIN": (96, 96)}
    settings |= {"INPUT.MIN_SIZE_TEST": 96, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16}
    settings |= {"MODEL.RPN.POST_NMS_TOPK_TEST": 20, "SOLVER.BASE_LR": 1e-6}
    done = panet("train", "--data", shapes, "--from", "coco", "--output", "run", *pairs(settings))
    assert done.status == 0, done.err
    weights, source = read_checkpoint("run/model_final.pth").weights, zoo[1].state_dict()
    assert any(".pan_path." in key for key in weights) and any(".fc_branch." in k for k in weights)
    for own in ("roi_heads.box_head.fc1.3", "backbone.fpn_output2"):
        stock = own.removesuffix(".3")
        assert torch.allclose(weights[f"{own}.weight"], source[f"{stock}.weight"], atol=1e-3)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:999], "ended after 999"),
        (lambda content: content[::-1], "checksum"),
        (lambda content: content + b"more", "checksum"),
        (lambda content: b"", "404"),
    ],
)
def test_a_bad_download_is_not_kept(server, spoil, cause):
    server.content = spoil(server.content)
    with pytest.raises(ValueError, match=rf"{cause}.*save it as"):
        read_checkpoint("coco")
    assert not list(cache_folder("weights").glob("*.pkl*"))


def test_ones_own_coco_is_never_passed_over_in_silence(server, tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "coco").mkdir()  # such as the dataset
    assert read_checkpoint("coco").author == "Detectron2 Model Zoo"
    assert "coco holds no checkpoint" in caplog.text
    torch.save({"mine": torch.ones(1)}, tmp_path / "coco/model_final.pth")
    assert list(read_checkpoint("coco").weights) == ["mine"] and "your own" in caplog.text


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of ``me/cells`` in a cache of the hub's own layout, with the hub offline."""
    home, commit = tmp_path / "hub/models--me--cells", "a" * 40
    (home / "refs").mkdir(parents=True)
    (home / "refs/main").write_text(commit)
    (home / "snapshots" / commit).mkdir(parents=True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return home / "snapshots" / commit


def test_a_run_on_the_hub_predicts(hub, trained, shapes, panet, tmp_path):
    shutil.copy(trained / "model_final.pth", hub)
    done = panet("predict", "hf://me/cells", shapes / "0001.jpg", "--output", tmp_path / "out")
    assert done.status == 0, done.err
    assert json.loads((tmp_path / "out/predictions.json").read_text())
    assert Predictor("hf://me/cells").classes == Predictor(trained).classes


def test_which_file_of_a_hub_model_is_meant(hub):
    def add(name):
        (hub / name).parent.mkdir(exist_ok=True)
        torch.save({name: torch.ones(1)}, hub / name)

    add("a.pth")
    assert list(read_checkpoint("hf://me/cells").weights) == ["a.pth"]
    add("large/model_final.pth"), add("large/model_best.pth")
    with pytest.raises(ValueError, match="several checkpoints"):
        read_checkpoint("hf://me/cells")
    assert list(read_checkpoint("hf://me/cells@main/a.pth").weights) == ["a.pth"]
    assert list(read_checkpoint("hf://me/cells/large").weights) == ["large/model_best.pth"]
    for name, cause in {"me/other": "Cannot fetch", "me": "form", "me/cells/b": "holds no"}.items():
        with pytest.raises(ValueError, match=cause):
            read_checkpoint(f"hf://{name}")
