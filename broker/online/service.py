"""The store's thread, port and disk, so that bulk bytes and fsync never delay a heartbeat."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from feedline.broker.online.folder import Spoiled, StateFolder, default_folder
from feedline.broker.online.kept import Commons
from feedline.broker.online.store import Line, Save, Store, file_name
from feedline.broker.state import BrokerState
from feedline.protocol import calls as c
from feedline.protocol.address import Address, bound_address, listen
from feedline.protocol.arena import attach
from feedline.protocol.channel import HEAD, Channel
from feedline.protocol.errors import FeedlineError, ProtocolError
from feedline.protocol.holder import Holder
from feedline.protocol.keys import Key, random_id
from feedline.protocol.limits import MIB
from feedline.protocol.link import Loop, LoopThread
from feedline.protocol.memory import memory_limit
from feedline.protocol.messages import Decoder, HolderAt, Refused, StoreAt
from feedline.protocol.seal import SALT_BYTES
from feedline.protocol.stock import Parcel, Stock
from feedline.protocol.text import plain, show_bytes

log = logging.getLogger("feedline")
_decode_call = Decoder(c.Opening | c.Write | c.Read | c.Withdraw)
_DISK_THREADS = 4  # So that one table's long write doesn't hold up the others'.


@dataclass(frozen=True)
class StoreSettings:
    state: Path | None = None
    memory_bytes: int | None = None
    port: int = 0


@dataclass(eq=False)
class _Connection:
    channel: Channel
    route: bytes = b""
    knocked: bool = False
    line: Line = field(default_factory=Line)


class StoreService(Holder):
    """A holder of pushed chunks, whose port also takes the channels of writers, tables and variables."""

    def __init__(
        self,
        settings: StoreSettings,
        broker: Address,
        key: Key,
        state: BrokerState,
        lock: AbstractContextManager[Any],
        on_news: Callable[[], None],
        on_crash: Callable[[], None],
    ) -> None:
        """`lock` guards `state`. `on_news` is called when there may be something to tell readers."""
        limit = memory_limit()
        memory_bytes = limit // 2 if settings.memory_bytes is None else settings.memory_bytes
        if not MIB <= memory_bytes <= limit:
            raise FeedlineError(f"--store-memory must be from 1 MiB to this machine's {show_bytes(limit)}")
        self._folder = StateFolder(settings.state or default_folder(broker.port))
        if settings.state or self._folder.path.exists():
            self._folder.open()
        self._stock, self._socket = Stock(random_id(), 2 * limit), listen(Address(broker.host, settings.port))
        holder, self._port = self._stock.holder, bound_address(self._socket).port
        super().__init__(holder, self._stock.fd, key, self._socket)
        at = HolderAt(holder, "the broker's store (--store-port)", "", self._port, holder)
        commons = Commons(
            self._stock, at, memory_bytes, state.online.streams, lock, state.streams.__contains__, random_id
        )
        self._store, self._state, self._on_news = Store(commons), state, on_news
        self._connections: dict[bytes, _Connection] = {}
        self._of_line: dict[Line, _Connection] = {}
        self._stirred: dict[_Connection, None] = {}  # Those that may have frames to send.
        self._chores: deque[Callable[[], None]] = deque()  # From other threads.
        self._disk = ThreadPoolExecutor(_DISK_THREADS, "feedline-disk")
        self._report: list[dict[str, Any]] = []
        self._blocked = False
        self._thread = LoopThread("feedline-store", self.set_up, on_crash)

    # For the broker's thread.

    def invite(self, number: int) -> StoreAt:
        salt = os.urandom(SALT_BYTES)
        self._later(partial(self._expect, salt))
        return StoreAt(number, self._port, self._stock.holder, salt)

    def dismiss(self, salt: bytes) -> None:
        self._later(partial(self._drop, salt))

    def damage(self, name: str) -> Refused | None:
        return self._store.damage(name)

    def report(self) -> list[dict[str, Any]]:
        return self._report

    def readers_moved(self) -> None:
        if self._blocked or any(stream.unlogged for stream in list(self._state.online.streams.values())):
            self._thread.loop.wake()

    def close(self) -> None:
        self._thread.close()
        self._disk.shutdown()
        self._socket.close()
        self._folder.close()
        self._stock.close()
        if self._thread.error:
            raise self._thread.error

    def _later(self, chore: Callable[[], None]) -> None:
        self._chores.append(chore)
        self._thread.loop.wake()

    # The rest runs on the store's thread.

    def set_up(self, loop: Loop) -> Callable[[], None]:
        for name in self._folder.files():
            if kept := self._store.recover(name, self._folder.read(name, self._stock.take)):
                kept.file_bytes = self._folder.size(name)
                log.info("recovered %s", plain(kept))
        self._on_news()
        loop.on_tick.append(self._tick)
        loop.after_round.append(self._work)
        return super().set_up(loop)

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def _expect(self, salt: bytes) -> None:
        channel = Channel(self._key, self._stock.holder, salt, _decode_call, self._room, at_store=True)
        connection = self._connections[salt] = _Connection(channel)
        self._of_line[connection.line] = connection

    def _drop(self, salt: bytes) -> None:
        if connection := self._connections.pop(salt, None):
            del self._of_line[connection.line]
            self._stirred.pop(connection, None)
            self._store.drop(connection.line)

    def _room(self, size: int) -> Parcel:
        if size > self._store.commons.memory_bytes:
            raise ProtocolError(f"a chunk of {show_bytes(size)} is over the broker's --store-memory")
        return self._stock.take(size)

    def answer(self, route: bytes, request: memoryview) -> None:
        if len(request) < HEAD.size or HEAD.unpack_from(request)[0]:
            return super().answer(route, request)
        self._do_chores()
        salt = HEAD.unpack_from(request)[1]
        connection = self._connections.get(salt)
        if connection is None or connection.route not in (b"", route):
            return None
        connection.route, self._stirred[connection], channel = route, None, connection.channel
        try:
            for letter in channel.take(request):
                self._store.take(connection.line, letter)
        except FeedlineError as error:
            log.warning("refused a client of the store: %s", plain(error))
            channel.post(0, Refused("error", f"the broker refused a call: {error}"))
            self._flush(connection)
            return self._drop(salt)
        if channel.their_holder and not connection.knocked:
            connection.knocked = True
            with suppress(TimeoutError):
                channel.theirs = attach(channel.their_holder, self._key)
        return None

    def _tick(self) -> None:
        self._store.tick()
        self._stock.trim()
        self._report = self._store.report()

    def _work(self) -> None:
        store = self._store
        self._do_chores()
        self._blocked = True  # Before planning, so that a reader that moves meanwhile isn't missed.
        store.plan(time.time())
        self._blocked = store.writers_wait
        if any(stream.changed for stream in list(self._state.online.streams.values())):
            self._on_news()
        for save in store.saves():
            saving = self._disk.submit(self._folder.save, file_name(save.kept.name), save.records, save.after_bytes)
            saving.add_done_callback(partial(self._on_saved, save))
        for line in store.with_mail:
            connection = self._of_line[line]
            for letter in line.outbox:
                connection.channel.post(*letter)
            line.outbox.clear()
            self._stirred[connection] = None
        store.with_mail.clear()
        for connection in self._stirred:
            self._flush(connection)
        self._stirred.clear()
        if store.unfinished:
            self._loop.wake()

    def _flush(self, connection: _Connection) -> None:
        assert self._link
        for frame in connection.channel.frames():
            self._link.send(connection.route, frame)

    def _on_saved(self, save: Save, saving: Future[int]) -> None:
        def report() -> None:
            try:
                self._store.saved(save, saving.result())
            except (OSError, FeedlineError) as error:
                problem = f"{error.strerror}, in {self._folder.path}" if isinstance(error, OSError) else str(error)
                self._store.failed(save, problem, file_intact=not isinstance(error, Spoiled))

        self._later(report)
