"""The training and validation data that a config names, read and checked."""

import logging
from dataclasses import dataclass, field

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from .dataset import Dataset, Record
from .formats import read_dataset
from .holdout import Cut, hold_out, hold_out_by_name
from .likeness import copies_among
from .merge import merge_datasets, separate_image_ids
from .names import plain_text
from .semantic import as_task

__all__ = [
    "Splits",
    "match_classes",
    "read_checked",
    "read_sets",
    "read_splits",
    "register_dataset",
]

logger = logging.getLogger(__name__)


@dataclass
class Splits:
    train: Dataset
    val: dict[str, Dataset]
    unused: list[Record] = field(default_factory=list)  # The holdout left them on neither side.
    tiles: Dataset | None = None  # of the training images, where those are too large
    val_tiles: Dataset | None = None  # of a few validation images, for their loss

    @property
    def learnt_from(self) -> Dataset:
        return self.tiles or self.train

    @property
    def for_losses(self) -> Dataset:
        return self.val_tiles or next(iter(self.val.values()))

    def as_task(self, *, semantic: bool) -> "Splits":
        val = {name: as_task(dataset, semantic=semantic) for name, dataset in self.val.items()}
        return Splits(as_task(self.train, semantic=semantic), val, self.unused)


def read_checked(source: str, masks: str = "", *, skip_bad_images: bool = False) -> Dataset:
    """Read a dataset, raise on a fault, and log the other findings."""
    dataset = read_dataset(source, masks, skip_bad_images=skip_bad_images).require_usable()
    for finding in dataset.findings:
        lossy = finding.skippable or (finding.severity == "repair" and finding.objects_left_out)
        logger.log(logging.WARNING if lossy else logging.INFO, "%s", finding)
    return dataset


def read_sets(cfg: CfgNode, key: str) -> dict[str, Dataset]:
    """Each set of ``DATASETS.TRAIN`` or ``DATASETS.TEST``, whole, with its own label maps."""
    names, masks = cfg.DATASETS[key], cfg.DATASETS[f"{key}_MASKS"]
    if masks and len(masks) != len(names):
        raise ValueError(
            f"DATASETS.{key}_MASKS has {len(masks)} folders for the {len(names)} sets of "
            f'DATASETS.{key}; give one for each, and "" for a set that needs none'
        )
    return {
        name: read_checked(name, folder, skip_bad_images=cfg.DATASETS.SKIP_BAD_IMAGES)
        for name, folder in zip(names, masks or [cfg.DATASETS.MASKS] * len(names), strict=True)
    }


def read_splits(cfg: CfgNode, cut: Cut = hold_out) -> Splits:
    """``cut`` makes the holdout. A run that goes on passes one that gives the holdout it had."""
    names = cfg.DATASETS
    if not names.TRAIN:
        raise ValueError("There is no training data: give --data, or set DATASETS.TRAIN")
    sets = list(read_sets(cfg, "TRAIN").values())
    val = {name: dataset.part("val") for name, dataset in read_sets(cfg, "TEST").items()}
    # In format 1, several training sets had one holdout, even if they came with their own splits.
    own_splits = len(sets) == 1 or cut is not hold_out_by_name
    if names.TEST or not names.HOLDOUT or not own_splits:
        sets = [dataset.part("train") for dataset in sets]
    unsplit = [record for dataset in sets if not dataset.is_split for record in dataset.records]
    for record in unsplit:
        record.pop("split", None)
    whole = merge_datasets(sets)
    train = whole.part("train")
    unused: list[Record] = []
    if not names.TEST and names.HOLDOUT:
        held = whole.part("val").records if whole.is_split else []
        if held:
            logger.info("Validating on the data's own validation split")
        if unsplit:
            rest, holdout = cut(train.with_records(unsplit), names.HOLDOUT)
            logger.info(
                "No validation data was given: %d images are held out", len(holdout.records)
            )
            gone = set(map(id, unsplit)) - set(map(id, rest.records))
            train = train.with_records([r for r in train.records if id(r) not in gone])
            gap = gone - set(map(id, holdout.records))
            unused = [record for record in unsplit if id(record) in gap]
            val = {"holdout": holdout.with_records(held + holdout.records)}
            separate_image_ids(val["holdout"].records)
        else:
            val = {"val": whole.part("val")}
    if not train.objects():
        raise ValueError(f"{train.source} has no objects to learn from")
    for dataset in val.values():
        match_classes(train.classes if train.named else [], dataset, warn=True)
        _warn_of_flaws(train, dataset)
    return Splits(train, val, unused)


def _warn_of_flaws(train: Dataset, val: Dataset) -> None:
    if leaked := copies_among(val.records, train.records):
        message = "%d validation images are also trained on, which inflates AP; one is %s"
        logger.warning(message, len(leaked), leaked[0])
    learnt, scored = ({d.classes[a["category_id"]] for a in d.objects()} for d in (train, val))
    if unlearnt := sorted(scored.intersection(train.classes) - learnt):
        logger.warning("No training image has these classes, so they score 0: %s", unlearnt)
    if train.named and val.named and (unscored := sorted(learnt - scored)):
        message = "No validation image has these %d classes, so they are not scored: %s"
        logger.info(message, len(unscored), ", ".join(unscored[:10]))


def match_classes(classes: list[str], dataset: Dataset, *, warn: bool = False) -> list[int | None]:
    """For each of a model's classes, the index of the dataset's class of that name, if any."""
    classes = [plain_text(name) for name in classes]
    nameless = not dataset.named or classes in ([], ["object"])
    if nameless and len(dataset.classes) == 1 and len(classes) <= 1:
        return [0]
    present = {dataset.classes[annotation["category_id"]] for annotation in dataset.objects()}
    unknown = sorted(present - set(classes))
    spellings = {name.casefold() for name in classes if name not in present}
    if unknown and (len(unknown) == len(present) or spellings & {n.casefold() for n in unknown}):
        raise ValueError(
            f"{dataset.source} has the classes {unknown}, but the model's are {classes}; "
            "classes are matched by name"
        )
    if unknown and warn:
        logger.warning(
            "The model lacks these classes of %s, which score 0: %s", dataset.source, unknown
        )
    return [dataset.classes.index(name) if name in dataset.classes else None for name in classes]


def register_dataset(
    name: str, source: str, masks: str = "", *, skip_bad_images: bool = False
) -> Dataset:
    """Enter data of any supported format in detectron2's catalogs, for use with its own tools."""
    dataset = read_checked(source, masks, skip_bad_images=skip_bad_images)
    if dataset.semantic:
        raise ValueError(f"{source} is semantic; register it with detectron2's load_sem_seg")
    DatasetCatalog.register(name, lambda: dataset.records)
    MetadataCatalog.get(name).set(thing_classes=dataset.classes, **dataset.metadata)
    return dataset
