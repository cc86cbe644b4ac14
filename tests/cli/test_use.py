import json
import shutil

import cv2
import pytest
import torch
from detectron2.engine import DefaultPredictor
from helpers import edit_coco, pairs
from PIL import Image

from panet_d2 import Predictor, evaluate, predict


def test_the_predictor_returns_what_the_default_one_does(trained, shapes):
    plain = {"TEST.MASK_NMS_THRESH": 0.0, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.05}
    predictor = Predictor(trained / "model_final.pth", plain)
    cfg = predictor.cfg.clone()
    cfg.MODEL.WEIGHTS = str(trained / "model_final.pth")
    image = cv2.resize(cv2.imread(shapes / "0001.jpg"), (161, 119))
    ours, stock = predictor(image)["instances"], DefaultPredictor(cfg)(image)["instances"]
    assert (
        len(stock)
        and ours.image_size == (119, 161)
        and ours.get_fields().keys() == stock.get_fields().keys()
    )
    torch.testing.assert_close(ours.pred_boxes.tensor, stock.pred_boxes.tensor, atol=0.01, rtol=0)
    assert ours.pred_masks.dtype == torch.bool and (ours.pred_masks != stock.pred_masks).sum() <= 3


def test_the_predictor_takes_every_kind_of_image(trained, shapes):
    predictor, path = Predictor(trained), shapes / "0001.jpg"
    bgr = cv2.imread(path)
    kinds = [
        bgr,
        path,
        str(path),
        Image.open(path),
        cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA),
        bgr.astype("u2") * 257,
    ]
    first, *rest = (output["instances"].scores for output in predictor(kinds))
    assert all(torch.allclose(first, other, atol=1e-5) for other in rest)
    assert predictor(bgr[:50, :31, 0])["instances"].image_size == (50, 31)
    with pytest.raises(ValueError, match="must be"):
        predictor(bgr.transpose(2, 0, 1))


def test_every_way_of_scoring_agrees(trained, data, config_file, tmp_path, panet, script):
    def own_ids(content):
        for entry, key in [
            *((a, "image_id") for a in content["annotations"]),
            *((i, "id") for i in content["images"]),
        ]:
            entry[key] = 50 - entry[key]

    edit_coco(data, own_ids)
    scores = json.loads(panet("eval", trained, "--data", data, "--json").out)
    assert scores == json.loads((trained / "results.json").read_text())
    assert panet("predict", trained, data, "--output", tmp_path / "out").status == 0
    results = tmp_path / "out/predictions.json"
    assert (
        json.loads(panet("eval", "--predictions", results, "--data", data, "--json").out) == scores
    )
    assert {(r["file_name"], r["image_id"]) for r in json.loads(results.read_text())} >= {
        ("0001.jpg", 49)
    }
    settings = {
        "MODEL.WEIGHTS": trained / "model_final.pth",
        "DATASETS.TEST": data,
        "OUTPUT_DIR": tmp_path,
    }
    assert script("--config-file", config_file, "--eval-only", *pairs(settings)).status == 0
    assert json.loads((tmp_path / "inference/results.json").read_text()) == scores
    # No cache of labels may outlive a change to them.
    edit_coco(
        data, lambda c: [a.update(category_id=a["category_id"] % 3 + 1) for a in c["annotations"]]
    )
    script("--config-file", config_file, "--eval-only", *pairs(settings))
    assert (
        json.loads((tmp_path / "inference/results.json").read_text())["segm"]["AP"]
        < scores["segm"]["AP"] / 2
    )


def test_eval_gives_the_counts_that_predict_makes_and_a_page(trained, shapes, tmp_path, panet):
    done = panet("eval", trained, "--counts", "--output", tmp_path)
    counts = json.loads((tmp_path / "evaluation.json").read_text())["counts"]
    assert "chosen on 4 of these images" in done.err and "labelled" in done.out
    assert counts == evaluate(trained).counts and counts["count_error"] == 0
    assert [own["threshold"] for own in counts["classes"].values()] == Predictor(
        trained
    ).card.thresholds
    made = predict(trained, shapes, tmp_path, save="results")
    assert made.counts == {name: own["counted"] for name, own in counts["classes"].items()}

    words = ["--data", shapes, "--threshold", 1, "--output", tmp_path, "--counts", "--json"]
    done = panet("eval", "--predictions", tmp_path / "predictions.json", *words)
    assert json.loads(done.out)["counts"]["count_error"] == -100
    assert (tmp_path / "evaluation.html").read_text().count("<img") == 8
    (tmp_path / "evaluation.html").write_text("mine")
    assert panet("eval", trained, "--output", tmp_path).status == 2


def test_evaluating_without_a_checkpoint_fails(script, config_file, shapes):
    done = script("--config-file", config_file, "--eval-only", "DATASETS.TEST", shapes)
    assert done.status == 2 and "MODEL.WEIGHTS" in done.err


def test_predicting_a_tree_reports_bad_files_and_does_the_rest(trained, shapes, tmp_path, panet):
    for name in ("a/x.jpg", "b/x.jpg", "b/x.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(shapes / "0001.jpg", tmp_path / name)
    (tmp_path / "a/bad.jpg").write_text("not an image")
    for _ in range(2):  # The second run must not take the first one's overlays for input.
        done = panet("predict", trained, tmp_path, "--output", tmp_path / "out")
        assert done.status == 1 and "bad.jpg" in done.err
        overlays = sorted((tmp_path / "out/overlays").rglob("*.jpg"))
        assert len(overlays) == 3
    assert cv2.absdiff(cv2.imread(overlays[0]), cv2.imread(shapes / "0001.jpg")).max() > 100


def test_check_reports_and_draws(shapes, tmp_path, panet):
    done = panet("check", shapes, "--json", "--sheet", tmp_path / "sheet.jpg")
    report = json.loads(done.out)
    assert (done.status, report["images"], report["classes"]) == (
        0,
        4,
        ["disc", "square", "triangle"],
    )
    assert report["instances"] == len(
        json.loads((shapes / "annotations.json").read_text())["annotations"]
    )
    assert Image.open(tmp_path / "sheet.jpg").size == (1600, 400)


def test_bench_reports_stages_and_memory(trained, shapes, panet):
    work = ["--sizes", "64x96", "--batches", 2, "--runs", 1, "--models", "ours", "plain"]
    rows = json.loads(panet("bench", trained, "--data", shapes, "--json", *work).out)["results"]
    assert [(row["mode"], row["model"]) for row in rows] == [
        (m, n) for m in ("inference", "training") for n in ("ours", "plain")
    ]
    assert list(rows[0]["stages"]) == ["read", "backbone", "rpn", "box", "mask", "paste"]
    assert all(
        0 < row["network_seconds"] < row["seconds"] and row["peak_memory_mb"] > 0 for row in rows
    )


def test_a_compiled_backbone_keeps_its_keys_and_results(trained, shapes):
    expected = Predictor(trained)(shapes / "0001.jpg")["instances"].scores
    compiled = Predictor(trained, ["SPEED.COMPILE", True])
    with torch.compiler.set_stance(force_backend="eager"):  # The graph, without a C++ build.
        scores = compiled(shapes / "0001.jpg")["instances"].scores
    assert compiled.model.backbone.forward.compiled._passed
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)
