"""Setting config values: the user's, and those that are chosen for them."""

import ast
import copy
import difflib
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg

from .keys import DEFAULTS
from .lazy import is_lazy, override_lazy, refuse_unused
from .node import Config, Origin, Rank, flatten, same

__all__ = [
    "DEFAULT",
    "GIVEN",
    "add_missing_keys",
    "add_panet_config",
    "apply_overrides",
    "as_config",
    "choose",
    "default_config",
    "require",
]

logger = logging.getLogger(__name__)
DEFAULT, GIVEN = Origin(Rank.DEFAULT, "Default"), Origin(Rank.USER, "Your settings")


def add_panet_config(cfg: CfgNode) -> None:
    """Add this package's keys to a detectron2 config. Keys that are already there are kept."""
    if not isinstance(cfg.SOLVER, Config):  # So that it can refuse a trainer that ignores our keys.
        cfg["SOLVER"] = Config.copy_of(cfg.SOLVER)
    add_missing_keys(cfg, DEFAULTS)


def add_missing_keys(cfg: CfgNode, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node.setdefault(parent, type(cfg)())
        node.setdefault(name, copy.copy(value))


def _defaults() -> dict[str, Any]:
    return dict(flatten(get_cfg())) | DEFAULTS


def as_config(cfg: CfgNode, *, project: bool = False) -> Config:
    """An unfrozen copy with our keys. In a plain config, what is not a default is the user's.

    Args:
        project: detectron2's defaults in a plain config are the user's too.
    """
    twin = Config.copy_of(cfg)
    add_panet_config(twin)
    if not isinstance(cfg, Config):
        stock = Origin(Rank.PROJECT, "Your config") if project else DEFAULT
        for key, default in _defaults().items():
            if same(value := twin.value(key), default):
                twin.put(key, value, DEFAULT if key in DEFAULTS else stock)
    return twin


def default_config() -> Config:
    """detectron2's defaults and ours, on the device that this machine has."""
    cfg = as_config(get_cfg())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.put("MODEL.DEVICE", device, Origin(Rank.DEFAULT, "This machine"))
    cfg.put("DATALOADER.FILTER_EMPTY_ANNOTATIONS", False, DEFAULT)
    return cfg


def apply_overrides(cfg: Config, overrides: Mapping[str, Any], origin: Origin = GIVEN) -> None:
    """Set dotted keys. Text is read as a Python literal, unless the key itself holds text.

    Keys in lower case, such as ``model.backbone.norm``, are those of a LazyConfig.
    """
    current = dict(flatten(cfg))
    if is_lazy(cfg):
        own = {key: value for key, value in overrides.items() if key[:1].islower()}
        plain = {key: value for key, value in overrides.items() if key not in own}
        if origin.rank == Rank.USER:
            refuse_unused(k for k in plain if k in current and str(plain[k]) != str(current[k]))
        overrides = (override_lazy(cfg, own) if own else {}) | plain
    for key, given in overrides.items():
        if key not in current:
            close = difflib.get_close_matches(key, current, n=1)
            raise ValueError(
                f"Unknown config key {key}" + (f"; did you mean {close[0]}?" if close else "")
            )
        cfg.put(key, _like(current[key], given, key), origin)


def _like(default: Any, given: Any, key: str) -> Any:
    """``given`` as a value of the default's type."""
    value = given = str(given) if isinstance(given, Path) else given
    if isinstance(given, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = ast.literal_eval(given)
    elif isinstance(given, tuple | list):
        value = [str(item) if isinstance(item, Path) else item for item in given]
    if isinstance(default, str):
        return value if isinstance(value, str) else "" if given is None else str(given)
    if isinstance(default, tuple | list):
        return type(default)(value if isinstance(value, tuple | list) else [value])
    if isinstance(default, bool) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if type(default) is float and type(value) is int:
        return float(value)
    if default is None or value is None or type(value) is type(default):
        return value
    raise ValueError(f"{key} takes a value like {default!r}, not {given!r}")


def choose(
    cfg: Config,
    values: Mapping[str, Any],
    reason: str,
    rank: Rank = Rank.RECIPE,
    *,
    warn: bool = False,
) -> None:
    """Set those of ``values`` that nothing of a higher rank has set, and log what changes.

    Args:
        warn: say so if the user's own value stands against one of them.
    """
    before = {key: cfg.value(key) for key in values}
    free = {key: value for key, value in values.items() if cfg.origin(key).rank <= rank}
    apply_overrides(cfg, free, Origin(rank, reason))
    if changes := [
        f"{key} {cfg.value(key)}" for key in free if not same(cfg.value(key), before[key])
    ]:
        logger.info("%s: %s", reason, ", ".join(changes))
    kept = [key for key in values if cfg.is_users(key) and not same(before[key], values[key])]
    if warn and kept:
        listed = ", ".join(f"{key} {before[key]!r} (not {values[key]!r})" for key in kept)
        logger.warning("%s: your own values stay, namely %s", reason, listed)


def require(cfg: Config, values: Mapping[str, Any], reason: str) -> None:
    """Set values that have no alternative. It is an error if the user has set others."""
    for key, value in values.items():
        if cfg.origin(key).rank == Rank.USER and not same(cfg.value(key), value):
            raise ValueError(
                f"{reason}: {key} must be {value!r}, and you set it to {cfg.value(key)!r}"
            )
    choose(cfg, values, reason, Rank.PROJECT if any(map(cfg.is_users, values)) else Rank.DATA)
