"""What a config needs changed so that the model sees every channel, and mirrors no label."""

import logging
from typing import Any

from ..config import Config, Rank, choose, require
from ..config.lazy import is_lazy
from ..config.node import same
from ..data.dataset import Dataset
from ..data.images import Bands, image_bands
from ..data.sides import mirrored_keypoints, mirrored_names, unpaired_sides
from ..modeling.families import family_of

__all__ = ["channel_settings", "fit_to_channels", "fit_to_sides"]

logger = logging.getLogger(__name__)


def _bands_of(dataset: Dataset) -> dict[Bands, str]:
    """Each kind of image in the set, with a file of that kind."""
    kinds: dict[Bands, str] = {}
    for name in dict.fromkeys(record["file_name"] for record in dataset.records):
        # Only a TIFF can have other channels, and opening every JPEG of a large set takes a while.
        tiff = name.lower().endswith((".tif", ".tiff"))
        kinds.setdefault(image_bands(name) if tiff else Bands(3), name)
    return kinds


def channel_settings(cfg: Config, train: Dataset) -> dict[str, Any]:
    """The input that a model needs for these images and ``INPUT.CHANNELS``."""
    kinds, picked = _bands_of(train), cfg.INPUT.CHANNELS
    if not all(type(channel) is int for channel in picked):
        raise ValueError(f"INPUT.CHANNELS is {list(picked)}; list numbers, counting from 0")
    count = max(kind.channels for kind in kinds)
    fullest = next(name for kind, name in kinds.items() if kind.channels == count)
    for kind, name in kinds.items():
        # One image's infrared may be all black, and so look like transparency.
        present = kind.channels + kind.transparency
        if picked and not 0 <= min(picked) <= max(picked) < present:
            raise ValueError(f"INPUT.CHANNELS is {list(picked)}, and {name} has {present} channels")
        if not picked and count not in (kind.channels, present):
            raise ValueError(
                f"{fullest} has {count} channels and {name} has {kind.channels}. A model needs the "
                "same in every image; INPUT.CHANNELS picks some, counting from 0"
            )
    count = 3 if len(picked) == 1 else len(picked) or count
    settings: dict[str, Any] = {
        f"MODEL.{key}": [cfg.MODEL[key][channel % len(cfg.MODEL[key])] for channel in range(count)]
        for key in ("PIXEL_MEAN", "PIXEL_STD")
    }
    return settings | {"INPUT.PAGES_ARE_CHANNELS": any(kind.unnamed_pages for kind in kinds)}


def fit_to_channels(cfg: Config, train: Dataset) -> None:
    before, settings = len(cfg.MODEL.PIXEL_MEAN), channel_settings(cfg, train)
    count = len(settings["MODEL.PIXEL_MEAN"])
    if count != before:
        if is_lazy(cfg) or family_of(cfg).staged or cfg.is_users("MODEL.PIXEL_MEAN"):
            raise ValueError(
                f"The images have {count} channels, and this config takes {before}; "
                "INPUT.CHANNELS picks some, counting from 0"
            )
        # The first layer has to learn what the new channels mean.
        thawed = {"MODEL.BACKBONE.FREEZE_AT": 0, "MODEL.TIMM.FREEZE_AT": 0}
        choose(cfg, thawed, f"For {count} channels", Rank.DATA)
    require(
        cfg, {k: v for k, v in settings.items() if not same(v, cfg.value(k))}, "From the images"
    )


def fit_to_sides(cfg: Config, train: Dataset) -> None:
    """Paired names are swapped in a mirror. Where names show that this cannot do, none is used."""
    classes = mirrored_names(train.classes)
    lone = unpaired_sides(train.classes, classes)
    reason = f"{', '.join(lone)} has no other side" if lone else None
    if cfg.MODEL.KEYPOINT_ON:
        names, points = train.metadata["keypoint_names"], mirrored_keypoints(train.metadata)
        if lone := unpaired_sides(names, points):
            reason = f"the keypoint {', '.join(lone)} has no other side"
        elif len(names) > 1 and points == sorted(points):
            reason = "the keypoints' names do not say which are pairs"
    if reason and cfg.INPUT.RANDOM_FLIP == "horizontal":
        choose(
            cfg,
            {"INPUT.RANDOM_FLIP": "none"},
            f"No mirroring, since {reason}",
            Rank.DATA,
            warn=True,
        )
    pairs = [f"{train.classes[a]} and {train.classes[b]}" for a, b in enumerate(classes) if a < b]
    if pairs and cfg.INPUT.RANDOM_FLIP == "horizontal":
        logger.info("A mirrored image swaps the classes %s", "; ".join(pairs))
    if pairs or cfg.INPUT.RANDOM_FLIP == "none":
        choose(cfg, {"TEST.AUG.FLIP": False}, "So that --tta mirrors no label", Rank.DATA)
