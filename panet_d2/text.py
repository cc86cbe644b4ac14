"""Users' text, made safe to show."""

import json
import math
import re
from typing import Any

__all__ = ["printable", "to_json"]

# Control characters but for tab and line feed, the marks that reorder a line, and the stand-ins
# for bytes of a file name that are not UTF-8.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each character that a terminal would act on written out, as Python writes it."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def to_json(value: Any, **options: Any) -> str:
    """Strict JSON: NaN, which marks a score with no objects behind it, becomes null."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [plain(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), **options)
