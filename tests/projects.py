"""The parts of a stock detectron2 project, for the tests of ``PANetTrainer``."""

import json
import os

import numpy as np
import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
)
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator
from detectron2.modeling import GeneralizedRCNNWithTTA
from helpers import DEVICE, TINY, pairs

STOCK = {key: value for key, value in TINY.items() if "PANET" not in key and value != ""}
STOCK |= {"DATALOADER.NUM_WORKERS": 0, "SOLVER.IMS_PER_BATCH": 2, "MODEL.DEVICE": DEVICE}
STOCK |= {"INPUT.MASK_FORMAT": "bitmask", "SOLVER.CHECKPOINT_PERIOD": 2, "TEST.EVAL_PERIOD": 2}


@pytest.fixture(autouse=True)
def mine(data):
    """The data, registered as a project does it."""
    register_coco_instances("mine", {}, str(data / "annotations.json"), str(data))
    yield
    DatasetCatalog.remove("mine")
    MetadataCatalog.remove("mine")


def project(folder, settings=None, add_keys=lambda cfg: None):
    """A stock Mask R-CNN's config, which has none of this package's keys."""
    cfg = get_cfg()
    add_keys(cfg)
    zoo = model_zoo.get_config_file("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
    cfg.merge_from_file(zoo)
    cfg.merge_from_list(pairs(STOCK | {"OUTPUT_DIR": folder} | (settings or {})))
    cfg.MODEL.WEIGHTS, cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = "", ("mine",), ("mine",)
    cfg.SOLVER.STEPS = (3,)
    folder.mkdir(exist_ok=True)
    cfg.freeze()
    return cfg


def run(kind, cfg, resume=False):
    torch.manual_seed(0)
    np.random.seed(0)
    trainer = kind(cfg)
    trainer.resume_or_load(resume)
    trainer.train()
    return trainer


def rows(cfg):
    with open(os.path.join(cfg.OUTPUT_DIR, "metrics.json")) as file:
        return [json.loads(line) for line in file]


class Counter(DatasetEvaluator):
    def reset(self):
        self.images = 0

    def process(self, inputs, outputs):
        self.images += sum(item.get("marked", False) for item in inputs)

    def evaluate(self):
        return {"mine": {"images": np.float64(self.images)}}


class Evaluating:
    """The shape of the trainer in detectron2's tools/train_net.py."""

    @classmethod
    def build_evaluator(cls, cfg, name, folder="inference"):
        return COCOEvaluator(name, output_dir=os.path.join(cfg.OUTPUT_DIR, folder))

    @classmethod
    def test_with_tta(cls, cfg, model):
        found = cls.test(
            cfg, GeneralizedRCNNWithTTA(cfg, model), cls.build_evaluator(cfg, "mine", "tta")
        )
        return {f"{task}_TTA": scores for task, scores in found.items()}
