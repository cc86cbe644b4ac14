"""What detectron2 projects and notebooks commonly do, with ``PANetTrainer`` as their base."""

import gc
import json
import signal
import weakref

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetMapper, build_detection_test_loader, build_detection_train_loader
from detectron2.engine import DefaultTrainer, HookBase, SimpleTrainer, default_setup, hooks
from detectron2.modeling import build_model
from projects import Counter, Evaluating, mine, project, rows, run  # noqa: F401

from panet_d2 import PANetTrainer, Predictor
from panet_d2.training import loop

SCORES = "roi_heads.box_predictor.cls_score.weight"


def editable(folder, settings=None):
    cfg = project(folder, {"SOLVER.MAX_ITER": 2, "TEST.EVAL_PERIOD": 0} | (settings or {}))
    cfg.defrost()
    cfg.SOLVER.STEPS = ()
    return cfg


def checkpoints(folder):
    return sorted(path.stem.removeprefix("model_") for path in folder.glob("model_*"))


class Counting(PANetTrainer):
    @classmethod
    def build_evaluator(cls, cfg, name):
        return Counter()


def test_a_stock_checkpoint_of_80_outputs_is_not_taken_for_cocos(tmp_path):
    """Many projects leave NUM_CLASSES alone, and score a model after resume_or_load(False)."""
    cfg = editable(tmp_path, {"MODEL.ROI_HEADS.NUM_CLASSES": 80})
    stock = build_model(cfg)
    torch.nn.init.normal_(stock.get_parameter(SCORES))
    DetectionCheckpointer(stock, str(tmp_path)).save("model_final")
    cfg.MODEL.WEIGHTS = str(tmp_path / "model_final.pth")
    trainer = PANetTrainer(cfg)
    read = weakref.ref(trainer.plan.start.checkpoint)
    trainer.resume_or_load(resume=False)
    assert torch.equal(trainer.model.get_parameter(SCORES), stock.get_parameter(SCORES))
    gc.collect()
    assert read() is None  # Its tensors are not held for the whole run.


def test_loosely_typed_values_give_a_run_that_opens_and_resumes(tmp_path):
    cfg = editable(tmp_path)
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, cfg.MODEL.WEIGHTS = "mine", (), None
    cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.CHECKPOINT_PERIOD, cfg.MODEL.MASK_ON = 0.5, 4 / 2, 1
    cfg.INPUT.MIN_SIZE_TEST, cfg.MODEL.PIXEL_MEAN = (96,), list(np.full(3, 99, np.float32))
    cfg.MODEL.MY_PARTS = [torch.nn.ReLU()]
    run(PANetTrainer, cfg)
    assert Predictor(tmp_path).cfg.MODEL.PIXEL_MEAN == [99, 99, 99]
    cfg.SOLVER.MAX_ITER = 3
    assert run(PANetTrainer, cfg, resume=True).start_iter == 2


def test_validations_add_no_checkpoints_and_come_after_one(tmp_path):
    class Trainer(Counting):
        @classmethod
        def test(cls, cfg, model):
            seen.append(checkpoints(tmp_path))
            return {}

    seen = []
    run(Trainer, editable(tmp_path, {"TEST.EVAL_PERIOD": 1, "SOLVER.CHECKPOINT_PERIOD": 99}))
    assert seen == [[], ["final"]]


class ValidationLoss(HookBase):
    """Keeps the weights of the first step as the best, in one of the two usual ways."""

    def __init__(self, cfg, by_checkpointer):
        self.loader = build_detection_test_loader(cfg, "mine", mapper=DatasetMapper(cfg, True))
        self.folder, self.by_checkpointer = cfg.OUTPUT_DIR, by_checkpointer

    def after_step(self):
        with torch.no_grad():
            loss = sum(self.trainer.model(next(iter(self.loader))).values())
        self.trainer.storage.put_scalar("my_loss", float(loss))
        if self.trainer.iter == 0 and self.by_checkpointer:
            self.trainer.checkpointer.save("model_best", mine=True)
        elif self.trainer.iter == 0:
            torch.save({"mine": True}, f"{self.folder}/model_best.pth")


