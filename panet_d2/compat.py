"""Ways round detectron2 and the libraries under it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from detectron2.utils.file_io import PathManager

__all__ = ["optional_import", "quiet_iopath"]


def quiet_iopath() -> None:
    """iopath's telemetry is broken, and says so with a traceback on first use."""
    set_logging: Callable[[bool], None] = getattr(PathManager, "set_logging", lambda _: None)
    set_logging(False)


def optional_import(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module}: run `pip install '.[{extra}]'` in the panet_d2 checkout"
        ) from error
