"""Cutting a validation share from a dataset."""

import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from .dataset import Dataset, Record, objects_in
from .likeness import alike, contents, in_name_order, thumbnails

__all__ = ["Cut", "hold_out", "hold_out_by_name"]

logger = logging.getLogger(__name__)

Cut = Callable[[Dataset, float], tuple[Dataset, Dataset]]
Links = Iterable[tuple[int, np.ndarray]]

_MOST_LEFT_OUT = 0.25


def hold_out(dataset: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """A training part and a validation part, the same every time and in any order of the images.

    Copies and near-identical images stay on one side, and classes are on both where they can be.
    """
    _require_possible(dataset, share, sum(bool(r["annotations"]) for r in dataset.records))
    order = in_name_order([record["file_name"] for record in dataset.records])
    records = [dataset.records[index] for index in order]
    files = [record["file_name"] for record in records]
    groups, cut_links = _groups(records, files, share)
    labelled = [g for g in groups if any(records[index]["annotations"] for index in g)]
    _require_possible(dataset, share, len(labelled))
    empty = [g for g in groups if not any(records[index]["annotations"] for index in g)]
    held = np.zeros(len(records), bool)
    for group in [*_choose(records, labelled, share, least=1), *_choose(records, empty, share)]:
        held[group] = True
    trained = ~held & ~_gap(held, cut_links(), files)
    side = {id(r): (trained[index], held[index]) for index, r in enumerate(records)}
    train, val = ([r for r in dataset.records if side[id(r)][part]] for part in (0, 1))
    return dataset.with_records(train), dataset.with_records(val)


def hold_out_by_name(dataset: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """The holdout of a run of format 1, which goes by the file names alone."""
    groups = sorted({_name_hash(record) for record in dataset.records})
    labelled = sorted({_name_hash(record) for record in dataset.records if record["annotations"]})
    _require_possible(dataset, share, len(labelled))
    empty = sorted(set(groups) - set(labelled))
    count = min(max(round(len(labelled) * share), 1), len(labelled) - 1)
    held = {*labelled[:count], *empty[: round(len(empty) * share)]}
    return (
        dataset.with_records([r for r in dataset.records if _name_hash(r) not in held]),
        dataset.with_records([r for r in dataset.records if _name_hash(r) in held]),
    )


def _require_possible(dataset: Dataset, share: float, labelled: int) -> None:
    if labelled < 2 or not 0 < share < 1:
        raise ValueError(
            f"Cannot hold out a share of {share} (DATASETS.HOLDOUT) from the {labelled} different "
            f"labelled images of {dataset.source}; give validation data, or set it to 0"
        )


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _name_hash(record: Record) -> str:
    """Roboflow's augmented copies of one photo share it."""
    return _hash(Path(record["file_name"]).name.split(".rf.")[0])


def _joined(owner: np.ndarray, links: Links) -> np.ndarray:
    """Each image's group, as its first member, once the linked ones are joined."""
    owner = owner.copy()
    for one, others in links:
        owners = np.unique(owner[np.append(others, one)])
        if len(owners) > 1:
            owner[np.isin(owner, owners)] = owners[0]
    return owner


def _sharing(keys: Sequence) -> list[list[int]]:
    members = defaultdict(list)
    for index, key in enumerate(keys):
        members[key].append(index)
    return list(members.values())


def _groups(
    records: list[Record], files: list[str], share: float
) -> tuple[list[list[int]], Callable[[], Links]]:
    """The images that go together, and the links between near-copies that had to be cut."""
    photos = [_name_hash(r) if ".rf." in f else f for r, f in zip(records, files, strict=True)]
    same = [group for keys in (contents(files), photos) for group in _sharing(keys) if group[1:]]
    copies = _joined(np.arange(len(files)), ((g[0], np.array(g[1:])) for g in same))
    small = thumbnails(files)
    labelled = np.array([bool(record["annotations"]) for record in records])

    def dominant(owner: np.ndarray) -> np.ndarray:
        """The members of a group that leaves too few other images to hold out, if there is one."""
        inside = owner == np.bincount(owner[labelled]).argmax()
        return inside & ((labelled & ~inside).sum() < max(share * labelled.sum() / 2, 1))

    owner = _joined(copies, alike(small, files))
    if (inside := dominant(owner)).any():
        # A fixed camera makes all its images alike, so compare what moves in front of it.
        small[inside] -= np.median(small[inside], axis=0)
        owner = _joined(copies, alike(small, files))
    if not (inside := dominant(owner)).any():
        return _sharing(owner.tolist()), list
    # It is one long sequence, so hold out stretches of it.
    stretch = max(round(share * inside.sum()), 1)
    places = np.cumsum(inside) - 1
    owner = np.where(inside, len(files) + places[copies] // stretch, owner)
    return _sharing(owner.tolist()), lambda: alike(small, files)


def _choose(
    records: list[Record], groups: list[list[int]], share: float, least: int = 0
) -> list[list[int]]:
    """The groups to hold out. Hashes of the names order them, so most stay as the data grows."""

    def rank(group: list[int]) -> tuple:
        folders = (os.path.basename(os.path.dirname(records[i]["file_name"])) for i in group)
        return min(_name_hash(records[i]) for i in group), min(map(_hash, folders))

    groups = sorted(groups, key=rank)
    classes = [
        {a["category_id"] for i in group for a in objects_in(records[i])} for group in groups
    ]
    having = defaultdict(list)
    for number, present in enumerate(classes):
        for index in present:
            having[index].append(number)
    in_training = Counter({index: len(numbers) for index, numbers in having.items()})
    wanted = max(round(share * sum(map(len, groups))), least)
    held: set[int] = set()

    def spare(number: int) -> bool:
        """Whether training would still have every class, and some image, without this group."""
        more = len(held) + least < len(groups)
        return number not in held and more and all(in_training[c] > 1 for c in classes[number])

    def take(number: int) -> int:
        held.add(number)
        in_training.subtract(classes[number])
        return len(groups[number])

    def least_excess(numbers: Iterable[int], room: int) -> int | None:
        return min(numbers, key=lambda number: max(len(groups[number]), room), default=None)

    room = wanted
    for index, numbers in sorted(having.items(), key=lambda item: (len(item[1]), item[1])):
        # Half of a class of two images is only held out while the share allows it.
        if in_training[index] == len(numbers) and (len(numbers) > 2 or room > 0):
            best = least_excess(filter(spare, numbers), room)
            room -= 0 if best is None else take(best)
    for number in range(len(groups)):
        if len(groups[number]) <= room and spare(number):
            room -= take(number)
    if room > wanted / 2:
        numbers = list(filter(spare, range(len(groups))))
        best = least_excess(numbers or range(len(groups) * least * (not held)), room)
        room -= 0 if best is None else take(best)
    return [groups[number] for number in held]


def _gap(held: np.ndarray, links: Links, files: list[str]) -> np.ndarray:
    """The images to use on neither side, since they are nearly the same as held-out ones."""
    gap = np.zeros_like(held)
    for one, others in links:
        gap[others] |= held[one]
        gap[one] |= held[others].any()
    gap &= ~held
    if gap.sum() > _MOST_LEFT_OUT * (~held).sum():
        message = "%d training images are nearly the same as held-out ones, which inflates scores"
        logger.warning(f"{message}; give validation data from other scenes", gap.sum())
        return np.zeros_like(held)
    if gap.any():
        names = ", ".join(files[index] for index in np.flatnonzero(gap)[:5])
        message = "%d images are not trained on, being nearly the same as held-out ones: %s"
        logger.warning(message, gap.sum(), names)
    return gap