@pytest.mark.parametrize("by_checkpointer", [True, False])
def test_a_projects_own_best_model_and_results_stay(by_checkpointer, tmp_path):
    class Trainer(PANetTrainer):
        def build_hooks(self):
            listed = super().build_hooks()
            listed.insert(-1, ValidationLoss(self.cfg, by_checkpointer))
            return listed

    cfg = editable(tmp_path, {"TEST.EVAL_PERIOD": 1})
    (tmp_path / "results.json").write_text("mine")
    with pytest.MonkeyPatch.context() as patch:  # Each validation is better than the last.
        scores = ({"bbox": {"AP": float(ap)}} for ap in range(1, 9))
        patch.setattr(loop, "score_sets", lambda *_: (next(scores), []))
        run(Trainer, cfg)
    assert "mine" in torch.load(tmp_path / "model_best.pth") and "my_loss" in rows(cfg)[-1]
    assert (tmp_path / "results.json").read_text() == "mine"


def test_stock_hooks_and_a_checkpointer_of_its_own(tmp_path):
    """The way of projects that are older than the trainer's own ``state_dict``."""

    class Trainer(Evaluating, PANetTrainer):
        def build_hooks(self):
            folder = self.cfg.OUTPUT_DIR
            self.checkpointer = DetectionCheckpointer(self.model, folder, optimizer=self.optimizer)
            return DefaultTrainer.build_hooks(self)

        def resume_or_load(self, resume=True):
            found = self.checkpointer.resume_or_load(self.cfg.MODEL.WEIGHTS, resume=resume)
            self.start_iter = found.get("iteration", -1) + 1

    cfg = editable(tmp_path, {"TEST.EXPECTED_RESULTS": [["bbox", "AP", 50, 50]]})
    run(Trainer, cfg)
    cfg.SOLVER.MAX_ITER = 3
    trainer = Trainer(cfg)
    trainer.resume_or_load()
    assert "bbox" in trainer.train() and trainer.start_iter == 2


