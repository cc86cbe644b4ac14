"""Names of classes and keypoints that become each other in a mirror."""

import re
from collections.abc import Sequence
from typing import Any

__all__ = ["mirrored_keypoints", "mirrored_names", "unpaired_sides"]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
# Short forms: left and right; hand, foot or front; hand side; front and rear, as of wheels.
_SHORT = [("l", "r"), ("lt", "rt"), ("lh", "rh"), ("lf", "rf"), ("lhs", "rhs")]
_SHORT += [("fl", "fr"), ("rl", "rr")]
_OTHER = {a: b for pair in (("left", "right"), *_SHORT) for a, b in (pair, pair[::-1])}

Words = tuple[str, ...]


def _words(name: str) -> Words:
    """``LShoulder``, ``l_shoulder`` and ``L shoulder`` are all ("l", "shoulder")."""
    return tuple(word.casefold() for word in _WORD.findall(name))


def _partner(words: Words, known: dict[Words, int], run_together: bool) -> int | None:
    spelt_out = tuple(re.sub("left|right", lambda side: _OTHER[side[0]], word) for word in words)
    guesses = []
    for place, word in enumerate(words):
        before, after = words[:place], words[place + 1 :]
        # Beside ``row A`` and ``row B``, ``row L`` is a letter and no side.
        letters = sum((*before, letter, *after) in known for letter in "abcdefghijkmnopqstuvwxyz")
        if word in _OTHER and (len(word) > 1 or letters < 2):
            guesses.append((*before, _OTHER[word], *after))
    guesses.append(spelt_out)
    if run_together and words and words[0][0] in "lr":
        guesses.append((_OTHER[words[0][0]] + words[0][1:], *words[1:]))
    return next((known[guess] for guess in guesses if guess != words and guess in known), None)


def mirrored_names(names: Sequence[str], *, run_together: bool = False) -> list[int]:
    """For each name, the index of the one that it becomes in a mirror.

    Args:
        run_together: also pair ``lwrist`` with ``rwrist``. Among classes that would pair
            ``lamp`` with ``ramp``.
    """
    known = {_words(name): index for index, name in enumerate(names)}
    partners = [_partner(_words(name), known, run_together) for name in names]
    return [
        other if other is not None and partners[other] == index else index
        for index, other in enumerate(partners)
    ]


def mirrored_keypoints(metadata: dict[str, Any]) -> list[int]:
    """Which keypoint each becomes in a mirror: by the data's flip map, or else by their names."""
    names = list(metadata.get("keypoint_names", ()))
    if not (pairs := metadata.get("keypoint_flip_map")):
        return mirrored_names(names, run_together=True)
    other = {a: b for pair in pairs if set(pair) <= set(names) for a, b in (pair, pair[::-1])}
    return [names.index(other.get(name, name)) for name in names]


def unpaired_sides(names: Sequence[str], mirrored: Sequence[int]) -> list[str]:
    """The names that say left or right, and have no other to become."""
    return [
        name
        for index, name in enumerate(names)
        if mirrored[index] == index and {"left", "right"} & set(_words(name))
    ]
