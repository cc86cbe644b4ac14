"""Stopping on a signal without losing work."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

__all__ = ["Interrupted", "StopRequests"]

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, and what was done is saved."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


class StopRequests:
    """In this context, Ctrl-C, SIGTERM and a closed terminal only set ``number``."""

    def __init__(self) -> None:
        self.number = 0
        self._at_once = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # Under nohup, a closed terminal must go on being ignored.
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def received(self) -> bool:
        return bool(self.number)

    def _note(self, number: int, _: object = None) -> None:
        self.number = number
        if self._at_once:
            self._at_once = False
            raise Interrupted(f"Stopped by {signal.Signals(number).name}", number)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """In this block, the first request raises :class:`Interrupted` at once."""
        self._at_once = True
        try:
            if self.number:
                self._note(self.number)
            yield
        finally:
            self._at_once = False
