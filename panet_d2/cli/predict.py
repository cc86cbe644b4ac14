"""``panet predict``."""

import logging
from argparse import Namespace

from ..prediction.predict import predict

__all__ = ["run"]

logger = logging.getLogger(__name__)
_OPTIONS = "save", "format", "track", "threshold", "classes", "tile", "config", "settings"


def run(args: Namespace) -> int:
    options = {name: getattr(args, name) for name in _OPTIONS}
    done = predict(args.model, args.inputs, args.output, **options)
    logger.info("%s", done)
    return 1 if done.failed else 0
