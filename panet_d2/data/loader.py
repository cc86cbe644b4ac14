"""Data loaders. A training batch and its augmentation follow from the seed and its number."""

import itertools
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.utils import comm
from torch.utils.data import DataLoader

from ..choices import one_of
from ..config import on_gpu
from .dataset import Dataset, Record, objects_in
from .mapper import RecordMapper
from .prefetch import usable_cores

__all__ = ["learnable_records", "loss_loader", "training_loader"]

logger = logging.getLogger(__name__)
_SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler")


class _Items:
    """Maps (index, seed) to a model's input. A bad image comes back as its error, not raised."""

    def __init__(self, records: list[Record], mapper: RecordMapper) -> None:
        # Serialised, so that workers do not each end up with a copy of every record.
        self.records = DatasetFromList(records, copy=False, serialize=True) if records else []
        self.mapper = mapper

    def __getitem__(self, key: tuple[int, Any]) -> Any:
        index, seed = key
        state = np.random.get_state()
        np.random.seed(seed)  # detectron2's augmentations draw from numpy's global generator.
        try:
            return self.mapper(self.records[index])
        except ValueError as error:
            return ValueError(str(error))
        finally:
            np.random.set_state(state)


class _Batches:
    """This worker's share of each batch, for ever, starting from batch ``first``."""

    def __init__(self, cfg: CfgNode, records: list[Record], first: int) -> None:
        self.size, self.seed, self.first = cfg.SOLVER.IMS_PER_BATCH, max(cfg.SEED, 0), first
        self.distinct = cfg.DATALOADER.DISTINCT_BATCHES
        grouping = cfg.DATALOADER.ASPECT_RATIO_GROUPING
        self.wide = [grouping and record["width"] > record["height"] for record in records]
        self.repeats = np.ones(len(records))
        sampler = one_of("DATALOADER.SAMPLER_TRAIN", cfg.DATALOADER.SAMPLER_TRAIN, _SAMPLERS)
        if sampler == "RepeatFactorTrainingSampler":
            self.repeats = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
                records, cfg.DATALOADER.REPEAT_THRESHOLD
            ).numpy()

    def _whole_batches(self) -> Iterator[list[int]]:
        generator = np.random.default_rng(self.seed)
        waiting: dict[bool, list[int]] = {False: [], True: []}
        while True:
            copies = (self.repeats + generator.random(len(self.repeats))).astype(int)
            for index in generator.permutation(np.repeat(np.arange(len(copies)), copies)).tolist():
                batch = waiting[self.wide[index]]
                batch.append(index)
                if len(batch) == self.size:
                    yield batch.copy()
                    batch.clear()

    def _numbered_batches(self) -> Iterator[tuple[int, list[int]]]:
        """A batch that comes again keeps its number, and so its augmentation."""
        if not self.distinct:
            yield from enumerate(self._whole_batches())
        pool = list(itertools.islice(enumerate(self._whole_batches()), self.distinct))
        generator = np.random.default_rng([self.seed, 1])
        while True:
            yield from pool
            pool = [pool[place] for place in generator.permutation(len(pool))]

    def __iter__(self) -> Iterator[list[tuple[int, Any]]]:
        for number, batch in itertools.islice(self._numbered_batches(), self.first, None):
            keys = [(index, (self.seed, number, place)) for place, index in enumerate(batch)]
            yield list(keys[comm.get_rank() :: comm.get_world_size()])


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)  # The workers are the parallelism.
    # Ctrl-C must reach the trainer alone, which still needs its workers to finish the step.
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def _loader(cfg: CfgNode, items: Any, batches: Any) -> DataLoader:
    # On the CPU, workers only take cores from the model.
    spare = usable_cores() - (2 if cfg.MODEL.DEVICE == "cpu" else 1)
    workers = max(min(cfg.DATALOADER.NUM_WORKERS, spare), 0)
    return DataLoader(
        items,
        batch_sampler=batches,
        num_workers=workers,
        collate_fn=list,
        worker_init_fn=_start_worker,
        # Python 3.14's own way would copy the data to each worker, and run the user's script again.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        # A thread then takes each batch from its worker, and a step's upload does not block.
        pin_memory=bool(workers) and on_gpu(cfg),
    )


def learnable_records(cfg: CfgNode, dataset: Dataset) -> list[Record]:
    """The images that can supply every target of this model."""
    records = dataset.records
    if cfg.MODEL.MASK_ON:
        # A mask model would take an object without a mask for background.
        records = [
            r for r in records if all("segmentation" in a or a["iscrowd"] for a in r["annotations"])
        ]
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        records = [r for r in records if objects_in(r)]
    return records


def training_loader(cfg: CfgNode, dataset: Dataset, first_batch: int = 0) -> DataLoader:
    records = learnable_records(cfg, dataset)
    mapper = RecordMapper(cfg, is_train=True, metadata=dataset.metadata, classes=dataset.classes)
    return _loader(cfg, _Items(records, mapper), _Batches(cfg, records, first_batch))


def loss_loader(cfg: CfgNode, dataset: Dataset) -> DataLoader:
    """This worker's share of the images, one at a time, at the test size and with their targets.

    Each input has its ``index`` in the dataset.
    """
    mapper = RecordMapper(cfg, is_train=False, metadata=dataset.metadata)
    mapper.is_train = True
    records: list[Any] = [{**record, "index": i} for i, record in enumerate(dataset.records)]
    mine = range(comm.get_rank(), len(records), comm.get_world_size())
    return _loader(cfg, _Items(records, mapper), [[(index, 0)] for index in mine])
