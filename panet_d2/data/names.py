"""Comparing names that have moved between systems and tools."""

import re
import unicodedata

__all__ = ["fold", "natural_key", "plain_text"]

_SPACES = str.maketrans(dict.fromkeys("\u00a0\u2007\u202f", " "))  # Those that do not break.


def plain_text(text: str) -> str:
    """With accents composed, and ordinary spaces."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(_SPACES)


def fold(name: str) -> str:
    """A file name without the differences that come from moving between systems."""
    return plain_text(name).casefold()


def natural_key(name: str) -> list[str | int]:
    """Sorts frame9 before frame10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]
