"""Finding, loading and writing config files."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import detectron2
import yaml
from detectron2.config import CfgNode, get_cfg

from ..files import parse_yaml, read_text
from .keys import DEFAULTS, unused_nodes
from .lazy import read_lazy
from .node import Config, Origin, Rank, flatten, same
from .settings import DEFAULT, add_missing_keys, apply_overrides, as_config, default_config

__all__ = [
    "dump_config",
    "find_config",
    "given_config",
    "load_config",
    "parse_config",
    "parse_overrides",
    "shipped_configs",
]

# Where the run happens says nothing about the model, and must not travel with it.
_LOCAL_KEYS = ("MODEL.DEVICE",)
_ALWAYS_WRITTEN = ("DATALOADER.FILTER_EMPTY_ANNOTATIONS", "VERSION")
_MARKS_OF_OUR_DUMP = {"SOLVER.POLY_LR_POWER", "TEST.TILE.OVERLAP", "SPEED.COMPILE"}


def _configs_folder() -> Path:
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _shipped_files() -> list[str]:
    """They are listed, because people keep configs of their own in the same folder."""
    return read_text(_configs_folder() / "shipped.txt").split()


def shipped_configs() -> list[str]:
    """The names that :func:`load_config` takes, such as ``quick/panet``."""
    return [
        name.removesuffix(".yaml")
        for name in _shipped_files()
        if "/" in name and name.endswith(".yaml")
    ]


def find_config(name: str | Path) -> Path:
    """The file for a path or for the name of a shipped config."""
    shipped = _configs_folder() / str(name).removeprefix("configs/")
    for path in (Path(name), shipped, Path(f"{shipped}.yaml"), Path(f"{shipped}.py")):
        if path.is_file():
            return path
    raise ValueError(f"No config file {name}. Shipped configs: {', '.join(shipped_configs())}")


def _origin_of(path: Path) -> Origin:
    path, ours = path.resolve(), _configs_folder().resolve()
    if path.is_relative_to(ours) and path.relative_to(ours).as_posix() in _shipped_files():
        return Origin(Rank.SHIPPED, path.relative_to(ours).as_posix())
    if path.is_relative_to(Path(detectron2.__file__).resolve().parent):
        return Origin(Rank.SHIPPED, f"detectron2's {path.name}")
    return Origin(Rank.USER, str(path))


def _with_bases(path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A YAML file's values, after those of each file that it builds on."""
    values = dict(flatten(parse_yaml(read_text(path), str(path))))
    bases = values.pop("_BASE_", [])
    for base in [bases] if isinstance(bases, str) else bases:
        yield from _with_bases(path.parent / Path(base).expanduser())
    yield path, values


def load_config(
    name: str | Path,
    overrides: Sequence[Any] | Mapping[str, Any] = (),
    *,
    known_keys_only: bool = False,
) -> Config:
    """Load a config file or a shipped config, then ``KEY VALUE`` pairs.

    A YAML file cannot run code. A ``.py`` file is a LazyConfig: it is code, and also takes
    ``path.key=value`` settings.

    Args:
        known_keys_only: pass over the keys of other projects and other detectron2 versions.
    """
    path, cfg = find_config(name), default_config()
    if path.suffix == ".py":
        _apply_whole_config(cfg, read_lazy(path, cfg), _origin_of(path))
    else:
        with _reading(path):
            known = dict(flatten(cfg))
            for file, values in _with_bases(path):
                values = {k: v for k, v in values.items() if k in known or not known_keys_only}
                _apply_file(cfg, values, _origin_of(file))
    apply_overrides(cfg, parse_overrides(overrides))
    return cfg


def given_config(config: str | Path | CfgNode | None) -> Config | None:
    """What a ``config`` argument stands for, as a copy that may be changed."""
    if isinstance(config, CfgNode):
        return as_config(config)
    return load_config(config) if config else None


def _apply_file(cfg: Config, values: dict[str, Any], origin: Origin) -> None:
    if "GLOBAL.HACK" in values:  # detectron2's ``cfg.dump()`` wrote it.
        _apply_whole_config(cfg, values, origin)
    elif values.keys() >= _MARKS_OF_OUR_DUMP:
        chosen = values.keys() - DEFAULTS.keys() - set(_ALWAYS_WRITTEN)
        _apply_whole_config(cfg, values, origin, chosen)
    else:
        apply_overrides(cfg, values, origin)


def _apply_whole_config(
    cfg: Config, values: dict[str, Any], origin: Origin, chosen: Collection[str] = ()
) -> None:
    """A file that spells out every value has not thereby chosen those at their default.

    Args:
        chosen: the keys that would not be in the file unless somebody had set them.
    """
    defaults = default_config()
    apply_overrides(cfg, values, origin._replace(dumped=True))
    for key in values:
        if key not in chosen and same(cfg.value(key), defaults.value(key)):
            cfg.put(key, cfg.value(key), DEFAULT)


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


def parse_overrides(words: Sequence[Any] | Mapping[str, Any] | None) -> dict[str, Any]:
    """From ``KEY VALUE`` pairs and ``key=value`` words, or from a dict."""
    if isinstance(words, Mapping):
        return dict(flatten(dict(words)))
    overrides = {}
    remaining = shlex.split(words) if isinstance(words, str) else list(words or ())
    while remaining:
        key, joined, value = str(remaining.pop(0)).partition("=")
        if not (joined or remaining):
            raise ValueError(f"Settings come in KEY VALUE pairs, and {key} has no value")
        overrides[key] = value if joined else remaining.pop(0)
    return overrides


class _Dumper(yaml.SafeDumper):
    """A project's own key may hold a list of any objects, which are then only named."""

    def represent_by_name(self, value: object) -> yaml.Node:
        return self.represent_str(type(value).__name__)


_Dumper.add_representer(None, _Dumper.represent_by_name)  # type: ignore[arg-type]


def dump_config(cfg: CfgNode) -> str:
    """Plain YAML that both detectron2 versions load.

    Stock keys at their default are left out, since each version lacks some of the other's, unless
    the user has set them. Our keys that the model uses are all written, so that a later change of
    default cannot alter it.
    """
    left_out = dict(flatten(get_cfg()))
    for key in (*_ALWAYS_WRITTEN, *(cfg.users_keys() if isinstance(cfg, Config) else ())):
        left_out.pop(key, None)
    left_out |= {key: value for key, value in DEFAULTS.items() if key.startswith(unused_nodes(cfg))}
    tree: dict[str, Any] = {}
    for key, value in flatten(cfg):
        if key not in _LOCAL_KEYS and (key not in left_out or value != left_out[key]):
            *parents, name = key.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
    return yaml.dump(tree, Dumper=_Dumper, default_flow_style=None, allow_unicode=True)


def parse_config(text: str, name: str) -> Config:
    """The config that :func:`dump_config` wrote. ``name`` says where, for errors."""
    cfg = default_config()
    with _reading(name):
        values = dict(flatten(parse_yaml(text, name)))
        add_missing_keys(cfg, values)  # Those of the project that trained it.
        apply_overrides(cfg, values, Origin(Rank.CHECKPOINT, name))
    return cfg
