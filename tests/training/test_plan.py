"""What the user set wins or is refused, wherever they set it."""

import pickle

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL_VIT, TINY, child_config, edit_coco, pairs

import panet_d2
from panet_d2 import Predictor, load_config
from panet_d2.config import dump_config, find_config
from panet_d2.plan.resolve import Request, resolve

SMALL = {key: value for key, value in TINY.items() if key.startswith("MODEL.")}
LAZY = ROOT / "configs/lazy/panet_R_50_1x.py"


@pytest.fixture(params=["command line", "YAML", "Python"])
def planned(request, shapes, tmp_path):
    """The config that results from the same settings, given in each of the three ways."""

    def plan(settings, base="quick/panet"):
        config, given = base, {"DATASETS.TRAIN": shapes}
        if request.param == "YAML":
            config = tmp_path / "mine.yaml"
            config.write_text(child_config(settings, base))
        elif request.param == "Python":
            config = load_config(base)
            config.merge_from_list([word for pair in settings.items() for word in pair])
        else:
            given |= settings
        return resolve(Request(config, given)).cfg

    return plan


def test_a_batch_rescales_what_the_user_left_alone(planned):
    cfg = planned(SMALL | {"SOLVER.IMS_PER_BATCH": 8})
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER) == (0.002, 100) and cfg.is_frozen()
    cfg = planned(SMALL | {"SOLVER.IMS_PER_BATCH": 8, "SOLVER.BASE_LR": 0.001})
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER) == (0.001, 100)


def test_the_user_outranks_the_checkpoint_and_that_the_shipped_config(planned, trained):
    # The second of these is also detectron2's default and the checkpoint's value.
    settings = {"MODEL.ANCHOR_GENERATOR.SIZES": [[9]], "MODEL.FPN.FUSE_TYPE": "sum"}
    cfg = planned(settings | {"MODEL.WEIGHTS": str(trained)})
    assert all(cfg.value(key) == value and cfg.is_users(key) for key, value in settings.items())
    assert cfg.MODEL.FPN.OUT_CHANNELS == 32
    assert cfg.origin("MODEL.FPN.OUT_CHANNELS").label == "To suit the weights"


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        ("quick/panet", {"MODEL.ROI_HEADS.NUM_CLASSES": 2}, "the data has 3 classes"),
        ("quick/rcnn", {"SOLVER.EMA_DECAY": 0.9}, "SOLVER.EMA_DECAY must be 0.0, and you set"),
        ("quick/rcnn", {"TEST.EVAL_PERIOD": 5}, "TEST.EVAL_PERIOD must be 0, and you set"),
    ],
)
def test_what_cannot_be_honoured_is_refused(base, settings, message, planned):
    with pytest.raises(ValueError, match=message):
        planned(SMALL | settings, base)


def test_the_stock_key_freezes_a_timm_backbone(planned, tmp_path):
    settings = SMALL_VIT | {"MODEL.BACKBONE.FREEZE_AT": 0}
    assert planned(settings, "auto/panet").MODEL.TIMM.FREEZE_AT == 0


def test_a_yaml_files_own_holdout_and_spare_outputs_stay(panet, shapes, tmp_path):
    settings = TINY | {"DATASETS.HOLDOUT": 0.5, "MODEL.ROI_HEADS.NUM_CLASSES": 4}
    (tmp_path / "mine.yaml").write_text(child_config(settings))
    done = panet(
        "train", "--data", shapes, "--config", tmp_path / "mine.yaml", "--output", tmp_path / "run"
    )
    assert "2 images are held out" in done.err and done.status == 0
    assert Predictor(tmp_path / "run").classes == ["disc", "square", "triangle", "unused 3"]


def test_a_dump_has_not_chosen_its_defaults(shapes, tmp_path):
    cfg = load_config("quick/panet", {k: v for k, v in SMALL.items() if "NUM_CLASSES" not in k})
    for text in (dump_config(cfg), cfg.dump()):
        (tmp_path / "dump.yaml").write_text(text)
        plan = panet_d2.train(shapes, config=tmp_path / "dump.yaml", dry_run=True)
        assert (len(plan["classes"]), plan["validation_images"]) == (3, 1)


def test_origins_outlast_copies_and_see_changes_in_place():
    cfg = pickle.loads(pickle.dumps(load_config("quick/panet").clone()))
    assert cfg.origin("MODEL.ANCHOR_GENERATOR.SIZES").label == "quick/panet.yaml"
    cfg.MODEL.ANCHOR_GENERATOR.SIZES[0] = [12]
    cfg.SOLVER.MAX_ITER = cfg.SOLVER.MAX_ITER
    assert cfg.users_keys() == ["MODEL.ANCHOR_GENERATOR.SIZES", "SOLVER.MAX_ITER"]


