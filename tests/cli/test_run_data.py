"""A run knows its own images and labels."""

import json
import shutil
import tarfile

import pytest
from helpers import ROOT, edit_coco, pairs

import panet_d2
from panet_d2 import Predictor, read_dataset
from panet_d2.data.holdout import hold_out_by_name
from panet_d2.data.sources import Sources
from panet_d2.data.splits import read_splits
from panet_d2.data.synthetic import generate_shapes
from panet_d2.evaluation import evaluate
from panet_d2.evaluation.data_record import holdout_of, images_to_score, record_data
from panet_d2.training import validation
from panet_d2.weights.checkpoint import ModelCard

SHORT = pairs({"SOLVER.MAX_ITER": 1, "DATASETS.HOLDOUT": 0.25})


@pytest.fixture
def twelve(tmp_path):
    return generate_shapes(tmp_path / "twelve", 12, size=(96, 128), most=3)


@pytest.fixture
def scored(monkeypatch):
    """The names of the images of each scoring, in training and in ``eval``."""
    sets = []

    def score(card, dataset, detections):
        sets.append({record["file_name"].rpartition("/")[2] for record in dataset.records})
        return {"bbox": {"AP": 1.0}}

    for module in (validation, evaluate):
        monkeypatch.setattr(module, "score_detections", score)
    return sets


def keep_images(folder, wanted, target=None):
    def change(content):
        content["images"] = [i for i in content["images"] if wanted(i["file_name"])]
        ids = {image["id"] for image in content["images"]}
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] in ids]

    return edit_coco(folder, change, target)


def relabel(folder, name):
    def change(content):
        (image,) = (i["id"] for i in content["images"] if i["file_name"] == name)
        first = next(a for a in content["annotations"] if a["image_id"] == image)
        first["category_id"] = first["category_id"] % 3 + 1

    edit_coco(folder, change)


def test_eval_scores_the_holdout_and_never_training_images_in_silence(
    panet, twelve, config_file, tmp_path, scored
):
    run = tmp_path / "run"
    panet("train", "--data", twelve, "--config", config_file, "--output", run, *SHORT)
    (held,) = scored
    assert panet("eval", run).status == 0 and scored[-1] == held
    # The record travels in the checkpoint, and knows images by their content.
    model = shutil.copy(run / "model_best.pth", tmp_path)
    copy = shutil.copytree(twelve, tmp_path / "copy")
    done = panet("eval", model, "--data", copy)
    assert scored[-1] == held and f"{12 - len(held)} of the 12 images" in done.err
    done = panet("eval", run, "--data", twelve, "--all-images")
    assert len(scored[-1]) == 12 and "inflates" in done.err
    keep_images(copy, lambda name: name not in held)
    assert "inflates" in panet("eval", run, "--data", copy).err

    relabel(twelve, min(held))
    keep_images(twelve, lambda name: name in held or name < "0007")
    done = panet("eval", run)
    assert scored[-1] == held and f"with other labels: 1 ({min(held)})" in done.err
    shutil.rmtree(twelve)
    assert "give --data" in panet("eval", run).err


