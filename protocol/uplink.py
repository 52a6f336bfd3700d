"""A peer's connection to the broker: keys, name lookups, and starting again after silence."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from feedline.protocol.address import Address
from feedline.protocol.errors import FeedlineError, Timeout
from feedline.protocol.keys import Key, random_id, read_key
from feedline.protocol.limits import FIRST_NOTICE_S, NEXT_NOTICE_S
from feedline.protocol.link import ControlClient, Loop, greets_like_a_broker
from feedline.protocol.messages import Bye
from feedline.protocol.session import Caller, Machine
from feedline.protocol.text import plain

log = logging.getLogger("feedline")
# Failed handshakes in a row, a tick apart, after each of which a broker was there. One that is starting, dying or
# crowded fails some too, so a key that has worked gets longer.
_REFUSALS_FOR_AN_ERROR, _REFUSALS_OF_A_PROVEN_KEY = 3, 40
_NOTHING_THERE = "nothing is listening there, or it does not answer"
_NO_BROKER_THERE = "something there accepts connections, but no broker answers. It may be a tunnel, or another program"


class Uplink:
    """`lock` guards the machine, if another thread uses it too."""

    def __init__(
        self,
        loop: Loop,
        broker: Address,
        key: Key | Path,
        machine: Machine,
        lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        self._loop, self.broker, self._machine, self._lock = loop, broker, machine, lock or nullcontext()
        self._key_source = key
        self._found_key: Key | None = None
        self.key = Key()
        self.numeric = broker  # Where the broker was last found.
        self._link: ControlClient | None = None
        self._attempts = 0
        self._lookup: threading.Thread | None = None
        self._resolved: tuple[list[Address] | FeedlineError, bool | None] | None = None
        self._trouble = _NOTHING_THERE
        self._refusals = 0
        self._proven: Key | None = None
        with self._lock:
            self._caller = Caller(machine, random_id, loop.now)
        self._look_up()
        loop.on_tick.append(self._tick)

    @property
    def trouble(self) -> str | None:
        """Why there is no session, if there is none."""
        if self._caller.answered:
            return None
        return f"the broker at {self.broker}: {self._trouble}"

    def _look_up(self) -> None:
        """Anew for each connection, since the name may move. On a thread, since a resolver may hang."""

        refused_at = self.numeric if self._link and self._link.refused else None

        def resolve() -> None:
            try:
                self._resolved = self.broker.resolve(), greets_like_a_broker(refused_at) if refused_at else None
            except FeedlineError as error:
                self._resolved = error, None
            self._loop.wake()

        if self._lookup is None:
            self._lookup = threading.Thread(target=resolve, name="feedline-lookup", daemon=True)
            self._lookup.start()

    def _connect(self) -> None:
        assert self._resolved
        (resolved, is_broker), self._resolved, self._lookup = self._resolved, None, None
        if self._caller.answered and not self._caller.session.silent(self._loop.now):
            return
        troubles = {None: _NOTHING_THERE, False: _NO_BROKER_THERE, True: "it answers, but has not accepted the key"}
        self._trouble = str(resolved) if isinstance(resolved, FeedlineError) else troubles[is_broker]
        self._count_refusal(bool(is_broker))
        if self._link:
            self._link.close()
            self._link = None
        with self._lock:
            self._caller.restart(self._loop.now)
        if isinstance(resolved, list):
            if not (is_broker and self.numeric in resolved):
                self.numeric, self._attempts = resolved[self._attempts % len(resolved)], self._attempts + 1
            self._found_key = self._read_key()
            self.key = self._found_key or Key()  # With no key, a handshake still shows whether a broker is there.
            self._link = ControlClient(self._loop, self.numeric, self.key, self._on_readable)

    def _count_refusal(self, refused: bool) -> None:
        same_key = refused and self._read_key() == self._found_key  # A broker may have just made the key file.
        self._refusals = self._refusals + 1 if same_key else 0
        if self._refusals >= (_REFUSALS_OF_A_PROVEN_KEY if self.key == self._proven else _REFUSALS_FOR_AN_ERROR):
            problem = "refused the key in" if self._found_key else "there is no key file at"
            raise FeedlineError(
                f"the broker at {self.broker} answered, but {problem} {self._key_source}. Copy the broker's key file "
                "there, or name it in FEEDLINE_KEY_FILE."
            )

    def _read_key(self) -> Key | None:
        return self._key_source if isinstance(self._key_source, Key) else read_key(self._key_source)

    def _on_readable(self) -> None:
        assert self._link
        self._proven, self._refusals, self._trouble = self.key, 0, _NOTHING_THERE
        with self._lock:
            for frames in self._link.received():
                self._caller.receive(frames[-1].bytes, self._loop.now)

    def _tick(self) -> None:
        if self._caller.session.silent(self._loop.now) or (self._link and self._link.refused):
            self._look_up()

    def flush(self) -> None:
        if self._resolved is not None:
            self._connect()
        if self._link:
            with self._lock:
                frames = self._caller.frames(self._loop.now)
            for frame in frames:
                self._link.send(frame)  # If that fails, the gap ends the session.

    def close(self) -> None:
        if self._link:
            self._resolved = None
            self._machine.outbox.append(Bye())
            self.flush()
            self._link.close(linger_s=0.25 if self._caller.answered else 0)
            self._link = None


class Wait:
    """One wait: it logs its reason now and then, and ends after `timeout` seconds without progress."""

    def __init__(self, who: str, timeout: float | None = None) -> None:
        self._who, self._timeout = who, timeout
        self._began = self._moved = time.monotonic()
        self._notice = self._began + FIRST_NOTICE_S
        self._progress: object = None

    def check(self, reason: str, progress: object = None) -> None:
        now = time.monotonic()
        if progress != self._progress:
            self._moved, self._progress = now if self._progress is not None else self._moved, progress
        if self._timeout is not None and now - self._moved >= self._timeout:
            raise Timeout(f"{self._who} has waited {self._timeout:g} s for {plain(reason)}")
        if now >= self._notice:
            self._notice = now + NEXT_NOTICE_S
            log.warning("%s has waited %.0f s for %s", self._who, now - self._began, plain(reason))