def test_a_dry_run_prints_each_source_and_writes_nothing(panet, shapes, config_file, tmp_path):
    words = ["--data", shapes, "--config", config_file, "--output", tmp_path / "run", "--dry-run"]
    done = panet("train", *words, "SOLVER.MAX_ITER", 7, "MODEL.SOLO.NUM_CONVS", 2)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in done.out.splitlines() if line}
    assert rows["SOLVER.MAX_ITER"] == "7 Your settings"
    assert rows["SOLVER.BASE_LR"] == f"0.003 {config_file}"
    assert rows["SOLVER.OPTIMIZER"] == "AdamW custom/panet_R_50.yaml"
    assert rows["MODEL.ROI_HEADS.NUM_CLASSES"] == "3 From the data"
    assert "MODEL.SOLO.NUM_CONVS" in done.err.partition("no part that these settings apply to")[2]
    assert "MODEL.FPN" not in done.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "setting",
    [
        "MODEL.PANET.POOLING.FUSION=sum",
        "SOLVER.OPTIMIZER=AdamW",
        "SOLVER.WARMUP_ITERS=5",
        "INPUT.MIN_SIZE_TRAIN=64",
        "train.max_itr=5",
        "dataloader.train.sampler=1",
    ],
)
def test_a_lazy_config_refuses_what_it_would_ignore(setting):
    with pytest.raises(ValueError, match=f"{setting.partition('=')[0]} would have no effect"):
        load_config(LAZY, [setting])


def test_a_lazy_configs_settings_reach_a_loaded_model(tmp_path):
    narrow = ["model.roi_heads.box_head.fc_dims=[8]", "model.roi_heads.num_classes=2"]
    model = panet_d2.PANetTrainer.build_model(load_config(LAZY, narrow))
    torch.save({"model": model.state_dict()}, tmp_path / "model.pth")
    settings = [*narrow, "model.proposal_generator.nms_thresh=0.25"]
    predictor = Predictor(tmp_path / "model.pth", settings, cfg=load_config(LAZY))
    assert predictor.model.proposal_generator.nms_thresh == 0.25 and len(predictor.classes) == 2


def test_a_users_file_among_the_shipped_ones_is_the_users(monkeypatch):
    monkeypatch.setattr("panet_d2.config.loading._shipped_files", lambda: ["quick/panet.yaml"])
    cfg = load_config(find_config("quick/mask_rcnn"))
    assert cfg.is_users("MODEL.BACKBONE.NAME") and not cfg.is_users("SOLVER.MAX_ITER")


def test_an_option_and_a_setting_may_not_disagree(panet, shapes, tmp_path):
    done = panet("train", "--data", shapes, "--output", tmp_path, *pairs({"OUTPUT_DIR": "other"}))
    assert done.status == 2 and "OUTPUT_DIR is given both" in done.err


def test_a_chosen_default_stays_chosen_in_the_runs_own_config(data, tmp_path):
    """Resuming and ``panet compare`` both go through that file."""
    edit_coco(data, lambda content: content["categories"][0].update(name="left_hand"))
    chosen = {"INPUT.RANDOM_FLIP": "horizontal", "MODEL.ROI_HEADS.NUM_CLASSES": 80}
    first = resolve(Request("quick/panet", SMALL | chosen | {"DATASETS.TRAIN": data}))
    (tmp_path / "config.yaml").write_text(dump_config(first.cfg))
    again = resolve(Request(tmp_path / "config.yaml"))
    assert {key: again.cfg.value(key) for key in chosen} == chosen


def test_a_key_that_another_one_switches_off_is_named(planned, caplog):
    planned(SMALL | {"SOLVER.NESTEROV": True, "INPUT.CROP.SIZE": [0.5, 0.5]})
    assert [message for message in caplog.messages if "no effect" in message] == [
        "INPUT.CROP.SIZE has no effect, since INPUT.CROP.ENABLED is False",
        "SOLVER.NESTEROV has no effect, since SOLVER.OPTIMIZER is AdamW",
    ]


def test_settings_as_a_notebook_gives_them():
    cfg = load_config("quick/panet", {"SOLVER": {"BASE_LR": np.float64(0.5), "MAX_ITER": 1e3}})
    assert repr((cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER)) == "(0.5, 1000)"
    assert load_config("quick/panet", "SOLVER.MAX_ITER 7 DATASETS.TEST None").DATASETS.TEST == ()
    with pytest.raises(ValueError, match=r"SOLVER\.BASE_LR takes a value like"):
        load_config("quick/panet", {"SOLVER.BASE_LR": None})


def test_a_lazy_config_takes_epochs_and_refuses_a_wrong_value_from_python(shapes):
    cfg = load_config(LAZY, ["MODEL.WEIGHTS=", "model.backbone.bottom_up.stages.norm=GN"])
    request = Request(cfg, {"DATASETS.TRAIN": shapes, "DATASETS.TEST": shapes}, epochs=8)
    assert resolve(request).cfg.SOLVER.MAX_ITER == 2
    cfg.SOLVER.OPTIMIZER = "AdamW"
    with pytest.raises(ValueError, match=r"SOLVER\.OPTIMIZER would have no effect"):
        resolve(request)
    with pytest.raises(ValueError, match="nrom"):
        panet_d2.PANetTrainer.build_model(load_config(LAZY, ["model.backbone.nrom=GN"]))


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("train.clip_grad = 0.1", "train.clip_grad"),
        ("dataloader.test.mapper.augmentations = [dict(shape=9)]", "mapper.augmentations"),
    ],
)
def test_a_lazy_file_is_refused_for_what_would_be_ignored(line, place, tmp_path):
    (tmp_path / "mine.py").write_text(f"{LAZY.read_text()}\n{line}")
    with pytest.raises(ValueError, match=f"{place} would have no effect"):
        load_config(tmp_path / "mine.py")
