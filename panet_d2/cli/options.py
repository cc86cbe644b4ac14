"""From parsed arguments to the keyword arguments of the library's verbs."""

from argparse import Namespace
from typing import Any

__all__ = ["keywords"]


def keywords(args: Namespace, *left_out: str) -> dict[str, Any]:
    """Each option has the name of its argument. ``left_out`` are those that concern printing."""
    ours = {"verb", "takes_settings", *left_out}
    return {name: value for name, value in vars(args).items() if name not in ours}
