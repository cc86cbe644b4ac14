"""``panet predict`` loses no file and no finished work, and its status says what happened."""

import csv
import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from folders import snapshot
from helpers import edit_coco, tiny_config

from panet_d2 import Predictor, read_dataset
from panet_d2.data.images import read_image
from panet_d2.inference import pipeline
from panet_d2.inference.build import build_model
from panet_d2.prediction.sink import GrowingFile
from panet_d2.prediction.tables import _as_text
from panet_d2.weights.checkpoint import ModelCard, write_checkpoint

EVERYTHING = ["--save", "overlays", "results", "dataset", "label-maps", "csv"]


def results_in(folder):
    return json.loads((folder / "predictions.json").read_text())


def rows_in(folder):
    with (folder / "instances.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def images_in(folder):
    """The images that the outputs hold, which must be the same in each of them."""
    listed = read_dataset(folder / "dataset").require_usable().records
    lists = [
        [result["file_name"] for result in results_in(folder)],
        [row["file"] for row in rows_in(folder)],
        [record["file_name"] for record in listed],
        *(folder.glob(f"{name}/*g") for name in ("overlays", "label_maps", "dataset")),
    ]
    (stems,) = {frozenset(Path(name).stem for name in names) for names in lists}
    return sorted(stems)


def at_image(monkeypatch, name, action):
    original = pipeline.run_model

    def run_model(model, cfg, inputs):
        if any(item["file_name"].endswith(name) for item in inputs):
            action()
        return original(model, cfg, inputs)

    monkeypatch.setattr(pipeline, "run_model", run_model)
    monkeypatch.setattr(pipeline, "_LARGEST_BATCH", 1)


def write_clip(path, frames):
    clip = cv2.VideoWriter(os.fsencode(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 96))
    for frame in frames:
        clip.write(frame)
    clip.release()


@pytest.mark.parametrize(("name", "kind"), [("label_maps", "label-maps"), ("dataset", "dataset")])
def test_a_users_own_folder_is_never_written_into(name, kind, panet, trained, data):
    (data / name).mkdir()
    shutil.copy(data / "0002.jpg", data / name / "0001.png")
    before = snapshot(data)
    done = panet("predict", trained, data / "0001.jpg", "--output", data, "--save", kind)
    assert done.status == 2 and name in done.err
    assert snapshot(data) == before and not (data / ".panet").exists()


def test_a_rerun_replaces_the_result_and_reads_only_the_users_images(panet, trained, data):
    (data / "texture").mkdir()
    (data / "0004.jpg").rename(data / "texture/0004.jpg")
    theirs = snapshot(data)
    assert panet("predict", trained, data, "--output", data, *EVERYTHING).status == 0
    dataset = {name: content for name, content in snapshot(data).items() if "dataset/" in name}
    assert panet("predict", trained, data, "--output", data, "--save", "results").status == 0
    after = snapshot(data)
    assert after.pop("predictions.json") and after == theirs | dataset
    assert {r["file_name"] for r in results_in(data)} == set(theirs) - {"annotations.json"}


def test_a_rerun_that_does_nothing_changes_nothing(panet, trained, data, tmp_path):
    out = tmp_path / "out"
    panet("predict", trained, data / "0001.jpg", "--output", out)
    before = snapshot(out)
    (data / "bad.jpg").write_text("not an image")
    assert panet("predict", trained, data / "bad.jpg", "--output", out).status == 1
    assert "would overwrite" in panet("predict", trained, out / "overlays", "--output", out).err
    assert snapshot(out) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_keeps_the_finished_images(number, panet, trained, shapes, tmp_path, monkeypatch):
    at_image(monkeypatch, "0003.jpg", lambda: os.kill(os.getpid(), number))
    previous = signal.signal(number, signal.SIG_DFL)  # The tests may run under nohup.
    done = panet("predict", trained, shapes, "--output", tmp_path, *EVERYTHING)
    assert signal.signal(number, previous) == signal.SIG_DFL
    assert done.status == 128 + number and images_in(tmp_path) == ["0001", "0002"]


def test_a_stopped_rerun_keeps_both_results(panet, trained, shapes, tmp_path, monkeypatch):
    words = ["predict", trained, shapes, "--output", tmp_path]
    panet(*words)
    before = snapshot(tmp_path)
    with monkeypatch.context() as patch:
        at_image(patch, "0002.jpg", lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert [panet(*words, *EVERYTHING).status for _ in range(2)] == [143, 143]
    assert images_in(tmp_path / "unfinished") == ["0001"]
    assert before.items() <= snapshot(tmp_path).items()
    assert panet(*words).status == 0 and snapshot(tmp_path) == before


def test_a_second_predict_at_once_is_refused(panet, trained, shapes, tmp_path, monkeypatch):
    words, second = ["predict", trained, shapes, "--output", tmp_path], []
    at_image(monkeypatch, "0002.jpg", lambda: second.append(panet(*words)))
    assert panet(*words, *EVERYTHING).status == 0 and len(images_in(tmp_path)) == 4
    assert second[0].status == 2 and "Another process" in second[0].err


def test_bad_images_are_named_and_in_no_output(panet, trained, data, tmp_path, monkeypatch):
    at_image(monkeypatch, "0002.jpg", lambda: torch.zeros(2) @ torch.zeros(3))
    # The model takes it, but its overlay is too wide for a JPEG.
    cv2.imwrite(data / "0003-wide.png", np.zeros((1, 66000, 3), np.uint8))
    done = panet("predict", trained, data, "--output", tmp_path / "out", *EVERYTHING)
    assert done.status == 1 and "0002.jpg" in done.err and "0003-wide.png" in done.err
    assert images_in(tmp_path / "out") == ["0001", "0003", "0004"]


def test_thin_images_and_latin_1_names_are_predicted(panet, trained, shapes, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    shutil.copy(shapes / "0001.jpg", tmp_path / f"{name}.jpg")
    write_clip(tmp_path / f"{name}2.avi", [cv2.imread(shapes / "0001.jpg")] * 2)
    cv2.imwrite(tmp_path / "thin.png", np.zeros((1, 2000, 3), np.uint8))
    done = panet("predict", trained, tmp_path, "--output", tmp_path / "out", *EVERYTHING)
    assert done.status == 0 and "in 4 images" in done.err
    assert {r["file_name"] for r in results_in(tmp_path / "out")} >= {f"{name}.jpg", f"{name}2.avi"}
    assert rows_in(tmp_path / "out")[0]["file"] == r"caf\xe9.jpg"


def test_a_full_disk_keeps_the_finished_images(panet, trained, shapes, tmp_path, monkeypatch):
    original = GrowingFile.write_at

    def write_at(self, place, content=b""):
        if self.path.name == "instances.csv" and b"0003" in content:
            original(self, place, content[:20])
            raise OSError(errno.ENOSPC, "No space left on device")
        original(self, place, content)

    monkeypatch.setattr(GrowingFile, "write_at", write_at)
    done = panet("predict", trained, shapes, "--output", tmp_path, *EVERYTHING)
    assert done.status == 2 and "No space" in done.err and images_in(tmp_path) == ["0001", "0002"]


def test_a_disk_that_fills_leaves_a_video_that_plays(panet, trained, shapes, tmp_path, monkeypatch):
    write_clip(tmp_path / "clip.avi", [cv2.imread(shapes / "0001.jpg")] * 6)
    # Each frame asks twice: for the dataset's labels, and for the video.
    free, usage = iter([10**9] * 7 + [0] * 9), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=next(free)))
    done = panet("predict", trained, tmp_path, "--output", tmp_path / "out", *EVERYTHING)
    assert done.status == 2 and "in 3 images" in done.err
    assert cv2.VideoCapture(tmp_path / "out/overlays/clip.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 3
    assert len(read_dataset(tmp_path / "out/dataset").require_usable().records) == 3
    assert {result["frame"] for result in results_in(tmp_path / "out")} == {0, 1, 2}


def test_a_video_that_does_not_fit_is_an_error(panet, trained, tmp_path):
    write_clip(
        tmp_path / "clip.avi", np.random.default_rng(0).integers(0, 256, (25, 96, 128, 3), "u1")
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, limits[1]))
    try:
        done = panet("predict", trained, tmp_path, "--output", tmp_path / "out", "--threshold", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert done.status == 2 and "clip.mp4" in done.err
    assert list(snapshot(tmp_path / "out")) == ["predictions.json"]


def test_an_unlisted_image_takes_no_other_images_id(panet, trained, data, tmp_path):
    def own_ids(content):
        content["annotations"] = []
        for image in content["images"]:
            image["id"] = 10 - image["id"]

    edit_coco(data, own_ids)
    shutil.copy(data / "0001.jpg", data / "0000.jpg")
    done = panet("predict", trained, data, "--output", tmp_path / "out", "--save", "results")
    ids = {r["file_name"]: r["image_id"] for r in results_in(tmp_path / "out")}
    assert ids == {f"000{n}.jpg": 10 - n for n in range(5)} and "0000.jpg" in done.err


def test_each_page_of_a_stack_is_a_frame(panet, trained, shapes, tmp_path):
    pages = np.stack([cv2.imread(shapes / f"000{n}.jpg")[..., ::-1] for n in (1, 2, 3, 4, 1)])
    tifffile.imwrite(tmp_path / "stack.tif", pages, photometric="rgb")
    out = tmp_path / "out"
    assert panet("predict", trained, tmp_path, "--output", out, *EVERYTHING).status == 0
    assert images_in_stack(out) == [5, 5, 5]
    found = [[r["bbox"] for r in results_in(out) if r["frame"] == n] for n in range(5)]
    alone = [d["bbox"] for d in Predictor(trained).detect(shapes / "0002.jpg")]
    assert np.allclose(found[1][: len(alone)], alone, atol=1e-3) and len(alone)
    assert np.allclose(found[0], found[4], atol=1e-3) and found[0] != found[1]
    with pytest.raises(ValueError, match="stack of 5 frames"):
        Predictor(trained)(tmp_path / "stack.tif")


def images_in_stack(out):
    return [len(list(out.glob(f"{n}/stack.tif/*"))) for n in ("overlays", "label_maps", "dataset")]


@pytest.mark.parametrize("tile", [0, 64])
def test_every_band_reaches_the_model_and_the_dataset(tile, panet, trained, tmp_path, monkeypatch):
    cfg = tiny_config({"MODEL.PIXEL_MEAN": [0.0] * 4, "MODEL.PIXEL_STD": [255.0] * 4})
    model, out, seen = build_model(cfg), tmp_path / "out", []
    write_checkpoint(tmp_path / "m.pth", model.state_dict(), ModelCard(cfg, list("abc"), [1, 2, 3]))
    pages = np.broadcast_to(np.uint8([10, 20, 30, 200])[:, None, None], (2, 4, 96, 96))
    tifffile.imwrite(tmp_path / "cells.tif", pages, imagej=True, metadata={"axes": "TCYX"})
    original = type(model).preprocess_image

    def preprocess(self, inputs):
        seen.append(tuple(inputs[0]["image"][:, 0, 0].tolist()))
        return original(self, inputs)

    monkeypatch.setattr(type(model), "preprocess_image", preprocess)
    words = [tmp_path / "cells.tif", "--output", out, "--tile", tile, "--threshold", 1]
    assert panet("predict", tmp_path / "m.pth", *words, *EVERYTHING).status == 0
    Predictor(tmp_path / "m.pth")(pages[0].transpose(1, 2, 0))
    assert set(seen) == {(10, 20, 30, 200)}
    assert read_image(out / "dataset/cells.tif/000001.tif")[0, 0].tolist() == [10, 20, 30, 200]
    assert cv2.imread(out / "overlays/cells.tif/000001.jpg").max() > 190
    # A model of three channels must not take the fourth band for alpha.
    refused = panet("predict", trained, *words)
    assert refused.status == 1 and "has 4 channels" in refused.err


def test_names_stay_text_in_a_spreadsheet_and_plain_numbers_stay_plain():
    plain = ["2", "10", "0", "cell 2", "细胞"]
    risky = ["=1+1", " =cmd()", "@a", "-2", "+a", "007", "3-4", "1e5", "2.50", "1" * 16]
    assert [_as_text(name) for name in plain + risky] == plain + [f"'{name}" for name in risky]


def test_terminal_escapes_reach_neither_the_terminal_nor_the_log(
    panet, data, config_file, tmp_path
):
    name = "a\x1b]0;title\x07\x9b2J\x08"
    edit_coco(data, lambda content: content["categories"][0].update(name=f"{name}z"))
    other = edit_coco(data, lambda c: c["categories"][1].update(name=f"{name}y"), data / "val.json")
    sets = ["--data", data / "annotations.json", "--val", other]
    run = tmp_path / "run"
    outcomes = [
        panet("check", other),
        panet("train", *sets, "--config", config_file, "--output", run, "SOLVER.MAX_ITER", 1),
    ]
    for text in [*(done.out for done in outcomes), (run / "log.txt").read_bytes().decode()]:
        assert r"a\x1b]0;title\x07\x9b2J\x08" in text and not set(text) & set("\x1b\x07\x9b\x08")
    assert "\x07" not in outcomes[1].err and "\\x07" in outcomes[1].err
