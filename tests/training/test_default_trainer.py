"""One project, on detectron2's ``DefaultTrainer`` and on ``PANetTrainer``."""

from typing import ClassVar

import cv2
import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.data import detection_utils as utils
from detectron2.data import transforms as T
from detectron2.data.samplers import TrainingSampler
from detectron2.engine import DefaultPredictor, DefaultTrainer, HookBase, hooks
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.projects import deeplab, point_rend
from detectron2.utils.events import EventWriter
from helpers import DEVICE, TINY, edit_coco, tiny_config
from projects import Counter, Evaluating, mine, project, rows, run  # noqa: F401

from panet_d2 import PANetTrainer, Predictor, add_panet_config, load_config, read_dataset
from panet_d2.config import find_config
from panet_d2.data.semantic import as_task, label_map

BASES = [DefaultTrainer, PANetTrainer]


class Watcher(HookBase):
    def __init__(self):
        self.seen, self.count = [], 0

    def before_step(self):
        self.count += 1

    def after_step(self):
        latest = self.trainer.storage.latest()
        assert latest["total_loss"][1] == latest["data_time"][1] == self.trainer.iter
        self.seen.append((self.trainer.iter, latest["lr"][0], latest["total_loss"][0]))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Recorder(EventWriter):
    written: ClassVar[list] = []

    def write(self):
        self.written.append("write")

    def close(self):
        self.written.append("close")


def from_arrays(record):
    """A mapper for files that no image reader opens."""
    image = torch.from_numpy(np.load(record["file_name"] + ".npy"))
    size = image.shape[1:]
    targets = utils.annotations_to_instances(record["annotations"], size, mask_format="bitmask")
    return {
        "image": image,
        "instances": targets,
        "height": size[0],
        "width": size[1],
        "marked": True,
    }


def with_everything(base):
    class Trainer(base):
        @classmethod
        def build_train_loader(cls, cfg):
            sampler = TrainingSampler(4, seed=1)
            return build_detection_train_loader(cfg, mapper=from_arrays, sampler=sampler)

        @classmethod
        def build_test_loader(cls, cfg, name):
            return build_detection_test_loader(cfg, name, mapper=from_arrays)

        @classmethod
        def build_evaluator(cls, cfg, name):
            return Counter()

        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.RMSprop(model.parameters(), 1e-6, eps=1.0)

        def build_hooks(self):
            listed = super().build_hooks()
            assert isinstance(listed[-1], hooks.PeriodicWriter)
            self.watcher = Watcher()
            listed.insert(-1, self.watcher)
            listed.insert(-1, hooks.BestCheckpointer(2, self.checkpointer, "mine/images"))
            return listed

        def build_writers(self):
            return [*super().build_writers(), Recorder()]

    return Trainer


@pytest.fixture
def arrays(data):
    for path in data.glob("*.jpg"):
        np.save(f"{path}.npy", cv2.imread(path).transpose(2, 0, 1).copy())
        path.write_text("no image")


