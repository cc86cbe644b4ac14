"""When to train on tiles of the images, and on how large ones."""

import dataclasses
import logging
import math

import numpy as np

from ..config import Config, Rank, choose
from ..data.dataset import Dataset
from ..data.splits import Splits
from ..data.tiles import cut_into_tiles
from .model_choice import sizes_by_class

__all__ = ["choose_tile_size", "warn_of_shrinking", "with_tiles"]

logger = logging.getLogger(__name__)
_TOO_SMALL = 12  # An object's side in pixels, as the model sees it.
_LARGE_ENOUGH = 32
_WORTH_CUTTING = 1.5  # Images that shrink by less than this gain little from tiles.
_LOSS_IMAGES = 8


def _shrunk(train: Dataset, short: int, long: float) -> tuple[float, float]:
    """A typical object's side at this image size, and by how much a typical image shrinks to it.

    Each class counts alike, so that one of many large objects does not hide the small ones.
    """
    sides = train.image_sides()
    own_short, own_long = np.median(sides, axis=0)
    factor = max(own_short / short, own_long / long)
    typical = np.median([np.median(sizes) for sizes in sizes_by_class(train)]) * own_short
    return typical / factor, factor


def choose_tile_size(cfg: Config, train: Dataset, limits: tuple[int, int]) -> None:
    """Use tiles if objects would be too small even at the largest short side in ``limits``."""
    short = cfg.INPUT.MIN_SIZE_TEST if cfg.is_users("INPUT.MIN_SIZE_TEST") else limits[1]
    if train.semantic or not short:
        return
    seen, factor = _shrunk(train, short, 3 * short)
    if seen < _TOO_SMALL and factor >= _WORTH_CUTTING:
        # Objects that are large in pixels need more room around them.
        side = limits[0] * max(seen * factor / _LARGE_ENOUGH, 1)
        reason = f"Objects would shrink to {seen:.0f} px in whole images"
        choose(cfg, {"INPUT.TILE_SIZE": 32 * math.ceil(side / 32)}, reason, warn=True)


def with_tiles(cfg: Config, splits: Splits) -> Splits:
    """Cut the images if ``INPUT.TILE_SIZE`` says so, and have the model predict in tiles too."""
    if not (side := cfg.INPUT.TILE_SIZE):
        return splits
    choose(cfg, {"TEST.TILE.SIZE": side}, "As in training", Rank.DATA, warn=True)
    tiles = cut_into_tiles(splits.train, side)
    empty = sum(not record["annotations"] for record in tiles.records)
    logger.info(
        "Learning from %d tiles of %d px, %d with no object", len(tiles.records), side, empty
    )
    few = [val.with_records(val.records[:_LOSS_IMAGES]) for val in splits.val.values()]
    return dataclasses.replace(
        splits, tiles=tiles, val_tiles=cut_into_tiles(few[0], side) if few else None
    )


def warn_of_shrinking(cfg: Config, train: Dataset) -> None:
    if not (train.semantic or cfg.INPUT.TILE_SIZE) and cfg.INPUT.MIN_SIZE_TEST:
        seen, factor = _shrunk(train, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
        if seen < _TOO_SMALL / 2 and factor >= _WORTH_CUTTING:
            logger.warning(
                "At this config's image size a typical object shrinks to %.0f px, which is too "
                "small to learn. Set INPUT.TILE_SIZE %d, or let the automatic recipe choose",
                *(seen, cfg.INPUT.MIN_SIZE_TEST),
            )
