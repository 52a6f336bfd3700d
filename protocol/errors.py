"""The FeedlineError family."""

from __future__ import annotations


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
