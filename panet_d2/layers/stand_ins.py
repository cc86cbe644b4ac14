"""What code that checks a module's exact class needs to know about ``accelerate``."""

from torch import nn

__all__ = ["STOCK_TYPES", "stock_type"]

# Each class of the fast path, and the class that it stands in for. ``panet_d2.fast`` fills it.
STOCK_TYPES: dict[type, type] = {}


def stock_type(module: nn.Module | None) -> type:
    """``type(module)`` as it was before ``accelerate``. A user's subclass stays itself."""
    return STOCK_TYPES.get(type(module), type(module))