def test_compare_leaves_out_training_images_and_names_other_training_data(
    panet, twelve, config_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("panet_d2.comparison.report.measure_costs", lambda *_: {})
    for name, last in (("a", "0005"), ("b", "0009")):
        part = keep_images(twelve, lambda file, last=last: file < last, twelve / f"{name}.json")
        words = ["--config", config_file, "SOLVER.MAX_ITER", 1, "DATASETS.HOLDOUT", 0]
        panet("train", "--data", part, "--output", tmp_path / name, *words)
    models = tmp_path / "a", tmp_path / "b"
    done = panet("compare", *models, "--val", twelve / "annotations.json", "--output", tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["validation"]["images"] == 4
    assert "8 of the 12 images" in done.out and "different images or labels" in done.out


def test_resuming_on_edited_data_keeps_each_image_on_its_side(
    panet, twelve, config_file, tmp_path, scored
):
    whole = (twelve / "annotations.json").read_text()
    keep_images(twelve, lambda name: name < "0009")
    run = ["train", "--output", tmp_path / "run"]
    panet(*run, "--data", twelve, "--config", config_file, *SHORT)
    (held,) = scored
    moved = twelve.rename(tmp_path / "moved")
    done = panet(*run, "--resume", "--data", moved, "SOLVER.MAX_ITER", 2)
    assert done.status == 0 and "data has changed" not in done.err and scored[-1] == held

    (moved / "annotations.json").write_text(whole)
    first, second, third = sorted({f"000{n}.jpg" for n in range(1, 9)} - held)[:3]
    keep_images(moved, lambda name: name != first)
    relabel(moved, second)
    (moved / third).write_bytes((moved / third).read_bytes() + b"\0")
    done = panet(*run, "--resume", "SOLVER.MAX_ITER", 3)
    assert done.status == 0 and scored[-1] == held and "forgotten" not in done.err
    for edit in (f"labels: 1 ({second})", f"pixels: 1 ({third})", "added: 4 (", "removed: 1"):
        assert edit in done.err

    # Even an image that has left the training data since was learnt.
    (moved / "annotations.json").write_text(whole)
    val = keep_images(moved, lambda name: name == first, moved / "val.json")
    rest = keep_images(moved, lambda name: name != first)
    done = panet(*run, "--resume", "--data", rest, "--val", val)
    assert done.status == 2 and f"now for validation: 1 ({first})" in done.err
    start = ["--from", tmp_path / "run", "--config", config_file, "--output", tmp_path / "next"]
    done = panet("train", *start, "--data", rest, "--val", val, *SHORT)
    assert done.status == 0 and f"inflates the scores: 1 ({first})" in done.err


def test_a_continued_compare_refuses_edited_labels(
    panet, twelve, config_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("panet_d2.comparison.report.measure_costs", lambda *_: {})
    out = tmp_path / "out"
    words = ["compare", "--data", twelve, "--config", config_file, "--seeds", 1, "--output", out]
    assert panet(*words, *SHORT).status == 0
    shutil.rmtree(out / "runs/panet-seed0")
    relabel(twelve, "0003.jpg")
    done = panet(*words, *SHORT)
    assert done.status == 2 and "with other labels: 1 (0003.jpg)" in done.err
    assert not (out / "runs/panet-seed0").exists()


def test_a_run_folder_of_format_1_opens_and_resumes(panet, twelve, tmp_path, scored):
    """Commit 29654a2 wrote it: four steps of a very narrow model, on images like ``twelve``."""
    with tarfile.open(ROOT / "tests/reference/format_1_run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run, data = tmp_path / "run", ["DATASETS.TRAIN", twelve]
    held = {r["file_name"][-8:] for r in hold_out_by_name(read_dataset(twelve), 0.25)[1].records}
    assert Predictor(run).classes == ["disc", "square", "triangle"]
    assert panet("eval", run, *data).status == 0
    assert panet("eval", run, "--data", twelve, *data).status == 0
    for steps in (7, 8):  # The second time, the run has records of its files and its data.
        done = panet("train", "--resume", "--output", run, *data, "SOLVER.MAX_ITER", steps)
        assert done.status == 0 and f"Done after {steps} steps" in done.err, done.err
    assert scored == [held] * 4 and "MAX_ITER: 8" in (run / "config.yaml").read_text()
    assert [path.name for path in run.glob("model_0*")] == ["model_0000005.pth"]


def settings_for(**options):
    return {key.removeprefix("DATASETS."): v for key, v in Sources(**options).settings().items()}


def test_the_data_options():
    two = {"data": ["a", "b"]}
    assert settings_for(**two) == {"TRAIN": ("a", "b")}
    assert settings_for(**two, masks="m")["MASKS"] == "m"
    each = settings_for(**two, masks=["m", ""], val="v", val_masks="w")
    assert (each["TRAIN_MASKS"], each["TEST_MASKS"], "MASKS" in each) == (("m", ""), ("w",), False)
    assert settings_for(skip_bad_images=True) == {"SKIP_BAD_IMAGES": True}
    for wrong in (two | {"masks": ["m"] * 3}, {"val_masks": "w"}, {"data": ["a", "b", "a"]}):
        with pytest.raises(ValueError, match="--"):
            settings_for(**wrong)


def test_two_sets_named_by_a_key_are_both_read_and_get_a_holdout(twelve, config_file, tmp_path):
    other = generate_shapes(tmp_path / "other", 8, size=(96, 128), most=3, seed=5)
    settings = {"DATASETS.TRAIN": (twelve, other)}
    plan = panet_d2.train(config=config_file, settings=settings, dry_run=True)
    assert 0 < plan["validation_images"] == 20 - plan["training_images"]


def test_eval_scores_each_set_and_can_skip_bad_images(panet, trained, shapes, data):
    (data / "0002.jpg").unlink()
    words = ["eval", trained, "--data", shapes, "--data", data, "--json"]
    assert panet(*words).status == 2
    done = panet(*words, "--skip-bad-images")
    assert list(json.loads(done.out)) == [str(shapes), str(data)] and "0002.jpg" in done.err


def test_frames_that_the_holdout_left_on_neither_side_stay_there(twelve, config_file):
    def with_a_gap(dataset, _):
        return dataset.with_records(dataset.records[:8]), dataset.with_records(dataset.records[9:])

    settings = {"DATASETS.TRAIN": str(twelve), "DATASETS.HOLDOUT": 0.25}
    cfg = panet_d2.load_config(config_file, settings)
    splits = read_splits(cfg, with_a_gap)
    card = ModelCard(cfg, [], [], data=record_data(splits))
    assert record_data(read_splits(cfg, holdout_of(card))) == card.data
    kept, _ = images_to_score(read_dataset(twelve), {"run": card})
    assert [record["file_name"][-6:] for record in kept.records] == ["10.jpg", "11.jpg", "12.jpg"]
