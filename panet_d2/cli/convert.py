"""``panet convert``."""

import logging
from argparse import Namespace
from pathlib import Path

from ..config import load_config, parse_overrides
from ..inference.build import load_model
from ..output_folder import output_file
from ..weights.checkpoint import write_checkpoint

__all__ = ["run"]

logger = logging.getLogger(__name__)


def run(args: Namespace) -> None:
    output = Path(args.output)
    if output.suffix != ".pth" or output.resolve() == Path(args.checkpoint).resolve():
        raise ValueError(f"--output must be another file that ends in .pth, and {output} is not")
    with output_file(output) as draft:
        # Loading into the model is what shows that every key has its place.
        cfg = load_config(args.config) if args.config else None
        model, card = load_model(args.checkpoint, parse_overrides(args.settings), cfg=cfg)
        write_checkpoint(draft, model.state_dict(), card)
    logger.info(
        "Wrote %s: %s with %d classes", output, card.cfg.MODEL.BACKBONE.NAME, len(card.classes)
    )
