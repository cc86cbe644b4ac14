"""Training classic R-CNN: proposals, fine-tuning, then features, SVMs and box regressors."""

import hashlib
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, pairwise_iou
from detectron2.utils import comm

from ..compat import optional_import
from ..data.dataset import Record, objects_in
from ..data.images import read_record_image
from ..data.loader import learnable_records
from ..files import atomic_write
from ..inference.detections import model_input
from ..masks.rle import to_rle
from ..modeling.rcnn.labels import class_overlaps, regression_examples
from ..modeling.rcnn.linear import MinedSVM, feature_scale, fit_ridge, fit_svr, thinned
from ..modeling.rcnn.meta_arch import BOX_CODER
from ..modeling.rcnn.pasting import best_regions, tune_threshold
from ..plan.plan import Plan
from ..progress import progress_bar
from .trainer import PANetTrainer

__all__ = ["StagedTrainer"]

logger = logging.getLogger(__name__)

_FITTING_STAGES = 3
_NORM_SAMPLE = 200  # images, and boxes in each


class StagedTrainer(PANetTrainer):
    """Each stage after the fine-tuning is one more step, so a run saves and resumes as any does."""

    def __init__(self, cfg: CfgNode | Plan) -> None:
        super().__init__(cfg)
        self.settings, self.rcnn = self.plan.cfg.MODEL.CLASSIC_RCNN, self.model
        self.tuning_steps = self.cfg.SOLVER.MAX_ITER * self.settings.FINE_TUNE
        self.max_iter = self.tuning_steps + _FITTING_STAGES
        self.store = self.folder.path / f"features-{self.tuning_steps}"

    def _check_plan(self) -> None:
        cfg, splits = self.plan.cfg, self.plan.splits
        if comm.get_world_size() > 1:
            raise ValueError("Classic R-CNN fits its SVMs in one process, so it needs --num-gpus 1")
        if not (cfg.MODEL.CLASSIC_RCNN.SVM.ENABLED or cfg.MODEL.CLASSIC_RCNN.FINE_TUNE):
            raise ValueError("Softmax scores need MODEL.CLASSIC_RCNN.FINE_TUNE True")
        if not cfg.MODEL.WEIGHTS:
            raise ValueError("Classic R-CNN starts from an ImageNet classifier: set MODEL.WEIGHTS")
        if not splits:
            raise ValueError("Classic R-CNN reads its images itself, and takes no other loader")
        optional_import("sklearn", "rcnn")
        self.records = learnable_records(cfg, splits.train)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        longer = cfg.clone()
        longer.defrost()
        longer.SOLVER.MAX_ITER += _FITTING_STAGES
        return super().build_lr_scheduler(longer, optimizer)

    def _resume(self, path: str) -> None:
        super()._resume(path)
        earlier, steps = self.plan.start.run_card, self.cfg.SOLVER.MAX_ITER
        if earlier and steps != earlier.cfg.SOLVER.MAX_ITER and self.steps_done > self.tuning_steps:
            raise ValueError(f"The run is past SOLVER.MAX_ITER {steps} already")

    def before_train(self) -> None:
        super().before_train()
        if self.data_edits:  # The stored features may be those of other pixels.
            self.folder.output.remove(self.store.name)
        self.folder.output.add(self.store.name)
        if not self.finished:
            self._find_proposals()

    def after_train(self) -> None:
        super().after_train()
        if self.finished:
            self.folder.output.remove(self.store.name)

    def _each(self, items: Any, stage: str, **options: Any) -> Iterator[Any]:
        """With progress, and a saved run after a signal or an unreadable image."""
        try:
            for item in progress_bar(items, stage, leave=True, **options):
                if self.signals.number:
                    self.stop_with(self.signals.number)
                yield item
        except ValueError as error:
            self.stop_with(error)

    def _input(self, record: Record) -> dict[str, Any]:
        return model_input(self.plan.cfg, read_record_image(record), record["file_name"])

    def _find_proposals(self) -> None:
        def objects_found(record: Record) -> torch.Tensor:
            item = self._input(record)
            if self.rcnn.region_features:
                overlaps = self._mask_overlaps(record, self.rcnn.region_masks(item))
            else:
                overlaps = pairwise_iou(Boxes(self.rcnn.propose(item)), _objects(record)[0])
            return (overlaps >= 0.5).any(0)

        held_out = [record for dataset in self.datasets.values() for record in dataset.records]
        datasets = {"training": self.records} | ({"validation": held_out} if held_out else {})
        threads = ThreadPoolExecutor(os.cpu_count())
        try:
            for name, records in datasets.items():
                found = self._each(
                    threads.map(objects_found, records), "proposals", total=len(records)
                )
                recall = float(torch.cat(list(found)).float().mean())
                logger.info(
                    "Proposals cover %.1f%% of the %s objects at IoU 0.5", 100 * recall, name
                )
        finally:
            threads.shutdown(cancel_futures=True)

    def run_step(self) -> None:
        if self.steps_done < self.tuning_steps:
            super().run_step()
            return
        stages = [self._store_features, self._fit_svms, self._fit_regressors]
        if self.rcnn.region_features:
            stages[1:] = [self._fit_region_regressors, self._tune_background]
        with torch.no_grad():
            self.rcnn.eval()
            stages[self.steps_done - self.tuning_steps]()

    def is_due(self, period: int) -> bool:
        after_a_stage = period > 0 and self.steps_done >= max(self.tuning_steps, 1)
        return after_a_stage or super().is_due(period)

    def _stored(self, image: int, name: str) -> np.ndarray:
        """One of an image's arrays, mapped from disk. They are computed when first needed."""
        record = self.records[image]
        key = hashlib.sha256(repr((record, self.settings)).encode()).hexdigest()[:32]
        path = self.store / f"{key}.{name}.npy"
        if not path.exists():
            self.store.mkdir(exist_ok=True)
            describe = self._describe_regions if self.rcnn.region_features else self._describe_boxes
            for array, values in describe(record).items():
                with atomic_write(self.store / f"{key}.{array}.npy") as file:
                    np.save(file, values.cpu().numpy())
        return np.load(path, mmap_mode="r")

    def _describe_boxes(self, record: Record) -> dict[str, torch.Tensor]:
        """Rows are the objects' own boxes, then the proposals."""
        item, (truth, classes) = self._input(record), _objects(record)
        boxes = torch.cat([truth.tensor, self.rcnn.propose(item)])
        overlaps = pairwise_iou(Boxes(boxes), truth)
        examples, owners = regression_examples(overlaps)
        features, pool5, norms, done = [], [], [], 0
        for chunk in self.rcnn.features(item, boxes):
            # pool5 is large, and only the regressors' examples need it.
            in_chunk = examples[(examples >= done) & (examples < done + len(chunk["pool5"]))] - done
            features.append(chunk[self.rcnn.layer].half())
            pool5.append(chunk["pool5"][in_chunk].half())
            norms.append(chunk["pool5"].norm(dim=1, keepdim=True))
            done += len(chunk["pool5"])
        return {
            "features": torch.cat(features),
            "overlaps": class_overlaps(overlaps, classes, self.rcnn.num_classes),
            "pool5": torch.cat(pool5),
            "pool5_norms": torch.cat(norms),
            "deltas": BOX_CODER.get_deltas(boxes[examples], truth.tensor[owners]),
            "delta_classes": classes[owners],
        }

    def _mask_overlaps(self, record: Record, masks: list) -> torch.Tensor:
        size, objects = (record["height"], record["width"]), objects_in(record)
        truths: Any = [to_rle(annotation["segmentation"], *size) for annotation in objects]
        overlaps = mask_util.iou(masks, truths, [False] * len(truths)) if masks and truths else []
        return torch.tensor(overlaps, dtype=torch.float32).view(len(masks), len(truths))

    def _describe_regions(self, record: Record) -> dict[str, torch.Tensor]:
        item = self._input(record)
        masks = self.rcnn.region_masks(item)
        overlaps = self._mask_overlaps(record, masks)
        return {
            "features": self.rcnn.describe_regions(item, masks).half(),
            "overlaps": class_overlaps(overlaps, _objects(record)[1], self.rcnn.num_classes),
        }

    def _store_features(self) -> None:
        stored = (self._stored(image, "features") for image in range(len(self.records)))
        for _ in self._each(stored, "features", total=len(self.records)):
            pass

    def _fetch(self, places: np.ndarray, name: str, scale: float) -> np.ndarray:
        """The rows at (R, 2) places, which must come image by image."""
        images, first = np.unique(places[:, 0], return_index=True)
        rows = np.split(places[:, 1], first[1:])
        parts = [
            self._stored(image, name)[picked] for image, picked in zip(images, rows, strict=True)
        ]
        return np.concatenate(parts).astype(np.float32) * np.float32(scale)

    def _start_fit(self, model: Any, name: str) -> float:
        """Forget an earlier fit, and set the features' scale from a seeded sample of them."""
        random = np.random.default_rng(self.plan.cfg.SEED)
        images = random.permutation(len(self.records))[:_NORM_SAMPLE]
        arrays = (self._stored(image, name) for image in images)
        scale = feature_scale(a[random.permutation(len(a))[:_NORM_SAMPLE]] for a in arrays)
        for tensor in model.buffers():
            tensor.zero_()
        model.scale.fill_(scale)
        return scale

    def _fit_svms(self) -> None:
        if not self.rcnn.use_svm:
            return
        scale = self._start_fit(self.rcnn.svm, "features")
        places, classes = _places([_objects(record)[1].numpy() for record in self.records])
        svms = [
            MinedSVM(
                places[classes == index],
                lambda at: self._fetch(at, "features", scale),
                self.settings.SVM.C,
            )
            for index in range(self.rcnn.num_classes)
        ]
        for image in self._each(range(len(self.records)), "SVMs"):
            features = self._stored(image, "features").astype(np.float32) * np.float32(scale)
            overlaps = self._stored(image, "overlaps")
            negative = (overlaps < self.settings.SVM.NEGATIVE_IOU) | (overlaps == 0)
            for index, svm in enumerate(svms):
                if len(svm.positives):
                    svm.mine(image, features, negative[:, index])
        for index, svm in enumerate(svms):
            svm.refit()
            if svm.model:
                self.rcnn.svm.put(index, *svm.model)
            else:
                lack = "background regions" if len(svm.positives) else "examples"
                name = self.card.classes[index]
                logger.warning("The class %r has no %s, so it will never be detected", name, lack)

    def _fit_regressors(self) -> None:
        scale = self._start_fit(self.rcnn.regressor, "pool5_norms")
        images, width = range(len(self.records)), self.rcnn.regressor.weight.shape[2]
        places, classes = _places([np.array(self._stored(i, "delta_classes")) for i in images])
        for index in self._each(np.unique(classes).tolist(), "box regressors", unit="class"):
            of_class = places[classes == index]
            of_class = of_class[thinned(len(of_class), width, share=4)]
            examples = self._fetch(of_class, "pool5", scale), self._fetch(of_class, "deltas", 1)
            self.rcnn.regressor.put(index, *fit_ridge(*examples, self.settings.REGRESSION.RIDGE))

    def _fit_region_regressors(self) -> None:
        scale, settings = self._start_fit(self.rcnn.svm, "features"), self.settings.SEGMENTATION
        images, width = range(len(self.records)), self.rcnn.svm.weight.shape[2]
        places, _ = _places([np.array(self._stored(image, "overlaps")[:, 0]) for image in images])
        places = places[thinned(len(places), width, share=2)]
        features = self._fetch(places, "features", scale)
        overlaps = self._fetch(places, "overlaps", 1)
        for index in self._each(np.flatnonzero(overlaps.any(0)), "region regressors", unit="class"):
            fitted = fit_svr(features, overlaps[:, index], settings.C, settings.EPSILON)
            self.rcnn.svm.put(index, *fitted)

    def _tune_background(self) -> None:
        best = []
        for image in self._each(range(len(self.records)), "background threshold"):
            features = torch.tensor(self._stored(image, "features"), device=self.rcnn.device)
            best.append(best_regions(self.rcnn.margins(features).cpu().numpy())[2])
        self.rcnn.background_threshold.fill_(tune_threshold(best))


def _objects(record: Record) -> tuple[Boxes, torch.Tensor]:
    objects = objects_in(record)
    classes = torch.tensor([annotation["category_id"] for annotation in objects], dtype=torch.long)
    return Boxes(torch.tensor([annotation["bbox"] for annotation in objects])), classes


def _places(values: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For one array an image: every entry's image and row, and the entries."""
    counts = [len(of_image) for of_image in values]
    rows = np.concatenate([np.arange(count) for count in counts])
    return np.stack([np.repeat(np.arange(len(values)), counts), rows], 1), np.concatenate(values)
