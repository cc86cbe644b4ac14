"""The automatic recipe's choices, and its model from training to export."""

import json

import numpy as np
import pycocotools.mask as mask_util
import pytest
import tifffile
import torch
from helpers import SMALL_VIT, TINY, edit_coco, pairs, recipe_for

from panet_d2 import Predictor, load_config, read_dataset
from panet_d2.data.images import read_image
from panet_d2.plan.schedule import Costs, TimeBudget
from panet_d2.training.costs import measure_costs
from panet_d2.weights.checkpoint import read_checkpoint

FAST = {"MODEL.DEVICE": "cpu", "INPUT.MAX_SIZE_TEST": 128, "INPUT.MAX_SIZE_TRAIN": 128}


def plan(data, settings=None, minutes=None, measure=measure_costs, **options):
    given = {"DATASETS.TRAIN": (str(data),), "MODEL.DEVICE": "cpu"} | (settings or {})
    budget = None if minutes is None else TimeBudget(minutes, measure)
    return recipe_for(given, budget=budget, **options)


def shrink_objects(content):
    for annotation in content["annotations"]:
        annotation.update(segmentation=[[10, 10, 13, 10, 13, 13, 10, 13]], bbox=[10, 10, 3, 3])


@pytest.mark.parametrize(
    ("size", "device", "backbone", "learns"),
    [
        ("small", "cpu", "convnext_atto", True),
        (None, "cpu", "vit_small", False),
        ("large", "cpu", "vit_small", False),
        (None, "cuda", "vit_small", True),
        ("large", "cuda", "vit_base", True),
    ],
)
def test_the_backbone_follows_size_and_hardware(size, device, backbone, learns, shapes):
    cfg = plan(shapes, {"MODEL.DEVICE": device}, size=size)
    assert cfg.MODEL.TIMM.NAME.startswith(backbone) and cfg.MODEL.TIMM.NAME in cfg.MODEL.WEIGHTS
    assert learns == (cfg.MODEL.TIMM.FREEZE_AT < 5) == (not cfg.DATALOADER.DISTINCT_BATCHES)
    assert len(cfg.MODEL.ANCHOR_GENERATOR.SIZES) == len(cfg.MODEL.RPN.IN_FEATURES)


def test_small_objects_get_a_convolutional_backbone_and_the_finest_level(data):
    cfg = plan(edit_coco(data, shrink_objects))
    assert (cfg.MODEL.TIMM.NAME, cfg.MODEL.RPN.IN_FEATURES[0]) == ("convnext_atto", "p2")


def test_a_resnets_weights_or_keys_get_the_resnet_recipe(shapes):
    for settings in ({"MODEL.WEIGHTS": "hf://timm/resnet18.tv_in1k"}, {"MODEL.RESNETS.DEPTH": 18}):
        cfg = plan(shapes, settings)
        assert (cfg.MODEL.BACKBONE.NAME, cfg.SOLVER.MAX_ITER) == (
            "build_resnet_pafpn_backbone",
            600,
        )
    with pytest.raises(ValueError, match="--size does not apply"):
        plan(shapes, settings, size="small")


def test_a_timm_name_brings_its_weights(shapes):
    cfg = plan(shapes, {"MODEL.TIMM.NAME": "convnext_tiny.fb_in22k"})
    assert (cfg.MODEL.WEIGHTS, cfg.MODEL.TIMM.FREEZE_AT) == ("hf://timm/convnext_tiny.fb_in22k", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 5, "epochs": 2}, "--epochs or --minutes"),
        ({"minutes": float("nan")}, "above 0"),
        ({"minutes": 1e-4}, "too short"),
    ],
)
def test_a_bad_length_is_refused(options, message, shapes):
    with pytest.raises(ValueError, match=message):
        plan(shapes, {k: v for k, v in SMALL_VIT.items() if k[:5] != "SOLVE"}, **options)


