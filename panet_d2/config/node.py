"""A config that knows where each of its values came from."""

import copy
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode

__all__ = ["PYTHON", "Config", "Origin", "Rank", "flatten", "notes_of", "plain", "same"]


class Rank(IntEnum):
    """A value gives way to one of the same or a higher rank."""

    DEFAULT = 0
    SHIPPED = 1
    RECIPE = 2
    CHECKPOINT = 3
    DATA = 4
    PROJECT = 5  # A default that a detectron2 project has been running with.
    USER = 6


class Origin(NamedTuple):
    rank: Rank
    label: str
    dumped: bool = False  # from a file that spells out every value, used or not


PYTHON = Origin(Rank.USER, "Set in Python")


class _EqualToCfgNode(type):
    """yacs merges two nodes only if their types are equal, and projects add plain nodes."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is CfgNode

    __hash__ = type.__hash__


def notes_of(node: Any) -> dict[str, Any]:
    """What a node holds besides its values. yacs takes every attribute for a value."""
    return vars(node)


class Config(CfgNode, metaclass=_EqualToCfgNode):
    """A ``CfgNode`` in every way. Whatever is assigned to it in Python counts as the user's."""

    @classmethod
    def copy_of(cls, node: CfgNode) -> "Config":
        """An unfrozen copy. The values of a plain node all count as set in Python."""
        twin = cls(new_allowed=node.is_new_allowed())
        for name, value in node.items():
            twin[name] = cls.copy_of(value) if isinstance(value, CfgNode) else copy.deepcopy(value)
        for notes in ("_origins", "_shipped"):
            notes_of(twin)[notes] = dict(notes_of(node).get(notes, {}))
        notes_of(twin)["lazy"] = copy.deepcopy(notes_of(node).get("lazy"))
        return twin

    def as_saved(self, label: str) -> "Config":
        """An unfrozen copy in which every value counts as a checkpoint's."""
        twin = Config.copy_of(self)
        for key, value in flatten(self):
            twin.put(key, value, Origin(Rank.CHECKPOINT, label))
        return twin

    def __deepcopy__(self, memo: dict) -> "Config":
        twin = Config.copy_of(self)
        if self.is_frozen():
            twin.freeze()
        return twin

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        notes_of(self).get("_origins", {}).pop(name, None)

    def __getitem__(self, name: str) -> Any:
        notes_of(self).setdefault("_read", set()).add(name)
        return super().__getitem__(name)

    def __getattr__(self, name: str) -> Any:
        # Only what builds an SGD optimizer asks for this key, as detectron2's DefaultTrainer does.
        if name == "NESTEROV" and (optimizer := self.get("OPTIMIZER", "SGD")) in ("AdamW", "Muon"):
            raise ValueError(
                f"SOLVER.OPTIMIZER is {optimizer}, and this trainer builds SGD, which hardly "
                "learns at that rate. Use panet_d2.PANetTrainer in place of DefaultTrainer, or "
                "set SOLVER.OPTIMIZER SGD with a SOLVER.BASE_LR and SOLVER.WEIGHT_DECAY for it"
            )
        return super().__getattr__(name)

    def _locate(self, key: str) -> tuple[Any, str]:
        *parents, name = key.split(".")
        node = self
        for parent in parents:
            node = node.get(parent)
        return node, name

    def value(self, key: str) -> Any:
        node, name = self._locate(key)
        return node.get(name)

    def put(self, key: str, value: Any, origin: Origin) -> None:
        node, name = self._locate(key)
        node[name] = value
        notes_of(node).setdefault("_origins", {})[name] = origin, copy.deepcopy(value)
        if origin.rank == Rank.SHIPPED:
            notes_of(node).setdefault("_shipped", {})[name] = value

    def shipped(self, key: str) -> Any:
        """The value that a shipped config gave the key, whatever it is now; or None."""
        node, name = self._locate(key)
        return notes_of(node).get("_shipped", {}).get(name)

    def origin(self, key: str) -> Origin:
        node, name = self._locate(key)
        origin, value = notes_of(node).get("_origins", {}).get(name, (PYTHON, None))
        return origin if value == node.get(name) else PYTHON  # A list can be changed in place.

    def is_users(self, key: str) -> bool:
        return self.origin(key).rank >= Rank.PROJECT

    def users_keys(self) -> list[str]:
        return [key for key, _ in flatten(self) if self.origin(key).rank == Rank.USER]

    def was_read(self, key: str) -> bool:
        """Whether any code has asked this very copy for the key."""
        node, name = self._locate(key)
        return name in notes_of(node).get("_read", ())


def flatten(node: dict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key of a config, with its value."""
    for name, value in node.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def plain(value: Any) -> Any:
    """With Python's own numbers and lists in the place of numpy's, and text for a path."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return str(value) if isinstance(value, Path) else value


def same(first: Any, second: Any) -> bool:
    """Equality that does not tell tuples from lists, since YAML does not."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return first == second
