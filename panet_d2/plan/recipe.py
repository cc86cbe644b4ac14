"""The automatic recipe: image size, model, augmentation and schedule, from data and hardware."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.utils import comm

from ..config import Config, Rank, choose, flatten, on_gpu
from ..data.dataset import Dataset
from ..data.splits import Splits
from ..data.symmetry import Symmetry
from ..modeling.families import family_of
from ..weights.checkpoint import Checkpoint
from ..weights.settings import describe, is_detector, source_settings
from .fit import fit_to_sizes
from .model_choice import model_settings, sizes_by_class, tier_for
from .schedule import follow_batch, reuse_batches
from .tiles import choose_tile_size, with_tiles

__all__ = ["Recipe"]

# Epochs, the fewest and the most steps, and validations; by the config's folder and the device.
_SCHEDULES = {
    ("auto", "cpu"): (10, 1000, 4000, 3),
    ("auto", "cuda"): (30, 1500, 20000, 5),
    ("quick", "cpu"): (5, 600, 3000, 5),
    ("custom", "cuda"): (30, 1500, 20000, 5),
}
_RESNET_SIDES = {"quick": (256, 512), "custom": (512, 1024)}
_SMALL_OBJECT = 24
_FEW_EXAMPLES = 500
_SIGHTINGS = 2000  # of a typical class, over the whole run


@dataclass(frozen=True)
class Recipe:
    """The choices that follow once a shipped config has been picked to start from.

    Attributes:
        folder: that of the config: auto, quick or custom.
        size: the ``--size``, if any.
        start: the user's own starting weights, if any.
    """

    folder: str
    size: str | None
    start: Checkpoint | None

    def _schedule(self, cfg: Config) -> tuple[int, int, int, int]:
        return _SCHEDULES[self.folder, "cuda" if on_gpu(cfg) else "cpu"]

    def apply(self, cfg: Config, splits: Splits) -> Splits:
        """Returns the data, with tiles if it needs them."""
        automatic = self.folder == "auto"
        parts = max(cfg.SOLVER.ACCUMULATION_STEPS, 1)
        each = cfg.shipped("SOLVER.IMS_PER_BATCH") * (2 if automatic and on_gpu(cfg) else 1)
        batch = max(each // parts, 1) * parts * comm.get_world_size()
        choose(cfg, {"SOLVER.IMS_PER_BATCH": batch}, "For these processes")
        follow_batch(cfg)
        if on_gpu(cfg):  # The loader starts no more than there are cores.
            choose(cfg, {"DATALOADER.NUM_WORKERS": 8}, "To keep a GPU fed")
        if family_of(cfg).staged:
            return splits
        tier = tier_for(cfg, self.size)
        limits = _RESNET_SIDES.get(self.folder, tier.sides)
        choose_tile_size(cfg, splits.train, limits)
        splits = with_tiles(cfg, splits)
        train = splits.learnt_from
        if self.start:
            _inherit(cfg, self.start, train)
        _choose_image_size(cfg, train, limits)
        if automatic:
            choose(cfg, model_settings(cfg, tier, train, self.start), "Model")
        fit_to_sizes(cfg, train)
        examples = Counter(annotation["category_id"] for annotation in train.objects())
        if len(examples) > 1 and min(examples.values()) < _FEW_EXAMPLES:
            shared = dict.fromkeys(family_of(cfg).sharing_keys, True)
            choose(cfg, shared, "So that rare classes learn from the rest")
        _choose_symmetries(cfg, train, turns=automatic)
        choose(cfg, {"SOLVER.MAX_ITER": self._steps(cfg, train, examples)}, "Schedule")
        return splits

    def _steps(self, cfg: Config, train: Dataset, examples: Counter) -> int:
        epochs, fewest, most, _ = self._schedule(cfg)
        if not train.semantic:
            epochs = np.clip(_SIGHTINGS / np.median([*examples.values()]), epochs, 3 * epochs)
        steps = epochs * len(train.records) / cfg.SOLVER.IMS_PER_BATCH
        # On a CPU, the families that need longer say so in their own configs.
        return max(int(np.clip(steps, fewest, most)), 0 if on_gpu(cfg) else cfg.SOLVER.MAX_ITER)

    def follow_length(self, cfg: Config, train: Dataset) -> dict[str, Any]:
        """What is derived from the number of steps."""
        period = max(math.ceil(cfg.SOLVER.MAX_ITER / self._schedule(cfg)[-1]), 100)
        return {"TEST.EVAL_PERIOD": period, **reuse_batches(cfg, train)}


def _choose_image_size(cfg: Config, train: Dataset, limits: tuple[int, int]) -> None:
    sides = train.image_sides()
    typical = np.median(np.concatenate(sizes_by_class(train)))
    wanted = max(np.median(sides[:, 0]), 0 if train.semantic else _SMALL_OBJECT / typical)
    short = int(np.clip(round(wanted / 32) * 32, *limits))
    choose(cfg, {"INPUT.MIN_SIZE_TEST": short}, "Image size")
    short = cfg.INPUT.MIN_SIZE_TEST or short
    longest = math.ceil(short * min(np.percentile(sides[:, 1] / sides[:, 0], 95), 3) / 32) * 32
    ranges = {
        "INPUT.MAX_SIZE_TEST": longest,
        "INPUT.MIN_SIZE_TRAIN": (round(short * 0.8), round(short * 1.1)),
        "INPUT.MAX_SIZE_TRAIN": round(longest * 1.1),
    }
    if len(cfg.INPUT.MIN_SIZE_TRAIN) != 2:
        ranges["INPUT.MIN_SIZE_TRAIN_SAMPLING"] = "choice"
    choose(cfg, ranges, "Size ranges")


def _choose_symmetries(cfg: Config, train: Dataset, *, turns: bool) -> None:
    symmetry = Symmetry(train)
    if objection := symmetry.against_mirroring():
        choose(cfg, {"INPUT.RANDOM_FLIP": "none"}, f"No mirroring, since {objection}")
    if turns and symmetry.has_no_up():
        choose(cfg, {"INPUT.QUARTER_TURNS": True}, "These images have no up")


def _inherit(cfg: Config, checkpoint: Checkpoint, train: Dataset) -> None:
    """Take over a starting detector's structure, and its sizes if it knows these classes."""
    if not (is_detector(checkpoint) or checkpoint.card):
        return
    # The recipe must leave these alone even where the weights say nothing about them.
    shaping = ("MODEL.ANCHOR_GENERATOR.", "MODEL.ROI_BOX_HEAD.", "MODEL.ROI_MASK_HEAD.")
    settings = {key: value for key, value in flatten(cfg) if key.startswith(shaping)}
    settings |= source_settings(cfg, checkpoint)
    card = describe(checkpoint)
    if card and (card.classes == train.classes or card.classes[0] == "0"):
        sizes = ("INPUT.MIN_SIZE", "INPUT.MAX_SIZE", "MODEL.RPN.PRE_NMS", "MODEL.RPN.POST_NMS")
        settings |= {key: value for key, value in flatten(card.cfg) if key.startswith(sizes)}
    choose(cfg, settings, "From the starting model", Rank.CHECKPOINT)
