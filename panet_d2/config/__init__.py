"""Configs: this package's keys, where each value came from, and YAML and LazyConfig files."""

from .keys import add_keys
from .loading import (
    dump_config,
    find_config,
    given_config,
    load_config,
    parse_config,
    parse_overrides,
    shipped_configs,
)
from .node import Config, Origin, Rank, flatten
from .settings import (
    add_panet_config,
    apply_overrides,
    as_config,
    choose,
    default_config,
    on_gpu,
    require,
    with_options,
)

__all__ = [
    "Config",
    "Origin",
    "Rank",
    "add_keys",
    "add_panet_config",
    "apply_overrides",
    "as_config",
    "choose",
    "default_config",
    "dump_config",
    "find_config",
    "flatten",
    "given_config",
    "load_config",
    "on_gpu",
    "parse_config",
    "parse_overrides",
    "require",
    "shipped_configs",
    "with_options",
]
