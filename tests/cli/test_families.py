"""SOLO, STLNet and classic R-CNN through the same commands as PANet."""

import json
import signal

import cv2
import numpy as np
import pytest
import timm
import torch
from helpers import SMALL_SOLO, SMALL_STLNET, edit_coco, needs_contrib, pairs

from panet_d2 import Predictor, StagedTrainer, read_dataset
from panet_d2.data.semantic import as_task, label_map
from panet_d2.modeling.rcnn.proposals import graph_regions

OVERFIT = {"SOLVER.WARMUP_ITERS": 10, "INPUT.RANDOM_FLIP": "none"}
RCNN = {
    "SOLVER.MAX_ITER": 2,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 1e-5,
}
RCNN |= {"MODEL.CLASSIC_RCNN.WARP.SIZE": 32, "MODEL.CLASSIC_RCNN.WARP.CONTEXT": 2}
RCNN |= {"MODEL.CLASSIC_RCNN.NETWORK": "test_resnet", "MODEL.CLASSIC_RCNN.LAYER": "pool5"}
RCNN |= {"MODEL.CLASSIC_RCNN.SVM.C": 10.0, "MODEL.CLASSIC_RCNN.SEGMENTATION.C": 1.0}


def fit(panet, data, run, settings, *words):
    done = panet("train", "--data", data, "--val", data, "--output", run, *words, *pairs(settings))
    assert done.status == 0, done.err
    return json.loads((run / "results.json").read_text())


def scored(panet, model, data, *words):
    done = panet("eval", model, "--data", data, "--json", *words)
    assert done.status == 0, done.err
    return json.loads(done.out)


def stages(panet, model):
    work = ["--sizes", "64x96", "--batches", 1, "--runs", 1, "--models", "plain", "--json"]
    return list(json.loads(panet("bench", model, *work).out)["results"][0]["stages"])


@pytest.mark.parametrize("name", ["solo", "decoupled_solo", "solov2"])
def test_solo_overfits_and_exports(name, panet, shapes, tmp_path):
    run, settings = (
        tmp_path / "run",
        SMALL_SOLO | OVERFIT | {"SOLVER.MAX_ITER": 160 if name == "solov2" else 320},
    )
    results = fit(panet, shapes, run, settings, "--config", f"quick/{name}")
    assert results["segm"]["AP50"] > 90
    assert Predictor(run).cfg.MODEL.SOLO.GRIDS[0] == 16  # Fitted to these small images.
    done = panet("export", run, "--output", tmp_path / "model.onnx", "--data", shapes)
    assert done.status == 0, done.err
    exported = scored(panet, tmp_path / "model.onnx", shapes)
    assert exported["segm"]["AP"] == pytest.approx(results["segm"]["AP"], abs=0.5)
    if name == "solo":
        assert stages(panet, run) == ["read", "backbone", "classes", "masks", "head", "paste"]


@pytest.fixture
def painted(shapes, tmp_path):
    """The shapes as a semantic dataset."""
    dataset, folder = as_task(read_dataset(shapes), semantic=True), tmp_path / "painted"
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for number, record in enumerate(dataset.records):
        cv2.imwrite(folder / f"images/{number}.png", cv2.imread(record["file_name"]))
        cv2.imwrite(folder / f"labels/{number}.png", label_map(record, 255, 0))
    (folder / "classes.txt").write_text("\n".join(dataset.classes))
    return folder


