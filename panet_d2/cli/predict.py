"""``panet predict``."""

import logging
from argparse import Namespace

from ..prediction.predict import predict
from .options import keywords

__all__ = ["run"]

logger = logging.getLogger(__name__)


def run(args: Namespace) -> int:
    done = predict(**keywords(args))
    if done.failed:
        logger.error("%d of the input files could not be done", len(done.failed))
    logger.info("%s", done)
    return 1 if done.failed else 0
