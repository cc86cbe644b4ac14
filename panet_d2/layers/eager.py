"""Telling an ordinary pass from one that is being recorded as a graph."""

import torch

__all__ = ["is_eager"]


def is_eager() -> bool:
    return not (torch.jit.is_tracing() or torch.compiler.is_compiling())
