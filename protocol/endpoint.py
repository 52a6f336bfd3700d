"""What Writer, Replay and Variable share: their connection's life, and flushing."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from feedline.protocol import calls as c
from feedline.protocol.address import broker_address
from feedline.protocol.errors import FeedlineError, UsageError, check_timeout
from feedline.protocol.keys import random_id
from feedline.protocol.limits import MIB, SILENCE_S
from feedline.protocol.messages import Refused
from feedline.protocol.remote import Call, Client, Remote
from feedline.protocol.stream import checked_name
from feedline.protocol.table import Table
from feedline.protocol.tree import from_columns, holds_fields

log = logging.getLogger("feedline")
E = TypeVar("E", bound="Endpoint")
S = TypeVar("S", bound="Sender")
PUSH_BYTES = 2 * MIB  # Rows are sent once they take this much, or sooner if nothing else is on its way.
_WRITES_IN_FLIGHT = 8
_PARTING_S = 2 * SILENCE_S
_UNCONFIRMED = "%s ended with writes that the broker hasn't confirmed: %s"


def from_batch(batch: Any) -> Table:
    """A list of unlike arrays is fields, and a list of numbers or text is rows."""
    return from_columns(batch, holds_fields)


class Sender(Client):
    """The half of an endpoint that its thread refers to, so that dropping the other half can close it."""

    def __init__(self, name: str) -> None:
        self.name, self.id = name, random_id()
        self.remote: Remote
        self.refusal: FeedlineError | None = None  # Of a write that no one was waiting for.

    @property
    def known(self) -> int:
        return self.remote.opened.id if self.remote.opened else 0

    @property
    def crowded(self) -> bool:
        return len(self.remote.writes) >= _WRITES_IN_FLIGHT

    def answered(self, call: Call) -> None:
        if isinstance(call.answer, Refused) and isinstance(call.message, c.Push | c.Update):
            self.refusal = self.refusal or call.answer.error()

    def check(self) -> None:
        self.remote.check()
        if self.refusal:
            refusal, self.refusal = self.refusal, None
            raise refusal

    def flush(self, timeout: float | None = None) -> None:
        self.idle()
        if last := next(reversed(self.remote.writes), None):
            self.remote.wait(lambda: next(iter(self.remote.writes), last + 1) > last, timeout=timeout)
        self.check()

    def abandon(self, who: str, cause: BaseException | None = None) -> None:
        """What it holds gets a moment to arrive, unless `cause` says that it has been waited for already."""
        remote = self.remote
        if not (remote.forked or remote.error or remote.on_thread):
            try:
                with remote.lock:
                    self.idle()
                    if cause not in remote.timeouts:
                        self.flush(min(remote.timeout or _PARTING_S, _PARTING_S))
                    elif remote.writes:
                        log.warning(_UNCONFIRMED, who, cause)
            except FeedlineError as error:
                log.warning(_UNCONFIRMED, who, error)
        remote.close()


class Endpoint:
    def __init__(self, kind: str, name: str, broker: str | None, timeout: float | None) -> None:
        check_timeout(timeout)
        if broker is not None:
            broker_address(broker)
        self.name = checked_name(f"a {kind}'s name", name)
        self._options: dict[str, Any] = {"broker": broker, "timeout": timeout}  # For a copy in another process.
        self._who = f"{kind} {self.name!r}"
        self._closed = False
        self._finalizer: weakref.finalize[..., Endpoint] | None = None

    def _connect(self, sender: S) -> S:
        if self._closed:
            raise UsageError(f"{self._who} is closed")
        sender.remote = Remote(self._who, broker_address(self._options["broker"]), self._options["timeout"], sender)
        sender.remote.start()
        self._finalizer = weakref.finalize(self, sender.abandon, self._who)
        return sender

    def _wait_until_open(self, sender: Sender) -> None:
        """For a constructor, so it leaves nothing behind if it fails."""
        try:
            with sender.remote.lock:
                sender.remote.wait(lambda: sender.remote.opened)
        except BaseException:
            self._disconnect(sender)
            raise

    def _disconnect(self, sender: Sender | None) -> None:
        self._closed = True
        if self._finalizer and self._finalizer.detach() and sender:
            sender.remote.close()

    def _close_after(self, sender: S | None, finish: Callable[[S], None]) -> None:
        """It stays open if `finish` fails with writes still on their way, so that closing can be tried again."""
        if sender and not (self._closed or sender.remote.forked):
            try:
                with sender.remote.lock:
                    finish(sender)
            except FeedlineError:
                if sender.remote.error or not sender.remote.writes:
                    self._disconnect(sender)
                raise
        self._disconnect(sender)

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: E) -> E:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        if error:  # No long wait may hide it, and a writer's index stays open for its next life.
            return self._abandon(error)
        try:
            self.close()
        except BaseException as failure:
            self._abandon(failure)
            raise

    def _abandon(self, cause: BaseException) -> None:
        self._closed = True
        if last_call := self._finalizer and self._finalizer.detach():
            last_call[1](self._who, cause)

    def __repr__(self) -> str:
        return f"<{self._who}>"


class _Deletion(Sender):
    def opening(self) -> c.Delete:
        return c.Delete(self.name)


class Remover(Endpoint):
    """Making one deletes the stream, table or variable of that name."""

    def __init__(self, name: str, broker: str | None, timeout: float | None) -> None:
        super().__init__("remover", name, broker, timeout)
        self._sender = self._connect(_Deletion(self.name))
        self._wait_until_open(self._sender)

    def close(self) -> None:
        self._disconnect(self._sender)
