"""The config keys of this package, and finding, loading and writing configs."""

import copy
import difflib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg

from ..compat import quiet_iopath
from ..files import parse_yaml, read_text
from .keys import DEFAULTS, unused_nodes
from .lazy import read_lazy

__all__ = [
    "add_panet_config",
    "apply_overrides",
    "default_config",
    "dump_config",
    "find_config",
    "flatten",
    "load_config",
    "parse_config",
    "parse_overrides",
    "shipped_configs",
]

# Where the run happens says nothing about the model, and must not travel with it.
_LOCAL_KEYS = ("MODEL.DEVICE",)


def add_panet_config(cfg: CfgNode) -> None:
    """Add this package's keys to a detectron2 config. Keys that are already there are kept."""
    for key, value in DEFAULTS.items():
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node.setdefault(parent, CfgNode())
        node.setdefault(name, copy.copy(value))


def default_config() -> CfgNode:
    """detectron2's defaults and ours, on the device that this machine has."""
    cfg = get_cfg()
    add_panet_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    return cfg


def _configs_folder() -> Path:
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def shipped_configs() -> list[str]:
    """The names that :func:`load_config` takes, such as ``quick/panet``."""
    folder = _configs_folder()
    return sorted(
        p.relative_to(folder).with_suffix("").as_posix() for p in folder.glob("*/**/*.yaml")
    )


def find_config(name: str | Path) -> Path:
    """The file for a path or for the name of a shipped config."""
    shipped = _configs_folder() / str(name).removeprefix("configs/")
    for path in (Path(name), shipped, Path(f"{shipped}.yaml"), Path(f"{shipped}.py")):
        if path.is_file():
            return path
    raise ValueError(f"No config file {name}. Shipped configs: {', '.join(shipped_configs())}")


class _LocalFiles(CfgNode):
    """Reads a config and its bases from disk alone, and only within our limits for YAML."""

    @classmethod
    def _open_cfg(cls, filename: str) -> io.StringIO:
        text = read_text(Path(filename))
        parse_yaml(text, filename)  # detectron2's own parsing has no limits.
        return io.StringIO(text)


def load_config(
    name: str | Path,
    overrides: Sequence[Any] | dict[str, Any] = (),
    *,
    known_keys_only: bool = False,
) -> CfgNode:
    """Load a config file or a shipped config, then ``KEY VALUE`` pairs.

    A YAML file cannot run code. A ``.py`` file is a LazyConfig: it is code, and also takes
    ``path.key=value`` settings.

    Args:
        known_keys_only: pass over the keys of other projects and other detectron2 versions.
    """
    path, cfg = find_config(name), default_config()
    settings = overrides if isinstance(overrides, dict) else parse_overrides(overrides)
    if path.suffix == ".py":
        quiet_iopath()
        own = {key: value for key, value in settings.items() if key[:1].islower()}
        vars(cfg)["lazy"], values = read_lazy(path, own)
        apply_overrides(cfg, values)
        apply_overrides(cfg, {key: value for key, value in settings.items() if key not in own})
        return cfg
    with _reading(path):
        values = dict(flatten(_LocalFiles.load_yaml_with_base(str(path), allow_unsafe=False)))
        known = dict(flatten(cfg))
        apply_overrides(cfg, {k: v for k, v in values.items() if k in known or not known_keys_only})
    apply_overrides(cfg, settings)
    return cfg


@contextmanager
def _reading(name: str | Path) -> Iterator[None]:
    """Whatever is wrong with a config becomes a ValueError that names it."""
    try:
        yield
    except (TypeError, AttributeError, AssertionError, RecursionError) as error:
        raise ValueError(f"{name} is not a YAML config: {error}") from error
    except ValueError as error:
        if "tag:yaml.org,2002:python/" in str(error):
            raise ValueError(
                f"{name} holds a Python tag, which could run code; write the plain value. "
                f"{error.__cause__}"
            ) from error
        named = str(error).startswith(str(name))
        raise ValueError(str(error) if named else f"{name}: {error}") from error


def parse_overrides(words: Sequence[Any]) -> dict[str, Any]:
    """From ``KEY VALUE`` pairs and ``key=value`` words."""
    overrides, remaining = {}, list(words)
    while remaining:
        key, joined, value = str(remaining.pop(0)).partition("=")
        if not (joined or remaining):
            raise ValueError(f"Settings come in KEY VALUE pairs, and {key} has no value")
        overrides[key] = value if joined else remaining.pop(0)
    return overrides


def apply_overrides(cfg: CfgNode, overrides: dict[str, Any]) -> None:
    """Set dotted keys. Text is read as yacs reads it, unless the key itself holds text."""
    current = dict(flatten(cfg))
    for key, given in overrides.items():
        if key not in current:
            close = difflib.get_close_matches(key, current, n=1)
            raise ValueError(
                f"Unknown config key {key}" + (f"; did you mean {close[0]}?" if close else "")
            )
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node[parent]
        node[name] = _like(current[key], given, key)


def _like(default: Any, given: Any, key: str) -> Any:
    try:
        value = CfgNode._decode_cfg_value(str(given) if isinstance(given, Path) else given)
    except (TypeError, MemoryError, RecursionError):  # It only looked like a Python literal.
        value = given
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


def flatten(node: dict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key of a config, with its value."""
    for name, value in node.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def dump_config(cfg: CfgNode) -> str:
    """Plain YAML that both detectron2 versions load.

    Stock keys at their default are left out, since each version lacks some of the other's. Our
    keys that the model uses are all written, so that a later change of default cannot alter it.
    """
    stock = dict(flatten(get_cfg()))
    stock |= {key: value for key, value in DEFAULTS.items() if key.startswith(unused_nodes(cfg))}
    stock["DATALOADER.FILTER_EMPTY_ANNOTATIONS"] = stock["VERSION"] = None
    tree: dict[str, Any] = {}
    for key, value in flatten(cfg):
        if key not in _LOCAL_KEYS and (key not in stock or value != stock[key]):
            *parents, name = key.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
    return yaml.safe_dump(tree, default_flow_style=None, allow_unicode=True)


def parse_config(text: str, name: str) -> CfgNode:
    """The config that :func:`dump_config` wrote. ``name`` says where, for errors."""
    cfg = default_config()
    with _reading(name):
        apply_overrides(cfg, dict(flatten(parse_yaml(text, name))))
    return cfg
