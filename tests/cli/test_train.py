"""What stock detectron2 gets wrong, through both ``panet train`` and ``train_net.py``."""

import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from helpers import TINY, edit_coco, pairs, recipe_for, tiny_config
from PIL import Image

from panet_d2 import PANetTrainer, load_config, read_dataset
from panet_d2.masks.rle import from_label_map
from panet_d2.plan.schedule import follow_batch
from panet_d2.training import step
from panet_d2.training.optimizer import build_optimizer
from panet_d2.training.run_folder import RunFolder
from panet_d2.weights.checkpoint import read_checkpoint

ONE_STEP = {"SOLVER.MAX_ITER": 1, "MODEL.DEVICE": "cpu"}


def final(folder):
    return read_checkpoint(folder / "model_final.pth")


def test_it_learns_and_leaves_a_whole_run(trained):
    scores = json.loads((trained / "results.json").read_text())
    assert scores["segm"]["AP50"] > 90 and scores["bbox"]["AP50"] > 90
    names = {path.name.split(".tfevents")[0] for path in trained.iterdir()}
    assert {
        "config.yaml",
        "log.txt",
        "curves.png",
        "events.out",
        "model_best.pth",
        "model_final.pth",
    } <= names
    assert {"validation_loss", "segm/AP-disc", "total_loss", "lr"} <= set(
        RunFolder(trained).metrics()[-1]
    )
    assert "PAFPN" in (trained / "log.txt").read_text()


def test_classes_and_mask_format_come_from_the_data(train, shapes):
    done = train(
        shapes,
        {
            "INPUT.MASK_FORMAT": "polygon",
            "INPUT.CROP.ENABLED": True,
        },
    )
    card = final(train.folder).card
    assert done.status == 0 and "detectron2" not in done.err
    assert (card.cfg.MODEL.ROI_HEADS.NUM_CLASSES, card.classes) == (
        3,
        ["disc", "square", "triangle"],
    )


def test_a_messy_export_trains_to_the_weights_of_a_clean_one(train, shapes, data):
    def mess(content):
        for number, annotation in enumerate(content["annotations"]):
            annotation.update(
                id=number,
                iscrowd=1,
                bbox=[0.1, 0.2, 0.3, 0.4],
                image_id=str(annotation["image_id"]),
            )

    train(shapes, ONE_STEP)
    clean = final(train.folder).weights
    shutil.rmtree(train.folder)
    exif = Image.Exif()
    exif[274] = 6
    for path in data.glob("*.jpg"):
        Image.open(path).convert("RGBA").save(path, "PNG", exif=exif)
    assert train(edit_coco(data, mess), ONE_STEP).status == 0
    torch.testing.assert_close(final(train.folder).weights, clean, atol=0, rtol=0)


def test_validation_classes_are_matched_by_name(train, trained, shapes, data):
    def renumber(content):
        for entry, key in [
            *((a, "category_id") for a in content["annotations"]),
            *((c, "id") for c in content["categories"]),
        ]:
            entry[key] = 9 - entry[key]

    settings = {
        "MODEL.WEIGHTS": trained / "model_best.pth",
        "SOLVER.MAX_ITER": 1,
        "SOLVER.BASE_LR": 1e-9,
    }
    assert train(shapes, settings, val=edit_coco(data, renumber)).status == 0
    assert json.loads((train.folder / "results.json").read_text())["segm"]["AP50"] > 80


def test_an_image_with_1000_objects_trains_and_raises_the_cap(train, data):
    def crowd(content):
        labels = np.kron(np.arange(32 * 32).reshape(32, 32), np.ones((3, 4), int))
        content["annotations"] = [
            {"image_id": 1, "category_id": 1, "segmentation": m} for _, m in from_label_map(labels)
        ]

    done = train(edit_coco(data, crowd), {"SOLVER.MAX_ITER": 2, "MODEL.RPN.POST_NMS_TOPK_TEST": 30})
    assert done.status == 0 and "TEST.DETECTIONS_PER_IMAGE 1300" in done.err
    assert "Training on 4 images" in done.err  # The three empty ones are kept.
    assert final(train.folder).card.cfg.MODEL.RPN.POST_NMS_TOPK_TEST == 30


