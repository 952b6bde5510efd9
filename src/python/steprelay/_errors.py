from __future__ import annotations

from typing import Iterable


class Error(Exception):
    """The base of all that steprelay raises.

    `reason` is a word for programs, such as "step" or "unknown_stream". `dropped` lists, as
    (kind, step), the queued updates that this failure took along.
    """

    def __init__(
        self, message: str, reason: str = "invalid", dropped: Iterable[tuple[str, int]] = ()
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.dropped = list(dropped)


class Refused(Error):
    """The input is wrong, or the daemon does not take it."""


class Timeout(Error):
    """A wait ran out. A push that raises it was not taken, and can be made again."""


class Superseded(Error):
    """A newer run has begun, and this connection is finished."""


class Gap(Error):
    """A sink's history lacks updates that were asked for."""


# Tracebacks then show the name that callers catch.
for _class in (Error, Refused, Timeout, Superseded, Gap):
    _class.__module__ = "steprelay"

# By enum steprelay_code.
_CLASSES = {1: Refused, 2: Timeout, 3: Superseded, 6: Gap}


def from_library(code: int, message: bytes, reason: str, dropped: list[tuple[str, int]]) -> Error:
    return _CLASSES.get(code, Error)(message.decode(errors="replace"), reason, dropped)
