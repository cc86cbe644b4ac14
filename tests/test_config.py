import pytest
import torch
from detectron2.config import get_cfg
from helpers import NARROW, ROOT, assert_trains, full_batch, pairs

from panet_d2 import add_panet_config, load_config
from panet_d2.config import dump_config, find_config, flatten, parse_config, shipped_configs
from panet_d2.inference.build import build_model

SUFFIXES = (".yaml", ".py")


def differences(first, second):
    other = dict(flatten(load_config(second)))
    return {key for key, value in flatten(load_config(first)) if other[key] != value}


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_takes_a_step(name):
    cfg = get_cfg()
    add_panet_config(cfg)
    cfg.merge_from_file(str(find_config(name)))  # As a stock script would load it.
    narrow = NARROW | {
        "MODEL.RESNETS.WIDTH_PER_GROUP": 1 if cfg.MODEL.RESNETS.NUM_GROUPS > 1 else 8
    }
    if cfg.MODEL.RESNETS.DEPTH < 50:
        narrow = {key: value for key, value in narrow.items() if "RESNETS" not in key}
    narrow |= {"MODEL.CLASSIC_RCNN.WINDOWS_PER_BATCH": 2, "MODEL.SEM_SEG_HEAD.CONVS_DIM": 64}
    narrow |= {"MODEL.SOLO.CONV_DIM": 32}
    model = build_model(load_config(name, pairs(narrow)))
    if any(cfg.MODEL.RESNETS.DEFORM_ON_PER_STAGE) and not torch.cuda.is_available():
        assert hasattr(model.backbone.bottom_up.res3[0], "conv2_offset")
    else:
        assert_trains(model, full_batch())


@pytest.mark.parametrize(
    "pair", [("quick/panet", "quick/mask_rcnn"), ("COCO/panet_R_50_2x", "COCO/mask_rcnn_R_50_2x")]
)
def test_baselines_differ_in_the_three_parts_alone(pair):
    assert differences(*pair) == {
        "MODEL.BACKBONE.NAME",
        "MODEL.ROI_HEADS.NAME",
        "MODEL.ROI_MASK_HEAD.NAME",
    }


def test_the_list_of_shipped_configs_is_whole():
    folder = ROOT / "configs"
    files = {p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.suffix in SUFFIXES}
    assert files == set((folder / "shipped.txt").read_text().split())


def test_the_ablation_ends_at_the_papers_model():
    assert not differences("COCO/ablation/6_heavier_head", "COCO/panet_R_50_syncbn")


def test_adding_the_keys_twice_keeps_their_values():
    cfg = load_config("quick/panet", ["MODEL.PANET.POOLING.FUSION", "sum"])
    add_panet_config(cfg)
    assert cfg.MODEL.PANET.POOLING.FUSION == "sum"


def test_a_dump_loads_back_the_same():
    cfg = load_config("Mapillary/panet_R_50", ["OUTPUT_DIR", "2024", "DATASETS.TRAIN", "a b/ü"])
    assert parse_config(dump_config(cfg), "dump") == cfg
    assert (cfg.OUTPUT_DIR, cfg.DATASETS.TRAIN) == ("2024", ("a b/ü",))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["SOLVER.BASE_RL", "1"], "did you mean SOLVER.BASE_LR"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER takes"),
        (["SOLVER.MAX_ITER"], "pairs"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        load_config("quick/panet", settings)