def test_stlnet_from_training_to_export(panet, painted, shapes, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    settings = SMALL_STLNET | OVERFIT | {"SOLVER.MAX_ITER": 160, "SOLVER.BASE_LR": 0.01}
    results = fit(panet, painted, run, settings)  # The data alone chooses the model.
    miou = results["sem_seg"]["mIoU"]
    assert miou > 70 and scored(panet, run, shapes) == results
    assert scored(panet, run, painted, "--tile", 96)["sem_seg"]["mIoU"] > miou - 15

    saved = ["results", "label-maps", "overlays", "dataset", "texture"]
    assert panet("predict", run, painted / "images", "--output", out, "--save", *saved).status == 0
    expected = Predictor(run)(painted / "images/0.png")["sem_seg"].argmax(0).cpu()
    assert np.array_equal(cv2.imread(out / "label_maps/0.png", cv2.IMREAD_UNCHANGED), expected)
    assert cv2.imread(out / "texture/0.jpg").shape == (96, 3 * 128, 3)
    assert scored(panet, f"--predictions={out / 'predictions.json'}", painted) == results
    assert scored(panet, run, out / "dataset")["sem_seg"]["mIoU"] == 100

    for name in ("model.onnx", "model.pt"):
        done = panet("export", run, "--output", tmp_path / name)
        assert done.status == 0, done.err
    done = panet("compare", run, tmp_path / "model.onnx", "--val", painted, "--output", out)
    ours, exported = json.loads((out / "report.json").read_text())["models"]
    assert done.status == 0 and ours["scores"]["sem_seg"] == pytest.approx(results["sem_seg"])
    assert abs(exported["differences"]["sem_seg"]["mIoU"]["value"]) < 0.1
    assert stages(panet, run) == ["read", "backbone", "context", "texture", "head", "paste"]


def test_a_poly_schedule_can_be_lengthened_on_resuming(script, painted, tmp_path):
    settings = SMALL_STLNET | {"DATASETS.TRAIN": painted, "OUTPUT_DIR": tmp_path / "run"}
    for steps in (4, 12):
        done = script(
            "--config-file",
            "quick/stlnet",
            "--resume",
            *pairs(settings | {"SOLVER.MAX_ITER": steps}),
        )
    rates = [
        json.loads(row)["lr"] for row in (tmp_path / "run/metrics.json").read_text().splitlines()
    ]
    assert done.status == 0 and rates[-1] == pytest.approx(0.003 * (1 / 12) ** 0.9)


def test_an_instance_model_refuses_semantic_labels(panet, trained, painted):
    assert "quick/stlnet" in panet("eval", trained, "--data", painted).err


@pytest.fixture
def rcnn(tmp_path):
    """Settings that start from a small classifier with random weights."""
    torch.save(
        timm.create_model("test_resnet", zero_init_last=False).state_dict(), tmp_path / "start.pth"
    )
    return RCNN | {"MODEL.WEIGHTS": tmp_path / "start.pth"}


@needs_contrib
def test_rcnn_runs_every_stage_and_resumes_after_the_last(panet, data, tmp_path, monkeypatch, rcnn):
    edit_coco(data, lambda content: content["categories"].append({"id": 9, "name": "unseen"}))
    run, words = tmp_path / "run", ["--config", "quick/rcnn"]
    with monkeypatch.context() as patch:
        original = StagedTrainer._fit_svms
        patch.setattr(
            StagedTrainer,
            "_fit_svms",
            lambda self: (original(self), signal.raise_signal(signal.SIGTERM)),
        )
        done = panet("train", "--data", data, "--val", data, "--output", run, *words, *pairs(rcnn))
    assert (
        done.status == 143
        and "'unseen' has no examples" in done.err
        and "Proposals cover" in done.err
    )

    monkeypatch.setattr(StagedTrainer, "_fit_svms", None)  # It must not run again.
    results = fit(panet, data, run, rcnn, *words, "--resume")
    assert results["bbox"]["VOC12"] > 50 and not list(run.glob("features*"))
    assert scored(panet, run, data) == results
    predictor = Predictor(run)
    assert predictor.model.regressor.fitted.tolist() == [True, True, True, False]
    assert 3 not in predictor(data / "0001.jpg")["instances"].pred_classes
    assert not len(predictor(np.zeros((9, 9, 3), np.uint8))["instances"])
    assert panet("predict", run, data, "--output", tmp_path / "out").status == 0
    assert "cannot be exported" in panet("export", run, "--output", tmp_path / "a.onnx").err
    assert "cnn" in stages(panet, run)


@needs_contrib
def test_rcnn_segments_from_its_own_or_listed_regions_without_a_backward_pass(
    panet, shapes, tmp_path, monkeypatch, rcnn
):
    monkeypatch.delattr(torch.Tensor, "backward")
    results = fit(panet, shapes, tmp_path / "run", rcnn, "--config", "quick/rcnn_segmentation")
    assert results["sem_seg"]["mIoU"] > 50
    for image in shapes.glob("*.jpg"):
        (tmp_path / f"{image.stem}.json").write_text(json.dumps(graph_regions(cv2.imread(image))))
    listed = ["MODEL.CLASSIC_RCNN.SEGMENTATION.REGIONS", tmp_path]
    monkeypatch.delattr(cv2, "ximgproc")
    assert scored(panet, tmp_path / "run", shapes, *listed) == results
