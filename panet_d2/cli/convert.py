"""``panet convert``."""

import logging
from argparse import Namespace
from pathlib import Path

from ..config import load_config, parse_overrides
from ..data.splits import read_checked
from ..data.writers import write_dataset
from ..inference.build import load_model
from ..output_folder import output_file
from ..weights.checkpoint import write_checkpoint

__all__ = ["run"]

logger = logging.getLogger(__name__)

_WEIGHTS = (".pth", ".pt", ".pkl", ".safetensors")


def run(args: Namespace) -> None:
    is_model = any(name.lower().endswith(_WEIGHTS) for name in (args.source, args.output))
    if is_model or args.config or args.settings:
        _convert_checkpoint(args)
    else:
        _convert_dataset(args)


def _convert_dataset(args: Namespace) -> None:
    dataset = read_checked(args.source, args.masks, skip_bad_images=args.skip_bad_images)
    format = args.format or "coco"
    write_dataset(dataset, args.output, format)
    logger.info("Wrote %s: %d images, as %s", args.output, len(dataset.records), format)


def _convert_checkpoint(args: Namespace) -> None:
    if args.format or args.masks or args.skip_bad_images:
        raise ValueError(
            "--format, --masks and --skip-bad-images are for a dataset; a .pth file, --config and "
            "settings are for a checkpoint"
        )
    output = Path(args.output)
    if output.suffix != ".pth" or output.resolve() == Path(args.source).resolve():
        raise ValueError(f"--output must be another file that ends in .pth, and {output} is not")
    with output_file(output) as draft:
        # Loading into the model is what shows that every key has its place.
        cfg = load_config(args.config) if args.config else None
        model, card = load_model(args.source, parse_overrides(args.settings), cfg=cfg)
        write_checkpoint(draft, model.state_dict(), card)
    logger.info(
        "Wrote %s: %s with %d classes", output, card.cfg.MODEL.BACKBONE.NAME, len(card.classes)
    )