def test_a_project_with_every_override_runs_alike_on_both(arrays, tmp_path):
    outcomes = []
    for base in BASES:
        Recorder.written.clear()
        cfg = project(tmp_path / base.__name__, {"MODEL.ROI_HEADS.NUM_CLASSES": 80})
        before = cfg.dump()
        trainer = run(with_everything(base), cfg)
        assert trainer.cfg is cfg and cfg.dump() == before
        files = sorted(path.name for path in (tmp_path / base.__name__).glob("model_*"))
        best = torch.load(tmp_path / base.__name__ / "model_best.pth")["iteration"]
        scores = [row["mine/images"] for row in rows(cfg) if "mine/images" in row]
        same = {*files} - {"model_0000003.pth"}, best, scores[-1], [*Recorder.written], trainer.iter
        outcomes.append((same, trainer.watcher.seen, trainer.model.state_dict()))
    (stock, stock_steps, stock_weights), (ours, steps, weights) = outcomes
    assert ours == stock and ours[:3] == (
        {"model_0000001.pth", "model_best.pth", "model_final.pth"},
        1,
        4,
    )
    if DEVICE == "cpu":  # The same batches, the same regions and the same updates.
        np.testing.assert_allclose(steps, stock_steps, rtol=1e-2)
        np.testing.assert_allclose(steps[0], stock_steps[0], rtol=1e-4)
        torch.testing.assert_close(weights, stock_weights, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(("first", "second"), [BASES, BASES[:1] * 2, BASES[1:] * 2])
def test_a_run_resumes_with_its_hooks_and_its_rate(first, second, arrays, tmp_path):
    run(with_everything(first), project(tmp_path))
    (tmp_path / "last_checkpoint").write_text("model_0000001.pth")
    (tmp_path / "model_0000003.pth").unlink(missing_ok=True)
    trainer = with_everything(second)(project(tmp_path))
    trainer.resume_or_load(resume=True)
    has_optimizer = first is PANetTrainer or "state_dict" in vars(DefaultTrainer)  # Not on v0.6.
    assert (trainer.start_iter, trainer.watcher.count) == (2, 2)
    assert bool(trainer.optimizer.state) == has_optimizer
    trainer.train()
    assert [step for step, *_ in trainer.watcher.seen] == [2, 3] and trainer.watcher.count == 4
    assert trainer.watcher.seen[-1][1] == pytest.approx(1e-7)


def test_a_stock_runs_momentum_carries_over_and_its_checkpoints_stay(panet, data, tmp_path):
    cfg = project(tmp_path, {"SOLVER.CHECKPOINT_PERIOD": 1})
    stock = run(DefaultTrainer, cfg)
    trainer = PANetTrainer(project(tmp_path, {"SOLVER.MAX_ITER": 5}))
    trainer.resume_or_load()
    for ours, theirs in zip(trainer.model.parameters(), stock.model.parameters(), strict=True):
        assert torch.equal(ours, theirs)
        if "state_dict" in vars(DefaultTrainer):
            torch.testing.assert_close(trainer.optimizer.state[ours], stock.optimizer.state[theirs])
    (tmp_path / "config.yaml").write_text(cfg.dump())
    done = panet("train", "--resume", "--output", tmp_path, "SOLVER.MAX_ITER", 6)
    assert "with 4 of 6 steps done" in done.err and done.status == 0, done.err
    assert len(list(tmp_path.glob("model_000000[0-3].pth"))) == 4


@pytest.mark.parametrize("base", BASES)
def test_the_stock_training_script(base, tmp_path):
    trainer_class = type("Trainer", (Evaluating, base), {})
    cfg = project(tmp_path, {"TEST.AUG.MIN_SIZES": (64,), "TEST.EVAL_PERIOD": 0})
    trainer = trainer_class(cfg)
    trainer.resume_or_load(resume=False)
    trainer.register_hooks([hooks.EvalHook(0, lambda: trainer.test_with_tta(cfg, trainer.model))])
    trainer.train()
    logged = {key: value for key, (value, _) in trainer.storage.latest().items()}
    assert (
        "bbox_TTA/AP" in logged and (tmp_path / "inference/coco_instances_results.json").is_file()
    )
    model = trainer_class.build_model(cfg)
    DetectionCheckpointer(model, save_dir=cfg.OUTPUT_DIR).resume_or_load("", resume=True)
    assert trainer_class.test(cfg, model)["bbox"]["AP"] == pytest.approx(logged["bbox/AP"])


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("images", [4, 5])
def test_expected_results_are_checked(base, images, arrays, tmp_path):
    cfg = project(tmp_path, {"TEST.EXPECTED_RESULTS": [["mine", "images", images, 0.1]]})
    trainer = with_everything(base)(cfg)
    if images == 4:
        assert trainer.train()["mine"]["images"] == 4
    else:
        with pytest.raises(SystemExit):
            trainer.train()


@pytest.mark.parametrize("base", BASES)
def test_pointrend(base, tmp_path):
    class Trainer(Evaluating, base):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg, mapper=None)

    settings = {"MODEL.ROI_MASK_HEAD.NAME": "PointRendMaskHead", "MODEL.POINT_HEAD.NUM_CLASSES": 3}
    settings |= {"MODEL.ROI_MASK_HEAD.POINT_HEAD_ON": True, "MODEL.ROI_MASK_HEAD.FC_DIM": 16}
    settings |= {"MODEL.POINT_HEAD.FC_DIM": 16, "MODEL.POINT_HEAD.SUBDIVISION_STEPS": 3}
    settings |= {"MODEL.ROI_MASK_HEAD.IN_FEATURES": ("p2",), "MODEL.ROI_MASK_HEAD.POOLER_TYPE": ""}
    settings |= {"MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 14}
    cfg = project(tmp_path, settings, point_rend.add_pointrend_config)
    run(Trainer, cfg)
    if base is PANetTrainer:  # Its checkpoints hold the project's keys too.
        assert Predictor(tmp_path).cfg.MODEL.POINT_HEAD.FC_DIM == 16
    assert {"loss_mask_point", "segm/AP"} <= {key for row in rows(cfg) for key in row}


@pytest.mark.parametrize("base", BASES)
def test_deeplab(base, data, tmp_path):
    class Trainer(base):
        @classmethod
        def build_train_loader(cls, cfg):
            mapper = DatasetMapper(cfg, is_train=True, augmentations=[T.Resize(64)])
            return build_detection_train_loader(cfg, mapper=mapper)

        @classmethod
        def build_evaluator(cls, cfg, name):
            return Counter()

        @classmethod
        def build_lr_scheduler(cls, cfg, optimizer):
            return deeplab.build_lr_scheduler(cfg, optimizer)

    records = []
    for record in as_task(read_dataset(data), semantic=True).records:
        cv2.imwrite(labels := f"{record['file_name']}.png", label_map(record, 255, 0))
        records.append({"file_name": record["file_name"], "sem_seg_file_name": labels})
    DatasetCatalog.remove("mine")
    DatasetCatalog.register("mine", lambda: records)
    head = {"NAME": "DeepLabV3Head", "IN_FEATURES": ["res5"], "NUM_CLASSES": 4, "NORM": "GN"}
    head |= {"ASPP_CHANNELS": 32, "CONVS_DIM": 32, "COMMON_STRIDE": 32}
    settings = {f"MODEL.SEM_SEG_HEAD.{key}": value for key, value in head.items()}
    settings |= {"MODEL.META_ARCHITECTURE": "SemanticSegmentor", "MODEL.MASK_ON": False}
    settings |= {"MODEL.BACKBONE.NAME": "build_resnet_backbone", "SOLVER.WARMUP_ITERS": 0}
    settings |= {"SOLVER.LR_SCHEDULER_NAME": "WarmupPolyLR"}
    cfg = project(tmp_path, settings, deeplab.add_deeplab_config)
    run(Trainer, cfg)
    (tmp_path / "last_checkpoint").write_text("model_0000001.pth")
    (tmp_path / "model_0000003.pth").unlink(missing_ok=True)
    trainer = run(Trainer, cfg, resume=True)
    assert trainer.storage.history("lr").latest() == pytest.approx(0.003 * 0.25**0.9)


@META_ARCH_REGISTRY.register()
class ProjectsOwnModel(torch.nn.Linear):
    def __init__(self, cfg):
        super().__init__(1, 1, device=cfg.MODEL.DEVICE)

    def forward(self, batch):
        return self.weight.square().sum() + self.bias.sum()


@pytest.mark.parametrize("base", BASES)
def test_a_model_of_no_family_with_a_step_of_its_own(base, tmp_path):
    class Trainer(base):
        def run_step(self):
            loss = self.model(next(self._trainer._data_loader_iter))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()

    cfg = project(tmp_path, {"MODEL.META_ARCHITECTURE": "ProjectsOwnModel"})
    trained = run(Trainer, cfg).model.weight
    again = Trainer(cfg)
    again.resume_or_load()
    assert again.start_iter == 4 and torch.equal(again.model.weight, trained)


@pytest.mark.parametrize("own_loader", [False, True])
def test_a_repeated_class_name_shifts_no_class(own_loader, data, tmp_path):
    """Roboflow lists a parent category first, often under the name of a real class."""
    edit_coco(data, lambda content: content["categories"].insert(0, {"id": 0, "name": "square"}))
    loader = {"build_train_loader": classmethod(lambda _, cfg: build_detection_train_loader(cfg))}
    cfg = project(tmp_path, {"MODEL.ROI_HEADS.NUM_CLASSES": 4, "INPUT.RANDOM_FLIP": "none"})
    trainer = type("Trainer", (PANetTrainer,), loader if own_loader else {})(cfg)
    assert trainer.card.classes == ["square", "disc", "square", "triangle"]
    stated = {r["file_name"]: r["annotations"] for r in DatasetCatalog.get("mine")}
    for item in next(trainer._trainer._data_loader_iter):
        expected = [annotation["category_id"] for annotation in stated[item["file_name"]]]
        assert item["instances"].gt_classes.tolist() == expected
    assert "AP-triangle" in trainer.train()["segm"]


def test_gradient_hooks_state_and_further_checkpointables(tmp_path):
    class Freezer(HookBase):
        def after_backward(self):
            self.trainer.model.roi_heads.box_predictor.cls_score.bias.grad.zero_()

    cfg, extra = project(tmp_path), torch.nn.Linear(1, 1)
    trainer = PANetTrainer(cfg)
    trainer.register_hooks([Freezer()])
    trainer.checkpointer.add_checkpointable("extra", extra)
    trainer.train()
    assert not trainer.model.roi_heads.box_predictor.cls_score.bias.any()
    rate = trainer.optimizer.param_groups[0]["lr"]
    trainer.load_state_dict(trainer.state_dict())
    assert (trainer.iter, trainer.optimizer.param_groups[0]["lr"]) == (3, rate)
    trainer.checkpointer.save("mine", note=7)
    again, restored = PANetTrainer(cfg), torch.nn.Linear(1, 1)
    again.checkpointer.add_checkpointable("extra", restored)
    assert again.checkpointer.load(str(tmp_path / "mine.pth"))["note"] == 7
    assert torch.equal(restored.weight, extra.weight) and again.start_iter == 4


def test_weights_that_a_project_loaded_by_itself_stay(trained, tmp_path):
    settings = {"DATASETS.TRAIN": "mine", "OUTPUT_DIR": tmp_path, "MODEL.WEIGHTS": trained}
    trainer = PANetTrainer(tiny_config(settings | {"SOLVER.MAX_ITER": 1}))
    trainer.model.roi_heads.box_predictor.cls_score.bias.data.fill_(5)
    trainer.train()
    assert trainer.model.roi_heads.box_predictor.cls_score.bias.min() > 4.9


@pytest.mark.parametrize("anchors", [None, [[8, 12], [24, 32], [48, 64], [96, 128], [192, 256]]])
def test_the_users_config_describes_the_trained_model(anchors, trained, shapes, tmp_path):
    """Their anchors outrank the checkpoint's. What they left open is filled in for them."""
    settings = {key: value for key, value in TINY.items() if key.startswith(("INPUT", "SOLVER"))}
    settings |= {"DATASETS.TRAIN": shapes, "OUTPUT_DIR": tmp_path, "MODEL.WEIGHTS": trained}
    cfg = load_config("quick/panet", settings)
    if anchors:
        cfg.MODEL.ANCHOR_GENERATOR.SIZES = anchors
    cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE = "giou"
    trainer = PANetTrainer(cfg)
    trainer.train()
    saved = Predictor(tmp_path, ["SPEED.PRECISION", "float32"], threshold=0.05)
    assert saved.cfg.MODEL.ANCHOR_GENERATOR.SIZES == cfg.MODEL.ANCHOR_GENERATOR.SIZES
    assert (anchors == cfg.MODEL.ANCHOR_GENERATOR.SIZES) == bool(anchors)
    assert trainer.model.roi_heads.box_predictor.box_reg_loss_type == "giou"
    cfg.MODEL.WEIGHTS, image = str(tmp_path / "model_final.pth"), cv2.imread(shapes / "0001.jpg")
    theirs, ours = (p(image)["instances"].scores[:1] for p in (DefaultPredictor(cfg), saved))
    torch.testing.assert_close(theirs, ours, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["quick/panet", "quick/mask_rcnn", "auto/panet"])
def test_the_stock_trainer_refuses_a_config_for_another_optimizer(name):
    cfg = get_cfg()
    add_panet_config(cfg)
    point_rend.add_pointrend_config(cfg)
    cfg.merge_from_file(str(find_config(name)))
    cfg.MODEL.DEVICE = DEVICE
    with pytest.raises(ValueError, match=r"SOLVER.OPTIMIZER is \w+, .* Use panet_d2.PANetTrainer"):
        DefaultTrainer(cfg.clone())