def test_an_interrupted_cell_goes_on_and_keeps_its_history(tmp_path, monkeypatch):
    class Interrupt(HookBase):
        def after_step(self):
            steps.append(self.trainer.iter)
            if len(steps) == 2:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(loop, "_HISTORY", 1)
    cfg, steps = editable(tmp_path, {"SOLVER.MAX_ITER": 4}), []
    cfg.DATASETS.TEST = ()
    trainer = PANetTrainer(cfg)
    trainer.register_hooks([Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()
    assert steps == [0, 1, 2, 3] and len(trainer.storage.history("total_loss").values()) == 2

    with pytest.raises(ValueError, match=r"Call resume_or_load\(resume=True\)"):
        PANetTrainer(cfg).train()
    for path in tmp_path.glob("model_*"):  # It leaves last_checkpoint, which now names nothing.
        path.unlink()
    cfg.SOLVER.MAX_ITER = 1
    assert run(PANetTrainer, cfg).steps_done == 1


class Attention(torch.nn.Conv2d):
    pass


def test_a_projects_own_layers_and_weights(tmp_path):
    class Trainer(PANetTrainer):
        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            model.backbone.bottom_up.attention = Attention(1, 1, 1)
            torch.nn.init.constant_(model.get_parameter(SCORES), 0.5)
            return model

    cfg = editable(tmp_path, {"SOLVER.MAX_ITER": 1})
    stock = build_model(cfg)
    torch.save({"model": stock.state_dict()}, tmp_path / "start.pth")
    cfg.MODEL.WEIGHTS, cfg.DATASETS.TEST = str(tmp_path / "start.pth"), ()
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    assert torch.equal(trainer.model.get_parameter(SCORES), stock.get_parameter(SCORES))
    trainer = Trainer(cfg)
    trainer.train()
    assert trainer.model.get_parameter(SCORES).min() > 0.4


def test_a_validation_that_nobody_asked_for_does_not_end_the_run(tmp_path):
    """With a fourth channel that only the project's own mapper supplies."""

    def with_depth(record):
        item = stock_mapper(record)
        return item | {"image": torch.cat([item["image"], item["image"][:1]])}

    class Trainer(PANetTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg, mapper=with_depth)

    cfg = editable(tmp_path, {"TEST.EVAL_PERIOD": 1})
    cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = [99.0] * 4, [50.0] * 4
    stock_mapper = DatasetMapper(cfg, True)
    assert run(Trainer, cfg).steps_done == 2


def test_default_setup_and_our_loader_through_super(tmp_path, monkeypatch):
    class Trainer(Counting):
        @classmethod
        def build_train_loader(cls, cfg):
            return super().build_train_loader(cfg)

    monkeypatch.setattr("detectron2.engine.defaults.setup_logger", lambda *_, **__: loop.logger)
    monkeypatch.setattr("detectron2.engine.defaults.collect_env_info", str)
    cfg = editable(tmp_path)
    default_setup(cfg, None)
    trainer = run(Trainer, cfg)
    assert (tmp_path / "config.yaml").read_text() == cfg.dump()
    assert json.loads((tmp_path / "results.json").read_text()) == {"mine": {"images": 0}}
    assert trainer.data_loader.cfg.SEED != Trainer.build_train_loader(cfg).cfg.SEED


def test_what_cannot_work_is_refused(shapes, tmp_path):
    class Trainer(PANetTrainer):
        def __init__(self, cfg):
            super(DefaultTrainer, self).__init__()
            self.register_hooks(self.build_hooks())

    cfg = editable(tmp_path)
    with pytest.raises(TypeError, match=r"Trainer.__init__ must call super\(\).__init__\(cfg\)"):
        Trainer(cfg)
    cfg.DATASETS.TEST, cfg.DATASETS.HOLDOUT = (), 0.5
    with pytest.raises(ValueError, match=r"nothing would score DATASETS\.HOLDOUT"):
        Counting(cfg)


def test_an_evaluator_is_found_in_a_later_base_class():
    stock = type("Stock", (Evaluating, DefaultTrainer), {})
    assert type("Both", (PANetTrainer, stock), {}).overrides("build_evaluator")


def test_a_backbone_without_its_last_stage_takes_the_whole_ones_weights(tmp_path):
    cfg = editable(tmp_path, {"MODEL.BACKBONE.NAME": "build_resnet_backbone"})
    cfg.MODEL.RPN.IN_FEATURES = cfg.MODEL.ROI_HEADS.IN_FEATURES = ["res4"]
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[32]]
    whole = build_model(cfg).backbone.state_dict()
    torch.save({"model": whole, "matching_heuristics": True}, tmp_path / "start.pth")
    cfg.MODEL.RESNETS.OUT_FEATURES, cfg.MODEL.WEIGHTS = ["res4"], str(tmp_path / "start.pth")
    trainer = PANetTrainer(cfg)
    trainer.resume_or_load(resume=False)
    assert torch.equal(trainer.model.backbone.stem.conv1.weight, whole["stem.conv1.weight"])


def test_an_inner_trainer_and_a_rate_of_its_own_resume(tmp_path):
    class Plateau(HookBase):
        def after_step(self):
            self.trainer.scheduler.step(1.0)

    class Trainer(PANetTrainer):
        def __init__(self, cfg):
            super().__init__(cfg)
            optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)
            self._trainer = SimpleTrainer(self.model, self.data_loader, optimizer)
            self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

        def build_hooks(self):
            listed = super().build_hooks()
            return [Plateau() if isinstance(hook, hooks.LRScheduler) else hook for hook in listed]

    cfg = editable(tmp_path)
    cfg.DATASETS.TEST = ()
    first, again = run(Trainer, cfg), Trainer(cfg)
    again.resume_or_load()
    assert again.optimizer.param_groups[0]["lr"] == pytest.approx(1e-5)
    ours, theirs = (t.optimizer.state[t.model.get_parameter(SCORES)] for t in (first, again))
    assert torch.equal(ours["momentum_buffer"], theirs["momentum_buffer"])


def test_scoring_by_hand_has_the_precision_of_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "panet_d2.training.trainer.score_sets", lambda _, card, sets: [card.cfg.SPEED.PRECISION]
    )
    assert PANetTrainer.test(editable(tmp_path), None) == "float32"


def test_no_further_evaluation_follows_one_that_failed(tmp_path):
    """With several processes, the one that failed would wait in it for ever."""
    faulty = {"test": classmethod(lambda *_: {}["bbox"])}
    trainer, later = type("Trainer", (PANetTrainer,), faulty)(editable(tmp_path)), []
    trainer.register_hooks([hooks.EvalHook(0, lambda: later.append("TTA"))])
    with pytest.raises(KeyError, match="bbox"):
        trainer.train()
    assert (later, checkpoints(tmp_path)) == ([], ["final"])
