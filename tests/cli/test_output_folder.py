"""We write only what is ours: the mechanism, and each command that uses it."""

import json
import os
import shutil
from pathlib import Path

import pytest
from folders import snapshot
from helpers import pairs, tiny_config

from panet_d2 import PANetTrainer
from panet_d2.output_folder import OutputFolder, output_file

FIRST = {"maps/a.png": "1", "maps/deep/b.png": "1", "table.csv": "1"}
SECOND = {"maps/a.png": "2", "list.json": "2"}


def put(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def publish(path, files):
    with OutputFolder(path, "test") as folder:
        put(folder.draft, files)
        folder.publish()


def texts(root):
    return {name: content.decode() for name, content in snapshot(root).items()}


def test_a_rerun_replaces_our_files_whole_and_no_others(tmp_path):
    publish(tmp_path / "first", FIRST)
    out = shutil.copytree(tmp_path / "first", tmp_path / "out", copy_function=shutil.copy)
    theirs = {"notes.txt": "mine", "maps/deep/.DS_Store": "view"}
    put(out, theirs)
    publish(out, SECOND)
    assert texts(out) == SECOND | theirs


@pytest.mark.parametrize("name", ["maps/a.png", "maps/mine.png", "table.csv", "list.json"])
def test_a_changed_or_added_file_stops_the_swap_and_both_sides_survive(name, tmp_path):
    publish(tmp_path, FIRST)
    put(tmp_path, {name: "mine"})
    with pytest.raises(ValueError, match=f"{name} .* will not be replaced") as refusal:
        publish(tmp_path, SECOND)
    assert texts(tmp_path) == FIRST | {name: "mine"}
    assert texts(Path(str(refusal.value).split(" is in ")[1].split(",")[0])) == SECOND


def test_a_link_is_never_written_through(tmp_path):
    put(tmp_path, {"elsewhere/a.png": "1"})
    publish(tmp_path / "out", {"maps/a.png": "1"})
    shutil.rmtree(tmp_path / "out/maps")
    (tmp_path / "out/maps").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="will not be replaced"):
        publish(tmp_path / "out", SECOND)
    assert texts(tmp_path / "elsewhere") == {"a.png": "1"}


@pytest.mark.parametrize("moves", range(6))
def test_a_kill_at_any_move_never_mixes_two_results(moves, tmp_path):
    publish(tmp_path, FIRST)
    if not (child := os.fork()):
        left = iter(range(moves))
        for name in ("rename", "replace"):
            move = getattr(os, name)
            setattr(os, name, lambda *a, m=move: os._exit(9) if next(left, -1) < 0 else m(*a))
        try:
            publish(tmp_path, SECOND)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert len(set(texts(tmp_path).values())) <= 1
    with OutputFolder(tmp_path, "test"):
        assert texts(tmp_path) == (SECOND if moves else FIRST)


def test_one_writer_at_a_time_and_a_failure_leaves_nothing(tmp_path):
    with (
        pytest.raises(ValueError, match="Another process"),
        output_file(tmp_path / "a/b/c.pt") as d,
    ):
        d.write_text("half")
        with output_file(tmp_path / "a/b/c.pt"):
            pass
    assert not list(tmp_path.iterdir())


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    put(tmp_path, {"out/.panet/test.json": json.dumps({"files": {"../mine": "growing"}})})
    with pytest.raises(ValueError, match="is damaged"):
        OutputFolder(tmp_path / "out", "test")


@pytest.mark.parametrize("verb", ["export", "convert", "check", "compare"])
def test_each_command_replaces_its_own_file_and_refuses_another(
    verb, panet, trained, shapes, tmp_path
):
    results = tmp_path / "results.json"
    objects = json.loads((shapes / "annotations.json").read_text())["annotations"]
    results.write_text(json.dumps([{**entry, "score": 1} for entry in objects]))
    name, *words = {
        "export": ["model.pt", trained, "--output"],
        "convert": ["model.pth", trained, "--output"],
        "check": ["sheet.png", shapes, "--sheet"],
        "compare": ["report.md", results, results, "--val", shapes, "--resamples", 100, "--output"],
    }[verb]
    words = [verb, *words, tmp_path if verb == "compare" else tmp_path / name]
    (tmp_path / name).write_text("mine")
    refused = panet(*words)
    assert refused.status == 2 and f"{name} is not recorded" in refused.err and not refused.out
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    assert panet(*words).status == 0
    first = (tmp_path / name).stat().st_ino
    assert panet(*words).status == 0 and (tmp_path / name).stat().st_ino != first


@pytest.mark.parametrize("name", ["config.yaml", "log.txt", "results.json", "metrics.json"])
def test_training_refuses_a_folder_with_a_file_in_the_way(name, train, shapes):
    put(train.folder, {name: "names: [cat]"})
    for resume in (False, True):
        done = train(shapes, resume=resume)
        assert done.status == 2 and f"{name} is not recorded" in done.err
        assert [path.name for path in train.folder.iterdir()] == [name]
    assert (train.folder / name).read_text() == "names: [cat]"


def test_a_resumed_run_prunes_and_rewrites_only_its_own(panet, shapes, config_file, tmp_path):
    words = ["train", "--output", tmp_path, "SOLVER.CHECKPOINT_PERIOD", 1]
    panet(*words, "--data", shapes, "--config", config_file, "SOLVER.MAX_ITER", 3)
    config = (tmp_path / "config.yaml").read_text().replace("MAX_ITER: 3", "MAX_ITER: 5")
    theirs = {"model_0000000.pth": "kept", ".mine.partial": "x", "config.yaml": f"# Mine\n{config}"}
    put(tmp_path, theirs)
    assert "Done after 5 steps" in panet(*words, "--resume").err
    assert {name: (tmp_path / name).read_text() for name in theirs} == theirs
    assert [p.stem[-1] for p in sorted(tmp_path.glob("model_0*"))] == ["0", "3"]


def test_of_two_trainers_in_one_folder_only_the_first_writes(shapes, tmp_path):
    put(tmp_path, {"config.yaml": "from default_setup"})
    cfg = tiny_config({"DATASETS.TRAIN": shapes, "OUTPUT_DIR": tmp_path, "SOLVER.MAX_ITER": 1})
    first, second = PANetTrainer(cfg), PANetTrainer(cfg)
    second.resume_or_load(resume=False)
    with OutputFolder(tmp_path, "train"), pytest.raises(ValueError, match="is writing"):
        first.train()
    first.train()
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="already holds a run"):
        second.train()
    assert snapshot(tmp_path) == before and before["config.yaml"] == b"from default_setup"


def test_eval_only_refuses_results_that_are_not_its_own(script, trained, shapes, tmp_path):
    put(tmp_path, {"inference/results.json": "mine"})
    settings = {"MODEL.WEIGHTS": trained, "DATASETS.TEST": shapes, "OUTPUT_DIR": tmp_path}
    done = script("--config-file", trained / "config.yaml", "--eval-only", *pairs(settings))
    assert done.status == 2 and texts(tmp_path) == {"inference/results.json": "mine"}
