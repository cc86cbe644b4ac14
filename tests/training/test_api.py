"""The verbs from Python, ``--eval-only``, and a family from outside the package."""

import json
import logging
import subprocess
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import META_ARCH_REGISTRY
from helpers import ENVIRONMENT, PANET, edit_coco, pairs

import panet_d2
from panet_d2.config import keys
from panet_d2.modeling import families


def test_the_whole_job(shapes, config_file, tmp_path, capsys):
    logger, run = logging.getLogger("panet_d2"), tmp_path / "run"
    assert panet_d2.check(shapes)["images"] == 4
    result = panet_d2.train(shapes, shapes, config=config_file, output=run, epochs=1)
    assert (result["output"], result["steps"], result["best_step"]) == (str(run), 2, 2)
    assert "Training on 4 images" in capsys.readouterr().err
    assert (
        "Training on 4 images" in (run / "log.txt").read_text() and (run / "curves.png").is_file()
    )
    assert (logger.handlers, logger.level, logger.propagate) == ([], logging.NOTSET, True)
    assert panet_d2.evaluate(run)["segm"] == pytest.approx(result["scores"]["segm"], nan_ok=True)
    assert panet_d2.export(run, tmp_path / "model.pt")["outputs"][-1] == "masks"
    report = panet_d2.compare([run, run], val=shapes, output=tmp_path / "report", resamples=100)
    assert len(report["models"]) == 2 and not capsys.readouterr().out
    with pytest.raises(ValueError, match="already holds a run"):
        panet_d2.train(shapes, config=config_file, output=run)


def test_a_program_that_sets_the_loggers_level_decides_what_shows(trained, capsys, caplog):
    caplog.set_level(logging.INFO, "panet_d2")
    panet_d2.evaluate(trained)
    assert "own 4 validation images" in caplog.text and not capsys.readouterr().err


def test_the_version_and_the_types_are_declared():
    done = subprocess.run([*PANET, "--version"], capture_output=True, text=True, env=ENVIRONMENT)
    assert done.stdout == f"panet {panet_d2.__version__}\n"
    assert (files("panet_d2") / "py.typed").is_file()


@pytest.mark.parametrize("labelled", [True, False])
def test_eval_only_writes_what_detectron2_does(labelled, script, trained, data, tmp_path):
    def renumber(content):
        for category in content["categories"]:
            category["id"] *= 10
        for annotation in content["annotations"] if labelled else content.pop("annotations"):
            annotation["category_id"] *= 10

    source = edit_coco(data, renumber)
    settings = {"MODEL.WEIGHTS": trained, "DATASETS.TEST": source, "OUTPUT_DIR": tmp_path}
    settings["TEST.MASK_NMS_THRESH"] = 0
    done = script("--config-file", trained / "config.yaml", "--eval-only", *pairs(settings))
    assert done.status == 0 and ("AP50" in done.out) == labelled, done.err

    register_coco_instances("theirs", {}, str(source), str(data))
    predictor = panet_d2.Predictor(trained, threshold=0.05)
    predictor.cfg.DATASETS.TEST = ("theirs",)
    evaluator = COCOEvaluator("theirs", output_dir=str(tmp_path / "stock"))
    DefaultTrainer.test(predictor.cfg, predictor.model, evaluator)
    DatasetCatalog.remove("theirs")
    MetadataCatalog.remove("theirs")
    ours, stock = (
        [
            row
            for row in json.loads((tmp_path / folder / "coco_instances_results.json").read_text())
            if row["score"] > 0.5
        ]
        for folder in ("inference", "stock")
    )
    assert len(ours) == len(stock) > 3
    for one, other in zip(ours, stock, strict=True):
        assert one.keys() == other.keys() and one["bbox"] == pytest.approx(other["bbox"], abs=0.1)
        assert (one["image_id"], one["category_id"]) == (other["image_id"], other["category_id"])
    ours, stock = (
        torch.load(tmp_path / f / "instances_predictions.pth") for f in ("inference", "stock")
    )
    assert [image["instances"][0]["category_id"] for image in ours] == [
        image["instances"][0]["category_id"] for image in stock
    ]