@pytest.mark.parametrize("norm", ["SyncBN", "naiveSyncBN"])
def test_synchronised_heads_take_a_batch_with_no_objects(norm, train, data):
    edit_coco(data, lambda c: c.update(annotations=c["annotations"][:1]))
    assert train(data, {"MODEL.ROI_MASK_HEAD.NORM": norm, "SOLVER.AMP.ENABLED": True}).status == 0


def boxes_only(content):
    for annotation in content["annotations"]:
        annotation.update(segmentation=[], bbox=[5, 5, 30, 30])


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (boxes_only, {}, "quick/panet_box"),
        (lambda c: c["images"][1].update(id=1), {}, "Duplicate image ids"),
        (lambda c: c.update(annotations=[]), {}, "no objects"),
        (lambda c: c["categories"][0].update(name="Disc"), {}, "matched by name"),
        (dict, {"MODEL.RESNETS.NORM": "FrozenBN"}, "MODEL.RESNETS.NORM GN"),
        (dict, {"MODEL.WEIGHTS": "nothing.pth"}, "No such checkpoint"),
        (dict, {"SOLVER.ACCUMULATION_STEPS": 3}, "does not divide"),
        (dict, {"MODEL.BACKBONE.NAME": "nope"}, "nope"),
        (dict, {"MODEL.ROI_HEADS.NUM_CLASSES": 2}, "the data has 3 classes"),
        (dict, {"MODEL.META_ARCHITECTURE": "Mine"}, "register_family"),
    ],
)
def test_mistakes_give_one_message_and_no_run(change, settings, message, train, shapes, data):
    done = train(edit_coco(data, change), settings, val=shapes)
    assert done.status == 2 and message in done.err and "Traceback" not in done.err
    assert done.err.count("error:") == 1 and not train.folder.exists()


def test_divergence_and_memory_errors_name_the_setting(train, shapes, monkeypatch):
    done = train(shapes, {"SOLVER.BASE_LR": 1e12, "SOLVER.OPTIMIZER": "SGD", "SOLVER.MAX_ITER": 20})
    assert done.status == 2 and "Lower SOLVER.BASE_LR" in done.err
    assert not list(train.folder.glob("*.pth"))
    monkeypatch.setattr(step.TrainingStep, "__call__", lambda *_: torch.empty(1 << 55))
    assert "SOLVER.ACCUMULATION_STEPS" in train(shapes).err


def test_a_second_run_in_one_folder_is_refused(train, shapes):
    train(shapes, ONE_STEP)
    before = {path: path.read_bytes() for path in train.folder.rglob("*") if path.is_file()}
    done = train(shapes)
    assert done.status == 2 and "--resume" in done.err
    assert before == {path: path.read_bytes() for path in train.folder.rglob("*") if path.is_file()}


def test_early_stopping_and_pruning(train, shapes, monkeypatch):
    scores = iter([5.0, 9.0, 8.0, 7.0])
    monkeypatch.setattr(
        "panet_d2.training.validation.score_detections", lambda *_: {"bbox": {"AP": next(scores)}}
    )
    done = train(shapes, {"SOLVER.MAX_ITER": 50, "TEST.EVAL_PERIOD": 1, "SOLVER.PATIENCE": 2})
    assert "no gain since step 2" in done.err and final(train.folder).training["steps_done"] == 4
    assert sorted(p.name for p in train.folder.glob("*.pth")) == [
        "model_0000002.pth",
        "model_best.pth",
        "model_final.pth",
    ]


