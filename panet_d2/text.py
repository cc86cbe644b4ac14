"""Users' text, made safe to show."""

import re

__all__ = ["printable"]

# Control characters but for tab and line feed, the marks that reorder a line, and the stand-ins
# for bytes of a file name that are not UTF-8.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each character that a terminal would act on written out, as Python writes it."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
