"""The one line that says why a fast path is not taken after all."""

import logging

__all__ = ["give_way"]

logger = logging.getLogger(__name__)


def give_way(what: str, error: Exception) -> None:
    reason = next(iter(str(error).strip().splitlines()), "")
    logger.warning("%s gives way to the plain path (%s: %s)", what, type(error).__name__, reason)
