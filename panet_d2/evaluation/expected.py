"""``TEST.EXPECTED_RESULTS``, for callers that must not be ended by ``sys.exit``."""

from collections.abc import Iterator
from contextlib import contextmanager

from detectron2.config import CfgNode

__all__ = ["unexpected_results"]


@contextmanager
def unexpected_results(cfg: CfgNode) -> Iterator[None]:
    """In this block, the exit of detectron2's ``verify_results`` becomes an error."""
    try:
        yield
    except SystemExit as failure:
        expected = cfg.TEST.EXPECTED_RESULTS
        raise ValueError(f"The scores miss TEST.EXPECTED_RESULTS {expected}") from failure