def test_the_commands_check_expected_results(script, train, trained, shapes, tmp_path):
    missed = {"TEST.EXPECTED_RESULTS": [["segm", "AP", 200, 1]], "SOLVER.MAX_ITER": 1}
    assert "miss TEST.EXPECTED_RESULTS" in train(shapes, missed).err
    settings = missed | {"MODEL.WEIGHTS": trained, "OUTPUT_DIR": tmp_path}
    done = script("--config-file", trained / "config.yaml", "--eval-only", *pairs(settings))
    assert done.status == 2 and "miss TEST.EXPECTED_RESULTS" in done.err


@META_ARCH_REGISTRY.register()
class PixelColours(torch.nn.Module):
    """Labels each pixel by its colour alone."""

    def __init__(self, cfg):
        super().__init__()
        toy = cfg.MODEL.TOY
        self.hidden = torch.nn.Conv2d(3, toy.WIDTH, 1)
        self.scores = torch.nn.Conv2d(toy.WIDTH, toy.NUM_CLASSES, 1)

    def forward(self, batch):
        images = (item["image"].to(self.scores.bias) / 64 - 2 for item in batch)
        logits = [self.scores(self.hidden(image[None]).relu()) for image in images]
        if self.training:
            truths = [item["sem_seg"].to(logits[0].device)[None] for item in batch]
            return {"loss": sum(map(F.cross_entropy, logits, truths))}
        sizes = [(item["height"], item["width"]) for item in batch]
        return [{"sem_seg": resized[0]} for resized in map(F.interpolate, logits, sizes)]


def test_a_family_from_outside_trains_and_scores(panet, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_FAMILIES", dict(families._FAMILIES))
    for key in ("MODEL.TOY.NUM_CLASSES", "MODEL.TOY.WIDTH"):
        monkeypatch.setitem(keys.DEFAULTS, key, None)  # So that they leave with the test.
    panet_d2.add_keys("MODEL.TOY", {"NUM_CLASSES": 1, "WIDTH": 4})
    family = panet_d2.Family("toy", "MODEL.TOY.NUM_CLASSES", semantic=True)
    panet_d2.register_family("PixelColours", family)
    (tmp_path / "toy.yaml").write_text(
        """
        MODEL: {META_ARCHITECTURE: PixelColours, TOY: {WIDTH: 32}, BACKBONE: {NAME: ""}}
        INPUT: {MIN_SIZE_TRAIN: [96], MIN_SIZE_TEST: 96}
        DATALOADER: {NUM_WORKERS: 0}
        SOLVER: {OPTIMIZER: AdamW, BASE_LR: 0.05, IMS_PER_BATCH: 2, MAX_ITER: 60,
                 WARMUP_ITERS: 0, STEPS: []}
        """
    )
    run = tmp_path / "run"
    scores = panet_d2.train(shapes, shapes, config=tmp_path / "toy.yaml", output=run)["scores"]
    assert scores["sem_seg"]["mIoU"] > 40  # Calling every pixel background gives under 25.
    assert json.loads(panet("eval", run, "--json").out)["sem_seg"] == pytest.approx(
        scores["sem_seg"]
    )
    assert panet("predict", run, shapes, "--output", tmp_path / "out").status == 0
    assert "cannot be exported" in panet("export", run, "--output", tmp_path / "toy.pt").err


@pytest.mark.parametrize(
    ("verb", "option", "key", "other"),
    [
        ("predict", ["--tile", 64], "TEST.TILE.SIZE", 96),
        ("predict", ["--threshold", 0.5], "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.1),
        ("eval", ["--tile", 64], "TEST.TILE.SIZE", 96),
        ("eval", ["--tta"], "TEST.AUG.ENABLED", False),
        ("eval", ["--voc"], "TEST.VOC_MAP", False),
    ],
)
def test_an_option_and_its_key_must_agree(
    panet, trained, shapes, tmp_path, verb, option, key, other
):
    inputs = [shapes / "0001.jpg"] if verb == "predict" else ["--data", shapes]
    words = [verb, trained, *inputs, "--output", tmp_path / "out", *option, key]
    assert f"{key} is given both" in panet(*words, other).err
    assert panet(*words, option[1] if option[1:] else True).status == 0
