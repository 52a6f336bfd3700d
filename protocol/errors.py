"""The FeedlineError family."""

from __future__ import annotations

from numbers import Integral, Real


class FeedlineError(Exception):
    """Bad input from a user or a peer, or a promise that can't be kept."""


class RemoteError(FeedlineError):
    """User code raised, crashed or hung while it made the sample named by `origin`."""

    def __init__(self, summary: str, origin: str = "", traceback: str = "") -> None:
        super().__init__(summary, origin, traceback)
        self.summary = summary
        self.origin = origin
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.summary}\n  while making {self.origin}\n\n{self.traceback}".rstrip()


class Timeout(FeedlineError, TimeoutError):
    """Nothing moved for `timeout` seconds. The message says what was being waited for."""


class Mismatch(FeedlineError):
    """Two things that must give the same rows don't: producers, a saved state, or two runs of a generator."""


class DataLost(FeedlineError):
    """The rows asked for are no longer held."""


class Finished(FeedlineError):
    """Every writer of a live stream has closed, and all its rows have been read."""


class UsageError(FeedlineError, ValueError):
    """An argument, or an order of steps, that can't work."""


class ShapeError(FeedlineError, ValueError):
    """Samples that can't be sent, or can't be stacked into a batch."""


class ProtocolError(FeedlineError):
    """Bytes that aren't a valid message or chunk."""


def whole_number(what: str, value: object, least: int = 1, most: int = 2**60) -> int:
    """An argument as an int, or a UsageError."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most >= 2**60 else f"from {least} to {most}"
        raise UsageError(f"{what} must be a whole number {bounds}, not {repr(value)[:80]}")
    return int(value)


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise UsageError(f"timeout must be a number of seconds above 0, or None to wait for ever, not {timeout!r}")
