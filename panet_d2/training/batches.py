"""The batches of a run, which can start at any step and be the same as if they had not."""

from collections.abc import Iterator

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..data.dataset import Dataset
from ..data.loader import training_loader

__all__ = ["BadImage", "TrainingBatches"]


class BadImage(ValueError):
    """An image could not be read. Every process raises it, at the same step."""


class TrainingBatches:
    """An endless training loader.

    Attributes:
        first: the step that a new iterator starts at.
    """

    def __init__(self, cfg: CfgNode, dataset: Dataset, first: int = 0) -> None:
        self.cfg, self.dataset, self.first = cfg, dataset, first

    def __iter__(self) -> Iterator[list[dict]]:
        loader = training_loader(self.cfg, self.dataset, self.first)
        for step, batch in enumerate(loader, self.first):
            failure = next((item for item in batch if isinstance(item, Exception)), None)
            if failure := next(filter(None, comm.all_gather(failure)), None):
                raise BadImage(str(failure))
            # The model's own random choices follow from the step, so resuming needs no generator.
            seed = np.random.SeedSequence([max(self.cfg.SEED, 0), step, comm.get_rank()])
            torch.manual_seed(int(seed.generate_state(1)[0]))
            yield batch