def test_the_automatic_recipe_is_saved_for_train_net(panet, script, shapes, tmp_path):
    explicit = {k: v for k, v in TINY.items() if k.startswith("MODEL.")} | {
        "INPUT.MIN_SIZE_TEST": 64
    }
    done = panet(
        "train",
        "--data",
        shapes,
        "--output",
        tmp_path / "a",
        "--epochs",
        4,
        "MODEL.DEVICE",
        "cpu",
        *pairs(explicit),
    )
    cfg = load_config(tmp_path / "a/config.yaml")
    assert done.status == 0 and "1 images are held out" in done.err
    assert (cfg.SOLVER.MAX_ITER, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST) == (6, 64, 96)
    again = script(
        "--config-file",
        tmp_path / "a/config.yaml",
        "OUTPUT_DIR",
        tmp_path / "b",
        "MODEL.DEVICE",
        "cpu",
    )
    assert again.status == 0
    torch.testing.assert_close(
        final(tmp_path / "a").weights, final(tmp_path / "b").weights, atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("classes", "steps", "on_resnet"),
    [(1, 2000, 1000), (2, 2000, 2000), (3, 3007, 3000), (8, 4000, 3000)],
)
def test_the_schedule_grows_as_classes_get_rarer(classes, steps, on_resnet, data):
    def one_object_an_image(content):
        image, annotation = content["images"][0], content["annotations"][0]
        for number in range(400):
            (data / f"copy{number}.jpg").hardlink_to(data / image["file_name"])
        content["categories"] = [{"id": i + 1, "name": f"class {i}"} for i in range(classes)]
        content["images"] = [{**image, "id": i, "file_name": f"copy{i}.jpg"} for i in range(400)]
        content["annotations"] = [
            {**annotation, "id": i, "image_id": i, "category_id": i % classes + 1}
            for i in range(400)
        ]

    source = edit_coco(data, one_object_an_image)
    settings = {"DATASETS.TRAIN": (str(source),), "MODEL.DEVICE": "cpu"}
    assert steps == recipe_for(settings).SOLVER.MAX_ITER
    settings["MODEL.RESNETS.DEPTH"] = 18
    assert on_resnet == recipe_for(settings).SOLVER.MAX_ITER


def test_a_smaller_batch_rescales_rate_and_schedule():
    cfg = load_config(
        "COCO/panet_R_50_1x", {"SOLVER.IMS_PER_BATCH": 4, "SOLVER.WARMUP_ITERS": 1000}
    )
    follow_batch(cfg)
    solver = cfg.SOLVER
    assert (solver.BASE_LR, solver.MAX_ITER, solver.STEPS, solver.WARMUP_ITERS) == (
        0.005,
        360000,
        (240000, 320000),
        1000,
    )


def test_accumulation_equals_the_whole_batch():
    class Model(torch.nn.Linear):
        def forward(self, batch):
            return {"loss": super().forward(torch.stack(batch)).square().mean()}

    weights, batch = [], list(torch.randn(8, 3))
    for parts in (1, 4):
        cfg = tiny_config(
            {"SOLVER.ACCUMULATION_STEPS": parts, "SOLVER.OPTIMIZER": "SGD", "MODEL.DEVICE": "cpu"}
        )
        torch.manual_seed(0)
        model = Model(3, 2)
        step.TrainingStep(cfg, model, build_optimizer(cfg, model))(batch, 0)
        weights.append(model.weight)
    torch.testing.assert_close(*weights, atol=1e-7, rtol=0)


def test_a_registered_name_trains_from_python(shapes, tmp_path):
    dataset = read_dataset(shapes)
    DatasetCatalog.register("shapes_by_name", lambda: dataset.records)
    MetadataCatalog.get("shapes_by_name").thing_classes = dataset.classes
    names = {"DATASETS.TRAIN": "shapes_by_name", "DATASETS.TEST": "shapes_by_name"}
    extras = {
        "OUTPUT_DIR": tmp_path,
        "TEST.PRECISE_BN.ENABLED": True,
        "TEST.PRECISE_BN.NUM_ITER": 2,
    }
    results = PANetTrainer(
        tiny_config(names | extras | {"DATALOADER.SAMPLER_TRAIN": "RepeatFactorTrainingSampler"})
    ).train()
    assert "AP-disc" in results["segm"]
