"""Which images and labels a model was trained and validated on.

The record is ``ModelCard.data``, so it travels in every checkpoint. It holds digests, no names::

    {"train": ENTRIES, "val": [ENTRIES, ...], "unused": "IMAGE ...", "earlier": "IMAGE ..."}

ENTRIES is a text with ``PATH:IMAGE:LABELS`` for each image. ``unused`` has the near-copies that the
holdout left on neither side. ``earlier`` has the images that the weights learnt from before: those
of the starting model, and those since taken out of the data.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from ..data.dataset import Dataset, Record
from ..data.holdout import Cut, hold_out, hold_out_by_name
from ..data.identity import image_digest, labels_digest
from ..data.splits import Splits, read_sets, read_splits
from ..inference.onnx_model import OnnxModel, is_onnx
from ..progress import progress_bar
from ..weights.checkpoint import ModelCard, read_checkpoint

__all__ = [
    "DataRecord",
    "card_of",
    "holdout_of",
    "images_to_score",
    "newly_held_out",
    "record_data",
    "same_training_data",
    "training_edits",
    "validated_among",
    "validation_edits",
    "validation_sets",
]

DataRecord = dict[str, Any]


class _Entry(NamedTuple):
    path: str
    image: str
    labels: str


def _path(record: Record) -> str:
    return hashlib.sha256(os.fsencode(record["file_name"])).hexdigest()[:12]


def _images(records: list[Record]) -> list[str]:
    threads = ThreadPoolExecutor(4)
    try:
        digests = threads.map(image_digest, (record["file_name"] for record in records))
        return [d[:16] for d in progress_bar(digests, "identifying", total=len(records))]
    finally:
        threads.shutdown(cancel_futures=True)


def _entries(dataset: Dataset) -> list[_Entry]:
    return [
        _Entry(_path(record), image, labels_digest(dataset, record)[:12])
        for record, image in zip(dataset.records, _images(dataset.records), strict=True)
    ]


def _parse(*texts: str) -> list[_Entry]:
    return [_Entry(*entry.split(":")) for text in texts for entry in text.split()]


def _learnt(data: DataRecord) -> set[str]:
    return {entry.image for entry in _parse(data["train"])} | set(data["earlier"].split())


def _validated(data: DataRecord) -> set[str]:
    return {entry.image for entry in _parse(*data["val"])}


def _unused(data: DataRecord) -> set[str]:
    return set(data.get("unused", "").split())


def record_data(splits: Splits, start: DataRecord | None = None) -> DataRecord:
    """The record of a run on ``splits``, which starts from weights with the record ``start``."""

    def text(dataset: Dataset) -> str:
        return " ".join(":".join(entry) for entry in _entries(dataset))

    val = [text(dataset) for dataset in splits.val.values()]
    unused = " ".join(_images(splits.unused))
    data = {"train": text(splits.train), "val": val, "unused": unused, "earlier": ""}
    return data | {"earlier": " ".join(sorted(_learnt(start) - _learnt(data))) if start else ""}


def card_of(model: str | Path) -> ModelCard | None:
    """That of a checkpoint, a run folder or an ONNX file; None if another tool wrote it."""
    return OnnxModel(model).card if is_onnx(model) else read_checkpoint(model).card


def holdout_of(card: ModelCard | None) -> Cut:
    """A cut that leaves each of a run's images on its side. New images are for training."""
    if not card:
        return hold_out
    if not card.data:  # Format 1 kept no record, and cut by the file names.
        return hold_out_by_name
    held, learnt = _parse(*card.data["val"]), _learnt(card.data)
    held_images, held_paths = {entry.image for entry in held}, {entry.path for entry in held}
    trained_paths = {entry.path for entry in _parse(card.data["train"])}
    unused = _unused(card.data)

    def cut(dataset: Dataset, share: float) -> tuple[Dataset, Dataset]:
        sides: tuple[list[Record], list[Record]] = [], []
        known = False
        for record, image in zip(dataset.records, _images(dataset.records), strict=True):
            # The content outlasts a move, and the path outlasts an edit.
            if (image in held_images) != (image in learnt):
                sides[image in held_images].append(record)
            elif image not in unused:
                sides[_path(record) in held_paths].append(record)
            known = known or image in learnt or _path(record) in trained_paths
        if not (known or sides[True]):
            return hold_out(dataset, share)
        if not sides[True]:
            raise ValueError(
                f"{dataset.source} has none of the run's validation images, and a new holdout "
                "would have images that it trained on; give validation data"
            )
        return dataset.with_records(sides[False]), dataset.with_records(sides[True])

    return cut


