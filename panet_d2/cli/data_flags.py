"""What ``--data``, ``--val``, ``--masks``, ``--val-masks`` and ``--skip-bad-images`` stand for."""

from argparse import Namespace
from typing import Any

from ..data.dataset import Dataset
from ..data.merge import merge_datasets
from ..data.splits import read_checked

__all__ = ["HOLDOUT", "data_settings", "joined", "read_data", "read_val"]

HOLDOUT = 0.15


def _with_masks(sets: list[str], masks: list[str], flags: tuple[str, str]) -> dict[str, str]:
    """Each set's folder of label maps, or an empty name."""
    if len(set(sets)) < len(sets):
        raise ValueError(f"{flags[0]} names one set twice: {' '.join(sets)}")
    if len(masks) not in (0, 1, len(sets)) or (masks and not sets):
        raise ValueError(
            f"There are {len(masks)} {flags[1]} for {len(sets)} {flags[0]}. Give one for all of "
            'the sets, or one for each, with "" for a set that needs none'
        )
    return dict(zip(sets, masks if masks[1:] else (masks or [""]) * len(sets), strict=True))


def _data(args: Namespace) -> dict[str, str]:
    masks = args.masks if args.data or args.masks[1:] else []
    return _with_masks(args.data, masks, ("--data", "--masks"))


def _val(args: Namespace) -> dict[str, str]:
    shared = args.masks if args.val and len(args.masks) == 1 else []
    return _with_masks(args.val, args.val_masks or shared, ("--val", "--val-masks"))


def data_settings(
    args: Namespace, given: dict[str, Any], holdout: float = HOLDOUT
) -> dict[str, Any]:
    """The flags as config keys. ``given`` has the user's own KEY VALUE pairs."""
    settings: dict[str, Any] = {}
    data, val = _data(args), _val(args)
    if data:
        settings["DATASETS.TRAIN"] = tuple(data)
    if val:
        settings["DATASETS.TEST"] = tuple(val)
    elif (data or "DATASETS.TRAIN" in given) and "DATASETS.TEST" not in given:
        settings["DATASETS.HOLDOUT"] = given.get("DATASETS.HOLDOUT", holdout)
        settings |= {"DATASETS.TEST": ()} if data else {}
    if len(args.masks) == 1:
        settings["DATASETS.MASKS"] = args.masks[0]
    if args.masks and "DATASETS.TRAIN_MASKS" not in given:
        settings["DATASETS.TRAIN_MASKS"] = tuple(args.masks) if args.masks[1:] else ()
    if args.val_masks:
        settings["DATASETS.TEST_MASKS"] = tuple(val.values())
    return settings | ({"DATASETS.SKIP_BAD_IMAGES": True} if args.skip_bad_images else {})


def _read(sets: dict[str, str], args: Namespace) -> dict[str, Dataset]:
    skip = args.skip_bad_images
    return {name: read_checked(name, masks, skip_bad_images=skip) for name, masks in sets.items()}


def read_data(args: Namespace) -> dict[str, Dataset]:
    return _read(_data(args), args)


def read_val(args: Namespace) -> dict[str, Dataset]:
    return _read(_val(args), args)


def joined(sets: dict[str, Dataset], split: str = "") -> Dataset:
    """The sets as one; with ``split``, only that part of each."""
    return merge_datasets([d.part(split) if split else d for d in sets.values()])
