import threading

import cv2
import numpy as np
import pytest
import torch
from helpers import SMALL_VIT, pairs, solo_config, tiny_config

from panet_d2 import Predictor, load_config, read_dataset
from panet_d2.data import prefetch
from panet_d2.data.inputs import Frame, Input
from panet_d2.data.prefetch import map_ahead
from panet_d2.evaluation.loop import evaluate
from panet_d2.inference import pipeline
from panet_d2.inference.build import build_model
from panet_d2.inference.pipeline import Pipeline
from panet_d2.inference.tiling import JoinedObjects, tiles_of

# The first three are padded alike, and the others are not.
SIZES = [(96, 128), (96, 120), (96, 100), (96, 200), (140, 96), (96, 128), (96, 200)]


def frames(sizes=SIZES):
    random = np.random.default_rng(0)
    return [Frame(Input(), random.integers(0, 256, (*size, 3), "u1")) for size in sizes]


@pytest.fixture
def batches(monkeypatch):
    """The number of images in each batch that reaches a model."""
    sizes, original = [], pipeline.run_model

    def run_model(model, cfg, inputs):
        sizes.append(len(inputs))
        return original(model, cfg, inputs)

    monkeypatch.setattr(pipeline, "run_model", run_model)
    return sizes


@pytest.mark.parametrize("kind", ["group norm", "vit", "solo"])
def test_the_batch_size_changes_no_result(kind, batches):
    cfg = {
        "group norm": lambda: tiny_config({"MODEL.FPN.NORM": "GN"}),
        "vit": lambda: load_config("auto/panet", pairs(SMALL_VIT)),
        "solo": lambda: solo_config(
            "solov2", {"MODEL.SOLO.CANDIDATE_THRESH": 0.0, "MODEL.SOLO.SCORE_THRESH_TEST": 0.001}
        ),
    }[kind]()
    cfg.defrost()
    cfg.TEST.DETECTIONS_PER_IMAGE = 5
    model, scores = build_model(cfg).eval(), []
    for cfg.TEST.BATCH_SIZE in (1, 4):
        results = list(Pipeline(model, cfg).run(frames()))
        assert [result.frame.pixels.shape[:2] for result in results] == SIZES
        scores.append([d["score"] for result in results for d in result.detections])
    assert batches == [1] * 7 + [4, 2, 1]
    assert len(scores[0]) >= 7 and scores[1] == pytest.approx(scores[0], rel=1e-4)


def test_scores_do_not_depend_on_the_batch_size_with_tiles_either(trained, shapes, batches):
    for tiling in ([], ["TEST.TILE.SIZE", 96]):
        alone, batched = (Predictor(trained, ["TEST.BATCH_SIZE", n, *tiling]) for n in (1, 3))
        scores = [evaluate(p.model, p.card, read_dataset(shapes))["segm"] for p in (alone, batched)]
        assert scores[0]["AP"] > 20 and scores[1] == pytest.approx(scores[0], nan_ok=True)
    assert batches == [1] * 4 + [3, 1] + [1] * 8 + [3, 3, 2]


def test_blank_tiles_run_once_for_each_colour(trained, shapes, batches):
    canvas = np.zeros((96, 96 * 30, 3), np.uint8)
    canvas[:, -128:], canvas[:, :1000] = cv2.imread(shapes / "0001.jpg"), 255
    predictor = Predictor(trained, ["TEST.TILE.SIZE", 96, "TEST.BATCH_SIZE", 1], threshold=0.0)
    found, count = predictor.detect(canvas), len(batches)
    assert count <= 7 and found[0]["bbox"][0] > 96 * 28
    tiles = tiles_of(canvas.shape, 96, 0.25)
    joined = JoinedObjects(tiles)
    whole = Predictor(trained, threshold=0.0)
    for tile in tiles:
        joined.add(tile, whole.detect(canvas[:, tile[0] : tile[2]]))
    assert joined.detections() == found


def test_a_failing_batch_loses_only_the_image_at_fault(trained, monkeypatch):
    given, original = frames([(96, 128)] * 6), pipeline.run_model
    given[1].source.path = trained / "odd.jpg"

    def run_model(model, cfg, inputs):
        if len(inputs) > 2:
            raise torch.OutOfMemoryError
        if any("file_name" in item for item in inputs):
            raise RuntimeError("odd")
        return original(model, cfg, inputs)

    monkeypatch.setattr(pipeline, "run_model", run_model)
    results = Predictor(trained, ["TEST.BATCH_SIZE", 4]).pipeline.run(given)
    assert [str(result.frame.error or "") for result in results] == ["", "odd", "", "", "", ""]


def test_a_long_input_is_never_held_whole(trained):
    drawn = []

    def endless():
        for frame in frames([(96, 96 + 32 * (n % 5)) for n in range(200)]):
            drawn.append(frame)
            yield frame

    before = threading.active_count()
    results = Predictor(trained, ["TEST.BATCH_SIZE", 2]).pipeline.run(endless())
    for done in range(1, 12):
        next(results)
        assert len(drawn) <= done + 8 + 2 * 8
    results.close()
    assert threading.active_count() <= before + 1  # tqdm may start one.


def test_a_cameras_frame_is_answered_before_the_next_is_taken(trained, batches):
    camera = iter([frame.pixels for frame in frames([(96, 128)] * 3)])
    next(Predictor(trained).stream(camera))
    assert len(Predictor(trained)(list(camera))) == 2 and batches == [1, 2]


def test_large_results_are_made_one_ahead(monkeypatch):
    monkeypatch.setattr(prefetch, "BYTES_AHEAD", 100)
    for size, most in ((1000, 1), (1, 8)):
        started = []
        results = map_ahead(
            lambda n, log=started: log.append(n) or n, range(50), 4, lambda _, s=size: s
        )
        for number in results:
            assert len(started) <= number + 1 + most
        assert sorted(started) == list(range(50))


def test_the_predictor_takes_folders_videos_tensors_and_batches(trained, shapes, tmp_path):
    predictor, paths = (
        Predictor(trained, ["TEST.BATCH_SIZE", 1], threshold=0.5),
        sorted(shapes.glob("*.jpg")),
    )
    bgr = np.stack([cv2.imread(path) for path in paths])
    rgb = torch.from_numpy(bgr).flip(3).permute(0, 3, 1, 2)
    clip = cv2.VideoWriter(tmp_path / "clip.avi", cv2.VideoWriter.fourcc(*"FFV1"), 12, (128, 96))
    for image in bgr:
        clip.write(image)
    clip.release()

    def camera(buffer=bgr[0].copy()):  # noqa: B008
        for buffer[:] in bgr:
            yield buffer

    expected = [predictor(path).objects for path in paths]
    assert all(expected) and predictor(rgb[0]).objects == expected[0]
    assert predictor.detect(shapes) == expected
    for source in (shapes, paths, bgr, rgb, rgb / 255, list(rgb), camera(), tmp_path / "clip.avi"):
        results = predictor(source)
        assert [result.objects for result in results] == expected
        assert all(np.array_equal(r.image, image) for r, image in zip(results, bgr, strict=True))
    assert [(r.file, r.frame) for r in results] == [(str(source), n) for n in range(4)]
    first = next(predictor.stream(shapes))
    assert first.file == str(paths[0]) and len(first["instances"]) == sum(first.counts.values())
    assert np.abs(np.asarray(first.draw())[..., ::-1] - bgr[0].astype(int)).max() > 50
    for source, message in [(rgb[0].permute(1, 2, 0), "must be"), (3, "Cannot predict on int")]:
        with pytest.raises(ValueError, match=message):
            predictor(source)