def _some(records: list[Record]) -> str:
    names = [Path(record["file_name"]).name for record in records[:3]]
    return f"{len(records)} ({', '.join([*names, *['...'] * (len(records) > 3)])})"


def _edits(kind: str, before: list[_Entry], datasets: Iterable[Dataset]) -> list[str]:
    """Moving or renaming an image, or renumbering its labels, is no edit."""
    left = Counter((entry.image, entry.labels) for entry in before)
    unmatched = []
    for dataset in datasets:
        for record, entry in zip(dataset.records, _entries(dataset), strict=True):
            if left[entry.image, entry.labels]:
                left[entry.image, entry.labels] -= 1
            else:
                unmatched.append((record, entry))
    images, paths = {image for image, _ in +left}, {entry.path for entry in before}
    found: dict[str, list[Record]] = {"with other labels": [], "with other pixels": [], "added": []}
    relabelled, repainted, added = found.values()
    for record, entry in unmatched:
        group = relabelled if entry.image in images else repainted if entry.path in paths else added
        group.append(record)
    edits = [f"{kind} images {what}: {_some(edited)}" for what, edited in found.items() if edited]
    gone = left.total() - len(relabelled) - len(repainted)
    return edits + [f"{kind} images removed: {gone}"] * (gone > 0)


def training_edits(data: DataRecord, dataset: Dataset) -> list[str]:
    """How the training data differs from the record, in words."""
    return _edits("training", _parse(data["train"]), [dataset])


def validation_edits(data: DataRecord, datasets: dict[str, Dataset]) -> list[str]:
    return _edits("validation", _parse(*data["val"]), datasets.values())


def validated_among(data: DataRecord, dataset: Dataset) -> int:
    """How many of these images the run validated on."""
    validated = _validated(data)
    return sum(image in validated for image in _images(dataset.records))


def same_training_data(first: DataRecord, second: DataRecord) -> bool:
    one, other = (sorted(entry[1:] for entry in _parse(d["train"])) for d in (first, second))
    return one == other


def newly_held_out(start: DataRecord, splits: Splits) -> str:
    """Names the validation images that only the starting weights trained on; empty if none."""
    suspects = _learnt(start) - _validated(start) - set(_images(splits.train.records))
    records = [record for dataset in splits.val.values() for record in dataset.records]
    found = [r for r, image in zip(records, _images(records), strict=True) if image in suspects]
    return _some(found) if found else ""


def validation_sets(cfg: CfgNode, card: ModelCard | None) -> dict[str, Dataset]:
    """The validation data that a config names. A holdout is the one that the model had."""
    if cfg.DATASETS.TEST:
        return {name: dataset.part("val") for name, dataset in read_sets(cfg, "TEST").items()}
    return read_splits(cfg, cut=holdout_of(card)).val if cfg.DATASETS.HOLDOUT else {}


def _record_of(card: ModelCard) -> DataRecord | None:
    """For a model without a record, that of the data that its config names, if it is here."""
    cfg, names = card.cfg, card.cfg.DATASETS.TRAIN
    if card.data or not (names and all(map(os.path.exists, names))):
        return card.data
    try:
        return record_data(read_splits(cfg, cut=hold_out_by_name))
    except ValueError:
        return None


def images_to_score(
    dataset: Dataset, cards: dict[str, ModelCard], *, all_images: bool = False
) -> tuple[Dataset, list[str]]:
    """Leave out the images that any of these models trained on. Also returns what to tell users.

    They stay if there is nothing else to score, or if the run itself validated on them.
    """
    notes, learnt, unvalidated = [], set(), set()
    for name, card in cards.items():
        if data := _record_of(card):
            learnt |= _learnt(data)
            unvalidated |= (_learnt(data) | _unused(data)) - _validated(data)
            if not card.data:
                notes.append(
                    f"{name} has no record of its training images; they are taken to be those "
                    "that its config gives today."
                )
        else:
            notes.append(f"{name} has no record of its training images, so some may be scored.")
    if not learnt:
        return dataset, notes
    pairs = list(zip(dataset.records, _images(dataset.records), strict=True))
    kept = [pair for pair in pairs if pair[1] not in unvalidated]
    unseen = dataset.with_records([record for record, image in kept if image not in learnt])
    if all_images or not unseen.objects():
        kept = pairs
    if len(kept) < len(pairs):
        notes.append(
            f"{len(pairs) - len(kept)} of the {len(pairs)} images of {dataset.source} are training "
            "images or their near-copies, and are left out; --all-images scores them too."
        )
    if seen := sum(image in learnt for _, image in kept):
        notes.append(
            f"{seen} of the {len(kept)} images scored were trained on, which inflates the scores."
        )
    return dataset.with_records([record for record, _ in kept]), notes
