"""Setting config values: the user's, and those that are chosen for them."""

import ast
import copy
import difflib
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg

from .keys import DEFAULTS
from .lazy import is_lazy, override_lazy, refuse_unused
from .node import PYTHON, Config, Origin, Rank, flatten, plain, same

__all__ = [
    "DEFAULT",
    "GIVEN",
    "add_missing_keys",
    "add_panet_config",
    "apply_overrides",
    "as_config",
    "choose",
    "default_config",
    "on_gpu",
    "require",
    "with_options",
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
    defaults = _defaults()
    for key, value in list(flatten(twin)):
        # A project may have a key of the same name as one of ours, for a value of another kind.
        regular = _regular(plain(value), None if key in DEFAULTS else defaults.get(key))
        if repr(regular) != repr(value):
            twin.put(key, regular, PYTHON)
    if not isinstance(cfg, Config):
        stock = Origin(Rank.PROJECT, "Your config") if project else DEFAULT
        for key, default in defaults.items():
            if same(value := twin.value(key), default):
                twin.put(key, value, DEFAULT if key in DEFAULTS else stock)
    return twin


def _regular(value: Any, default: Any) -> Any:
    """A value in the form of the default, if it is in another one that detectron2 takes too.

    Examples are ``DATASETS.TRAIN = "name"`` and ``MODEL.WEIGHTS = None``.
    """
    is_sequence = isinstance(value, tuple | list)
    if isinstance(default, tuple | list) and not is_sequence:
        return type(default)([] if value in (None, "") else [value])
    if isinstance(default, str) and value is None:
        return ""
    if type(default) is int and is_sequence and len(value) == 1:
        return value[0]
    if type(default) is int and type(value) is float and value.is_integer():
        return int(value)
    if type(default) is bool and type(value) is int and value in (0, 1):
        return bool(value)
    return value


def default_config() -> Config:
    """detectron2's defaults and ours, on the device that this machine has."""
    cfg = as_config(get_cfg())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.put("MODEL.DEVICE", device, Origin(Rank.DEFAULT, "This machine"))
    cfg.put("DATALOADER.FILTER_EMPTY_ANNOTATIONS", False, DEFAULT)
    return cfg


def on_gpu(cfg: CfgNode) -> bool:
    return cfg.MODEL.DEVICE.startswith("cuda")


def apply_overrides(cfg: Config, overrides: Mapping[str, Any], origin: Origin = GIVEN) -> None:
    """Set dotted keys. Text is read as a Python literal, unless the key itself holds text.

    Keys in lower case, such as ``model.backbone.norm``, are those of a LazyConfig.
    """
    current = dict(flatten(cfg))
    if is_lazy(cfg):
        of_lazy = {key: value for key, value in overrides.items() if key[:1].islower()}
        plain = {key: value for key, value in overrides.items() if key not in of_lazy}
        if origin.rank == Rank.USER:
            refuse_unused(k for k in plain if k in current and str(plain[k]) != str(current[k]))
        overrides = (override_lazy(cfg, of_lazy) if of_lazy else {}) | plain
    for key, given in overrides.items():
        if key not in current:
            close = difflib.get_close_matches(key, current, n=1)
            raise ValueError(
                f"Unknown config key {key}" + (f"; did you mean {close[0]}?" if close else "")
            )
        value = _like(current[key], given)
        # A program's own record holds what it ran with, and Python checks no assignment's type.
        is_record = origin.dumped or origin.rank == Rank.CHECKPOINT
        numbers = all(isinstance(number, int | float | None) for number in (value, current[key]))
        if not (_fits(value, current[key], key) or (is_record and numbers)):
            raise ValueError(f"{key} takes a value like {current[key]!r}, not {given!r}")
        cfg.put(key, value, origin)


def with_options(settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, and the keys that options such as ``--tile`` stand for. None is not given."""
    given = {key: value for key, value in options.items() if value is not None}
    for key, value in given.items():
        if value != () and key in settings and _like(value, settings[key]) != value:
            raise ValueError(f"{key} is given both as a setting and by its option; give it once")
    return given | dict(settings)


def _like(default: Any, given: Any) -> Any:
    """``given`` as a value of the default's type, if it stands for one."""
    value = given = plain(given)
    if isinstance(given, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = ast.literal_eval(given)
    if isinstance(default, str) and given is not None:
        return value if isinstance(value, str) else str(given)
    if isinstance(default, bool) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if type(default) is float and type(value) is int:
        return float(value)
    value = _regular(value, default)
    return type(default)(value) if isinstance(default, tuple | list) else value


def _fits(value: Any, current: Any, key: str) -> bool:
    if value is None:  # For a part's weight decay, it means the same as that of the rest.
        return key.startswith("SOLVER.WEIGHT_DECAY_") or _defaults().get(key) is None
    return current is None or type(value) is type(current)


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
