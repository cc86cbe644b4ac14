"""``panet label``."""

import logging
import shlex
from argparse import Namespace

from ..data.splits import read_checked
from ..labelling.from_boxes import label_dataset
from ..labelling.sam import DEFAULT_MODEL

__all__ = ["run"]

logger = logging.getLogger(__name__)


def run(args: Namespace) -> None:
    done = label_dataset(
        read_checked(args.data, skip_bad_images=args.skip_bad_images),
        args.output,
        args.format,
        model=args.model or DEFAULT_MODEL,
        device=args.device,
        replace=args.replace,
    )
    message = "Wrote %s: %d images with %d model-labelled masks. To see some, run\n  %s"
    check = shlex.join(["panet", "check", args.output, "--sheet", "samples.jpg"])
    logger.info(message, args.output, done.images, done.masks, check)
