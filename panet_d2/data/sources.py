"""The data that a user names: ``--data``, ``--val``, their label maps, and bad images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .dataset import Dataset
from .merge import merge_datasets
from .splits import read_checked

__all__ = ["Paths", "Sources", "joined", "listed"]

Paths = str | os.PathLike | Sequence[str | os.PathLike]


def listed(paths: Paths | None) -> list[str]:
    """One path or several, as a list."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths] if paths else []
    return [os.fspath(path) for path in paths or ()]


def _with_masks(sets: list[str], masks: list[str], flags: tuple[str, str]) -> dict[str, str]:
    """Each set's folder of label maps, or an empty name."""
    if len(set(sets)) < len(sets):
        raise ValueError(f"{flags[0]} names one set twice: {' '.join(sets)}")
    if len(masks) not in (0, 1, len(sets)) or (masks and not sets):
        raise ValueError(
            f"There are {len(masks)} {flags[1]} for {len(sets)} {flags[0]}. Give one for all of "
            'the sets, or one for each, with "" for a set that needs none'
        )
    return dict(zip(sets, masks if len(masks) > 1 else (masks or [""]) * len(sets), strict=True))


@dataclass
class Sources:
    """Each is a path or a list of them. One folder of ``masks`` serves every set."""

    data: Paths = ()
    val: Paths = ()
    masks: Paths = ()
    val_masks: Paths = ()
    skip_bad_images: bool = False

    def _data(self) -> dict[str, str]:
        data, masks = listed(self.data), listed(self.masks)
        return _with_masks(data, masks if data or len(masks) > 1 else [], ("--data", "--masks"))

    def _val(self) -> dict[str, str]:
        val, masks = listed(self.val), listed(self.masks)
        shared = masks if val and len(masks) == 1 else []
        return _with_masks(val, listed(self.val_masks) or shared, ("--val", "--val-masks"))

    def settings(self) -> dict[str, Any]:
        """The same as config keys."""
        data, val, masks = self._data(), self._val(), listed(self.masks)
        settings: dict[str, Any] = {
            "DATASETS.TRAIN": tuple(data),
            "DATASETS.TEST": tuple(val),
            "DATASETS.MASKS": masks[0] if len(masks) == 1 else "",
            "DATASETS.TRAIN_MASKS": tuple(masks) if len(masks) > 1 else (),
            "DATASETS.TEST_MASKS": tuple(val.values()) if self.val_masks else (),
            "DATASETS.SKIP_BAD_IMAGES": self.skip_bad_images,
        }
        given = {key: value for key, value in settings.items() if value}
        return {"DATASETS.TRAIN_MASKS": ()} | given if masks else given

    def _read(self, sets: dict[str, str]) -> dict[str, Dataset]:
        skip = self.skip_bad_images
        return {
            name: read_checked(name, masks, skip_bad_images=skip) for name, masks in sets.items()
        }

    def read_data(self) -> dict[str, Dataset]:
        return self._read(self._data())

    def read_val(self) -> dict[str, Dataset]:
        return self._read(self._val())


def joined(sets: dict[str, Dataset], split: str = "") -> Dataset:
    """The sets as one; with ``split``, only that part of each."""
    return merge_datasets([dataset.part(split) if split else dataset for dataset in sets.values()])
