import json
from html.parser import HTMLParser

import torch
import yaml
from detectron2.modeling import build_model
from helpers import edit_coco, tiny_config

from panet_d2.modeling.variants import variants

HOSTILE = "<img src=x onerror=alert(1)> $\\x$ | a"


def tags_and_text(page):
    parser, tags, text = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed(page.read_text())
    return tags, "".join(text)


def test_training_form_reports_and_never_repeats_a_run(panet, data, config_file, tmp_path):
    edit_coco(data, lambda content: content["categories"][0].update(name=HOSTILE))
    output = tmp_path / "out"
    words = [
        "compare",
        "--data",
        data,
        "--val",
        data,
        "--config",
        config_file,
        "--seeds",
        2,
        "--output",
        output,
    ]
    done = panet(*words)
    report = json.loads((output / "report.json").read_text())
    assert done.status == 0 and "PANet against Mask R-CNN" in done.out
    assert report["caveats"] == [
        "4 of the 4 images scored were trained on, which inflates the scores."
    ]
    baseline, ours = report["models"]
    assert (
        len(ours["by_seed"]["segm"]) == 2
        and ours["cost"]["gflops"] > baseline["cost"]["gflops"] > 0
    )
    assert baseline["level_shares"] is None and abs(sum(ours["level_shares"]["P2"]) - 1) < 1e-9
    tags, text = tags_and_text(output / "report.html")
    assert HOSTILE in text and all(a["src"].startswith("data:") for tag, a in tags if tag == "img")
    assert "\\<img" in (output / "report.md").read_text()

    stamps = {path: path.stat().st_mtime_ns for path in output.glob("runs/*/model_final.pth")}
    (output / "runs/panet-seed1/results.json").unlink()  # As if stopped at the very end.
    assert "1 of the 4 runs" in panet(*words).err
    assert len(stamps) == 4 and all(
        path.stat().st_mtime_ns == stamp for path, stamp in stamps.items()
    )
    assert (
        "another SOLVER.MAX_ITER" in panet(*words, "SOLVER.MAX_ITER", 8, "TEST.EVAL_PERIOD", 1).err
    )


def test_a_model_against_itself_and_an_unfair_rival(panet, trained, shapes, tmp_path):
    content = torch.load(trained / "model_final.pth")
    config = yaml.safe_load(content["panet_d2"]["config"])
    config["INPUT"]["MIN_SIZE_TEST"] = 48
    config["MODEL"]["ROI_KEYPOINT_HEAD"]["NUM_KEYPOINTS"] = 5
    content["panet_d2"]["config"] = yaml.safe_dump(config)
    torch.save(content, tmp_path / "small.pth")
    panet("predict", trained, shapes, "--output", tmp_path)
    models = [trained, tmp_path / "small.pth", trained, tmp_path / "predictions.json"]
    done = panet("compare", *models, "--val", shapes, "--output", tmp_path / "out")
    report = json.loads((tmp_path / "out/report.json").read_text())
    _, smaller, same, results = (
        model["differences"].get("segm", {}).get("AP") for model in report["models"]
    )
    assert same == results == {"value": 0, "low": 0, "high": 0, "verdict": "no clear difference"}
    assert smaller["verdict"] == "worse" and report["examples"]["losses"]
    assert "Unfair: INPUT.MIN_SIZE_TEST is 48" in done.out
    assert "KEYPOINT" not in done.out  # That head is off.


def test_variants_share_their_starting_values():
    states = {}
    for name, cfg in variants(tiny_config(), ablate=True, fusions=True).items():
        torch.manual_seed(3)
        states[name] = build_model(cfg).state_dict()
    baseline = states.pop("Mask R-CNN")
    assert len(states) == 8
    for state in states.values():
        for key, tensor in baseline.items():
            first_copy = key.replace("head.conv1.", "head.conv1.0.").replace("fcn1.", "fcn1.0.")
            assert torch.equal(state[key if key in state else first_copy], tensor), key


def test_settings_reach_an_onnx_file_or_are_refused(panet, trained, shapes, tmp_path):
    exported, output = tmp_path / "model.onnx", tmp_path / "out"
    assert panet("export", trained, "--output", exported).status == 0
    words = ["compare", exported, exported, "--val", shapes, "--output", output]
    assert panet(*words, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1.0).status == 0
    report = json.loads((output / "report.json").read_text())
    assert [model["scores"]["segm"]["AP"] for model in report["models"]] == [0, 0]
    assert "INPUT.MIN_SIZE_TEST is fixed in" in panet(*words, "INPUT.MIN_SIZE_TEST", 48).err
