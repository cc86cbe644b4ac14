"""The one way to refuse a setting that is not among its choices."""

from collections.abc import Collection

__all__ = ["one_of"]


def one_of[Choice](key: str, value: Choice, choices: Collection[Choice]) -> Choice:
    if value not in choices:
        raise ValueError(f"{key} is {value!r}; choose from {list(choices)}")
    return value