@pytest.mark.parametrize("minutes", [5, 50])
def test_minutes_are_filled_and_not_exceeded(minutes, shapes):
    cfg = plan(shapes, minutes=minutes, measure=lambda *_: Costs(2.0, 1.0, 10.0))
    steps, distinct = cfg.SOLVER.MAX_ITER, cfg.DATALOADER.DISTINCT_BATCHES
    seconds = steps + distinct + 10 * -(-steps // cfg.TEST.EVAL_PERIOD)
    assert 0.8 < seconds / (60 * minutes) < 1 and distinct == pytest.approx(steps / 4, abs=2)


def train(panet, data, run, settings, *words):
    done = panet("train", "--data", data, "--val", data, "--output", run, *words, *pairs(settings))
    assert done.status == 0, done.err
    return json.loads((run / "results.json").read_text())


def assert_exports(panet, run, data):
    """Result by result, since on so few objects one pixel moves AP by more than a fault might."""
    file = run.parent / "model.onnx"
    done = panet("export", run, "--output", file, "--data", data)
    assert done.status == 0, done.err
    ours, exported = Predictor(run, ["MODEL.DEVICE", "cpu"]), Predictor(file)
    for record in read_dataset(data).records:
        found = [model.detect(record["file_name"]) for model in (ours, exported)]
        assert found[0]
        for one, other in zip(*found, strict=True):
            assert one["score"] == pytest.approx(other["score"], abs=1e-3)
            masks = [mask_util.decode(d["segmentation"]) for d in (one, other)]
            assert (masks[0] != masks[1]).sum() <= 3


def test_the_default_model_learns_exports_and_trains_on(panet, shapes, tmp_path):
    settings = SMALL_VIT | FAST | {"SOLVER.MAX_ITER": 120, "INPUT.RANDOM_FLIP": "none"}
    results = train(panet, shapes, tmp_path / "run", settings)
    assert results["segm"]["AP50"] > 80
    assert_exports(panet, tmp_path / "run", shapes)
    further = {"SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 1e-9, "MODEL.DEVICE": "cpu"}
    again = train(panet, shapes, tmp_path / "again", further, "--from", tmp_path / "run")
    assert again["segm"]["AP50"] > 80


def test_a_resumed_run_with_muon_and_kept_tokens_ends_as_an_unbroken_one(panet, shapes, tmp_path):
    start = {"MODEL.WEIGHTS": tmp_path / "start"}
    train(panet, shapes, tmp_path / "start", SMALL_VIT | FAST | {"SOLVER.MAX_ITER": 1})
    settings = SMALL_VIT | FAST | start | {"SOLVER.MAX_ITER": 8, "SOLVER.CHECKPOINT_PERIOD": 5}
    run = tmp_path / "run"
    train(panet, shapes, run, settings)
    assert load_config(run / "config.yaml").DATALOADER.DISTINCT_BATCHES == 2
    unbroken = read_checkpoint(run / "model_final.pth").weights
    (run / "model_final.pth").unlink()
    done = panet("train", "--resume", "--output", run, "MODEL.DEVICE", "cpu")
    assert done.status == 0 and "5 of 8" in done.err, done.err
    resumed = read_checkpoint(run / "model_final.pth").weights
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@pytest.fixture
def five_bands(data):
    """The objects show in the last two bands alone."""

    def as_tiff(content):
        for image in content["images"]:
            pixels = read_image(data / image["file_name"])
            (data / image["file_name"]).unlink()
            image["file_name"] = image["file_name"].replace("jpg", "tif")
            bands = np.dstack([np.full_like(pixels, 90), pixels[..., :2]]).astype(np.uint16) * 257
            tifffile.imwrite(data / image["file_name"], bands.transpose(2, 0, 1))

    return edit_coco(data, as_tiff).parent


@pytest.mark.parametrize(("picked", "count"), [((), 5), ((4, 3), 2)])
def test_every_channel_reaches_the_model_and_its_export(picked, count, five_bands, panet, tmp_path):
    settings = SMALL_VIT | FAST | {"SOLVER.MAX_ITER": 100, "INPUT.CHANNELS": picked}
    results = train(panet, five_bands, tmp_path / "run", settings | {"INPUT.RANDOM_FLIP": "none"})
    assert results["segm"]["AP50"] > 70
    predictor = Predictor(tmp_path / "run")
    assert len(predictor.cfg.MODEL.PIXEL_MEAN) == count and predictor.cfg.INPUT.PAGES_ARE_CHANNELS
    assert_exports(panet, tmp_path / "run", five_bands)
    with pytest.raises(ValueError, match=f"has 3 channels, and the model takes {count}"):
        predictor(np.zeros((20, 20, 3), np.uint8))


def test_images_with_differing_channels_are_refused(five_bands, panet, tmp_path):
    first = read_dataset(five_bands).records[0]["file_name"]
    tifffile.imwrite(first, tifffile.imread(first)[:2])
    done = panet(
        "train",
        "--data",
        five_bands,
        "--val",
        five_bands,
        "--output",
        tmp_path / "run",
        *pairs(TINY),
    )
    assert done.status == 2 and f"has 5 channels and {first} has 2" in done.err


@pytest.mark.parametrize("model", ["solov2", "stlnet"])
def test_other_families_export_on_a_vit(model, panet, shapes, tmp_path):
    settings = SMALL_VIT | FAST | {"SOLVER.MAX_ITER": 25, "INPUT.CROP.SIZE": [64, 64]}
    results = train(panet, shapes, tmp_path / "run", settings, "--model", model)
    task, metric = ("sem_seg", "mIoU") if model == "stlnet" else ("segm", "AP")
    assert results[task][metric] > 0
    assert_exports(panet, tmp_path / "run", shapes)


def test_the_default_model_is_compared_timed_and_scripted(panet, shapes, tmp_path):
    settings = SMALL_VIT | FAST | {"SOLVER.MAX_ITER": 12}
    words = ["--data", shapes, "--val", shapes, "--seeds", 1, "--resamples", 100]
    done = panet("compare", *words, "--output", tmp_path, *pairs(settings))
    assert done.status == 0, done.err
    baseline, run = (tmp_path / f"runs/{name}-seed0" for name in ("mask-r-cnn", "panet"))
    assert Predictor(baseline).cfg.MODEL.ROI_HEADS.NAME == "RefiningROIHeads"
    work = ["--sizes", "64x96", "--batches", 1, "--runs", 1, "--models", "ours", "--json"]
    for done in (
        panet("bench", run, *work),
        panet("eval", run, "--tta"),
        panet("export", run, "--output", tmp_path / "model.pt"),
    ):
        assert done.status == 0, done.err
