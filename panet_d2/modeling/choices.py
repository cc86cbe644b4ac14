"""The one way in which a model refuses a setting that is not among its choices."""

from collections.abc import Collection

__all__ = ["one_of"]


def one_of(key: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{key} is {value!r}; choose from {list(choices)}")
    return value
