"""What may differ between a checkpoint and the run that goes on from it."""

import logging

from ..config import dump_config, parse_config
from ..config.node import flatten, same
from ..data.splits import Splits
from ..evaluation.data_record import newly_held_out, training_edits, validation_edits
from ..weights.checkpoint import Checkpoint, ModelCard

__all__ = ["changed_settings", "data_edits", "warn_of_seen_images"]

logger = logging.getLogger(__name__)
_LOCAL = ("MODEL.DEVICE", "MODEL.WEIGHTS", "OUTPUT_DIR")
_FIXED = ("MODEL.", "SOLVER.OPTIMIZER", "SOLVER.IMS_PER_BATCH", "INPUT.FORMAT")
_TUNABLE = ("_TEST", "_TRAIN", "BATCH_SIZE_PER_IMAGE")


def changed_settings(before: ModelCard, now: ModelCard) -> list[str]:
    """Name the config keys that changed, and refuse those that a run cannot change."""
    if before.classes != now.classes:
        raise ValueError(f"The run has the classes {before.classes}, and the data {now.classes}")
    old = dict(flatten(before.cfg))
    new = parse_config(dump_config(now.cfg), "The config")  # As a checkpoint would hold it.
    changes = {
        key: f"{key} from {old[key]} to {value}"
        for key, value in flatten(new)
        if key not in _LOCAL and not same(old.get(key, value), value)
    }
    fixed = [key for key in changes if key.startswith(_FIXED) and not key.endswith(_TUNABLE)]
    if refused := [changes[key] for key in fixed]:
        raise ValueError(f"A run cannot resume with another model or batch: {'; '.join(refused)}")
    if changes:
        logger.warning("Changed since the checkpoint: %s", "; ".join(changes.values()))
    return list(changes)


def data_edits(before: ModelCard, splits: Splits) -> list[str]:
    """Name the edits to the data, and refuse to validate on images that were trained on."""
    if not before.data:
        logger.info("The checkpoint has no record of its data, so edits up to now go unnoticed")
        return []
    if seen := newly_held_out(before.data, splits):
        raise ValueError(
            f"The run trained on images that are now for validation: {seen}. Take them out of the "
            "validation data, or start a new run"
        )
    edits = training_edits(before.data, splits.train) + validation_edits(before.data, splits.val)
    if edits:
        logger.warning("The data has changed since the checkpoint: %s", "; ".join(edits))
    return edits


def warn_of_seen_images(start: Checkpoint, splits: Splits) -> None:
    if start.card and start.card.data and (seen := newly_held_out(start.card.data, splits)):
        logger.warning(
            "%s trained on validation images, which inflates the scores: %s", start.path, seen
        )
