"""Letting a model report every object of a crowded image."""

from collections.abc import Iterable

from ..config import Config, Rank, choose
from ..data.dataset import Dataset
from ..modeling.families import family_of

__all__ = ["make_room"]


def make_room(cfg: Config, datasets: Iterable[Dataset], tiles: Dataset | None = None) -> None:
    """Raise the limits on detections to what the fullest image needs, or the fullest tile."""
    if cfg.TEST.TILE.SIZE:
        datasets = [tiles] if tiles else []
    cap, family = max((dataset.detection_cap() for dataset in datasets), default=0), family_of(cfg)
    if cap > max(cfg.TEST.DETECTIONS_PER_IMAGE, 100) and not family.semantic:
        limits = {"TEST.DETECTIONS_PER_IMAGE": cap, **family.make_room(cfg, cap)}
        choose(cfg, limits, "For the fullest image", Rank.DATA, warn=True)
