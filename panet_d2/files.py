"""Reading users' files within limits, and writing ours without ever leaving half of one."""

import gc
import json
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import yaml

__all__ = [
    "MAX_TEXT_BYTES",
    "atomic_write",
    "cache_folder",
    "has_pattern",
    "parse_yaml",
    "paused_gc",
    "read_bytes",
    "read_json",
    "read_text",
    "write_text",
]

MAX_TEXT_BYTES = 8 * 2**30
_MAX_YAML_CHARACTERS = 2**22
_MAX_YAML_VALUES = 200_000
_MAX_YAML_DEPTH = 50


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "panet_d2", name)


def has_pattern(path: Path, pattern: bytes) -> bool:
    """Whether a regular expression occurs in a file, which need not fit in memory."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return re.search(pattern, text) is not None
    except (OSError, ValueError):  # It is empty, or no file.
        return False


def read_bytes(path: Path) -> bytes:
    _require_small(path)
    return path.read_bytes()


def _require_small(path: Path) -> None:
    size = path.stat().st_size
    if size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} is {size / 2**30:.1f} GiB; the limit is {MAX_TEXT_BYTES >> 30} GiB"
        )


def read_text(path: Path) -> str:
    _require_small(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def parse_yaml(text: str, name: str | Path, *, as_text: bool = False) -> Any:
    """Plain YAML of bounded size and depth, counted with its aliases expanded. It runs no code.

    Args:
        name: what errors call the text.
        as_text: leave every value a string, so that ``no`` and ``007`` stay as they are written.
    """
    try:
        _require_bounded(text)
        return yaml.load(text, yaml.BaseLoader if as_text else yaml.SafeLoader)
    # PyYAML lets through whatever Python raises on a value that does not suit its tag.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"{name} is not valid YAML: {error}") from error


def _require_bounded(text: str) -> None:
    """It reads the stream of events, in which an alias is not yet expanded."""
    if len(text) > _MAX_YAML_CHARACTERS:
        raise ValueError(f"it is longer than {_MAX_YAML_CHARACTERS:,} characters")
    values = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # The number of values in each, and its depth.
    opened: list[list] = []  # Each one's anchor, the values before it, and its depth so far.
    for event in yaml.parse(text, yaml.BaseLoader):
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchored.pop(event.anchor, None)
            opened.append([event.anchor, values, 1])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = opened.pop()
            anchored[anchor] = (values - before, depth)
        elif isinstance(event, yaml.ScalarEvent):
            # A long text counts as many values, since each alias of it may be written out.
            anchored[event.anchor] = (1 + len(event.value) // 100, 0)
            values += anchored[event.anchor][0]
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ValueError(f"the alias *{event.anchor} is undefined, or contains itself")
            count, depth = anchored[event.anchor]
            values += count
        if opened:
            opened[-1][2] = max(opened[-1][2], depth + 1)
        if len(opened) + depth > _MAX_YAML_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_YAML_DEPTH} deep")
        if values > _MAX_YAML_VALUES:
            raise ValueError(f"it has over {_MAX_YAML_VALUES:,} values, with its aliases expanded")


@contextmanager
def paused_gc(*, lasting: bool = False) -> Iterator[None]:
    """The collector would walk millions of new lists over and over, and free none of them.

    Args:
        lasting: what the block makes is here to stay, so it need not be walked afterwards either.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Python freezes a few hundred objects itself. Any more are the program's, and must stay so.
        if lasting and gc.get_freeze_count() < 1000:
            gc.freeze()
            gc.unfreeze()  # This leaves everything in the oldest generation.
        if enabled:
            gc.enable()


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """``path`` keeps its old content until the new one is wholly on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
