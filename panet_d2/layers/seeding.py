"""Initial weights that do not disturb the other layers'."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

__all__ = ["separate_random_stream"]


@contextmanager
def separate_random_stream() -> Iterator[None]:
    """PANet's own layers draw from this, so under one seed the rest equal Mask R-CNN's."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")))
        yield
