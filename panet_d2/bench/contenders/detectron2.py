"""A detectron2 model of any family, from image files to results or to a training step."""

from operator import attrgetter
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data.detection_utils import read_image as stock_read_image
from detectron2.evaluation.coco_evaluation import instances_to_coco_json

from ...data.images import read_image
from ...data.inputs import Input, read_frames
from ...data.mapper import RecordMapper
from ...fast.precision import autocast
from ...inference.build import build_model
from ...inference.detections import detect, model_input
from ...inference.pipeline import Pipeline
from ...modeling.families import family_of
from ...training.optimizer import build_optimizer
from ...training.step import TrainingStep
from ...weights.checkpoint import read_checkpoint
from ...weights.load import load_exactly
from ..contender import IDLE_RATE, Contender, keep_in_range
from ..fixed_work import fix_work
from ..references import use_direct_form
from ..workload import Case

__all__ = ["Detectron2"]


class Detectron2(Contender):
    def __init__(self, cfg: CfgNode, weights: str, case: Case) -> None:
        super().__init__(cfg.MODEL.DEVICE, case)
        cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST = case.size
        cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN = case.size[:1] * 2, case.size[1]
        cfg.INPUT.RANDOM_FLIP, cfg.INPUT.CROP.ENABLED = "none", False
        cfg.INPUT.LARGE_SCALE_JITTER.ENABLED = False
        cfg.SOLVER.BASE_LR, cfg.SOLVER.ACCUMULATION_STEPS = IDLE_RATE, 1
        self.cfg, self.fast = cfg, cfg.SPEED.ACCELERATE
        model: Any = build_model(cfg).train(case.training)
        self.model = model if self.fast else use_direct_form(model)
        if weights:
            load_exactly(model, read_checkpoint(weights))
        else:
            keep_in_range(model, cfg.MODEL.PIXEL_STD[0] / 58)
        self.stock = not self.fast and cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
        self.mapper = (DatasetMapper if self.stock else RecordMapper)(cfg, is_train=True)
        fix_work(model, self)
        if case.training:
            self.step = TrainingStep(cfg, model, build_optimizer(cfg, model))
            self.step.optimizer.register_step_pre_hook(lambda *_: self.clock.lap("backward"))

    def train(self) -> None:
        count, batch = attrgetter(family_of(self.cfg).classes_key)(self.cfg), []
        for record in self.records:
            objects = [
                {**a, "category_id": a["category_id"] % count} for a in record["annotations"]
            ]
            if any(isinstance(a.get("segmentation"), dict) and not a["iscrowd"] for a in objects):
                self.mapper.instance_mask_format = "bitmask"
            batch.append(self.mapper({**record, "annotations": objects}))
        self.clock.lap("read")
        self.step(batch, 0)

    def infer(self) -> None:
        paths = [record["file_name"] for record in self.records]
        images = [
            read_image(path) if self.fast else stock_read_image(path, "BGR") for path in paths
        ]
        inputs = [model_input(self.cfg, image, for_run_model=self.fast) for image in images]
        self.clock.lap("read")
        if not self.stock:
            detect(self.model, self.cfg, inputs)
            return
        with autocast(self.cfg, training=False):
            for output in self.model(inputs):
                instances_to_coco_json(output["instances"].to("cpu"), 0)

    def infer_folder(self) -> None:
        if not self.fast:
            return super().infer_folder()
        pipeline = Pipeline(self.model, self.cfg)
        files = [Input(Path(record["file_name"])) for record in self.records]
        for result in pipeline.run(read_frames(files, threads=pipeline.threads)):
            if result.frame.error:
                raise result.frame.error
