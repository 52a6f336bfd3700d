"""A served loader's background thread."""

from __future__ import annotations

import logging
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from feedline.consumer.live_window import LiveWindow
from feedline.consumer.meter import Meter, Progress
from feedline.consumer.pace import Pace
from feedline.consumer.pieces import Piece
from feedline.consumer.ways import Connection, copy_from_arena
from feedline.protocol.address import Address
from feedline.protocol.arena import ArenaReader, attach
from feedline.protocol.buffers import BufferPool
from feedline.protocol.cut import Cut
from feedline.protocol.errors import FeedlineError
from feedline.protocol.holder import shares_memory
from feedline.protocol.keys import Key
from feedline.protocol.limits import BLOCK_BYTES, FETCH_SILENCE_S, MAX_TRANSIT_BYTES
from feedline.protocol.link import Loop, LoopThread
from feedline.protocol.messages import HolderAt, ReaderHello, ReaderWelcome
from feedline.protocol.order import Cursor
from feedline.protocol.plan import Block
from feedline.protocol.text import plain
from feedline.protocol.uplink import Uplink

log = logging.getLogger("feedline")
_MOST_PATIENCE_S = 8 * FETCH_SILENCE_S


class ServedFeed:
    """Blocks from a broker's stream. Its public methods are for the trainer's thread."""

    def __init__(self, broker: Address, key: Key | Path, hello: ReaderHello, prefetch: int | None) -> None:
        self._broker, self._key, self._pid, self._together = broker, key, os.getpid(), hello.together
        self._pool = BufferPool()
        self._window = LiveWindow(hello, prefetch, self._pool.empty)
        self._lock = threading.RLock()  # Over the window.
        self._news = threading.Lock()  # Released when there may be something new for the trainer.
        self._shared_memory = shares_memory()
        self._arenas: dict[int, ArenaReader] = {}
        self._connections: dict[int, Connection] = {}
        self._unreached: dict[int, tuple[float, str]] = {}  # By holder: the patience for the next try, and the reason.
        self._deferred: list[Piece] = []  # Until the next tick.
        self._begun: deque[tuple[int, int | None]] = deque()  # Not yet passed on, since the lock may be busy.
        self._uplink: Uplink | None = None
        self._warned = ""
        self._last_news: object = None
        self._bytes = {"shared_memory_bytes": 0, "network_bytes": 0}
        self._meter, self._pace = Meter(), Pace()
        self._thread = LoopThread("feedline-fetcher", self._set_up, self._notify)

    def welcome(self) -> ReaderWelcome | None:
        if self._window.welcome is None:
            self._raise_error()
        return self._window.welcome

    def seek(self, cursor: Cursor, cut: Cut, next_params: str) -> None:
        with self._changing():
            self._window.seek(cursor, cut, next_params)

    def change_params(self, epoch: int, next_params: str) -> None:
        with self._changing():
            self._window.change_params(epoch, next_params)

    def begin(self, epoch: int, step: int | None) -> None:
        self._check_process()
        self._begun.append((epoch, step))  # Taking the next block wakes the thread, and so does a wait.

    def next_block(self) -> Block | None:
        self._check_process()
        error = self._window.error  # First, since blocks that became ready before it must not be missed.
        block = next((block for block in tuple(self._window.ready) if not block.used), None)
        if block is None and (error or self._thread.error):
            self._raise_error()
        self._pace.finished(starved=block is None and self._window.only_fetching)
        if not self._window.info.live:  # A live stream's blocks are sized by what its broker holds.
            self._window.least_steps = self._pace.least_steps
        if block:
            block.begun = True
            self._pace.took(block.steps)
        if self._begun or (self._window.ready and self._window.ready[0].used):  # There is room for another.
            self._thread.loop.wake()
        return block

    def ready_blocks(self) -> tuple[Block, ...]:
        return tuple(self._window.ready)

    def fill_into(self, allocate: Callable[[int], memoryview]) -> None:
        self._pool.allocate = allocate

    def ranks_behind(self, epoch: int) -> list[int] | None:
        together = self._window.together
        if together.epoch >= epoch or not self._together:
            return None
        if self._thread.error:
            self._raise_error()
        return together.behind

    def wait(self, seconds: float) -> None:
        if self._begun:
            self._thread.loop.wake()
        with self._meter.waiting(fetching=self._window.only_fetching):
            self._news.acquire(timeout=seconds)

    def follow(self, progress: Callable[[], Progress]) -> None:
        self._meter.follow(progress)

    def why_waiting(self) -> tuple[str, int]:
        trouble = self._uplink.trouble if self._uplink else None
        unreached = next((reason for _, reason in list(self._unreached.values())), None)
        return trouble or unreached or self._window.waiting.reason, self._window.progress

    def stats(self) -> dict[str, Any]:
        counts = {"batches_ready": self._batches_ready(), "producers": len(self._window.holders)}
        return {**counts, **self._bytes, **self._window.stats(), **self._window.verdict.as_stats()}

    def _batches_ready(self) -> int:
        return sum(block.steps for block in tuple(self._window.ready) if not block.begun)

    def fail(self, error: FeedlineError) -> None:
        """From any thread."""
        self._thread.error = error
        self._notify()

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child has no thread, and must leave the sockets alone.
            self._thread.close()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise FeedlineError("a loader can't be used after a fork. Make one in each process that reads.")

    def _raise_error(self) -> None:
        if error := self._thread.error or self._window.error:
            raise error

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._check_process()
        with self._lock:
            yield
        self._thread.loop.wake()

    # The rest runs on the background thread.

    def _set_up(self, loop: Loop) -> Callable[[], None]:
        self._loop = loop
        uplink = self._uplink = Uplink(loop, self._broker, self._key, self._window, self._lock)
        loop.on_tick.append(self._tick)
        loop.after_round.append(self._work)

        def tear_down() -> None:
            self._pass_on_begun()
            uplink.close()
            self._arenas.clear()
            self._window.ready.clear()

        return tear_down

    def _notify(self) -> None:
        with suppress(RuntimeError):  # It is released already.
            self._news.release()

    def _pass_on_begun(self) -> None:
        while self._begun:
            self._window.begin(*self._begun.popleft())

    def _work(self) -> None:
        assert self._uplink
        window = self._window
        with self._lock:
            self._pass_on_begun()
            remote: dict[Connection, list[Piece]] = defaultdict(list)
            for piece in window.pieces():
                way = self._way_to(piece.place.holder) if piece.wanted else None
                if isinstance(way, ArenaReader):
                    self._bytes["shared_memory_bytes"] += copy_from_arena(way, piece, window)
                    self._share_news()
                elif way:
                    remote[way].append(piece)
                else:
                    self._deferred.append(piece)
            for connection, its_pieces in remote.items():
                connection.request(its_pieces)
            window.tell()
        self._uplink.flush()
        self._share_news()

    def _share_news(self) -> None:
        window = self._window
        news = window.finished, window.error, window.welcome, window.together
        if news != self._last_news:
            self._last_news = news
            self._notify()

    def _way_to(self, holder: int) -> ArenaReader | Connection | None:
        """Whether a holder is on this host is decided by knocking, never by its name."""
        assert self._uplink
        way = self._arenas.get(holder) or self._connections.get(holder)
        if way or any(piece.place.holder == holder for piece in self._deferred):
            return way
        at = self._window.holders[holder]
        try:
            if self._shared_memory and (arena := attach(holder, self._uplink.key)):
                self._arenas[holder] = arena
                self._unreached.pop(holder, None)
                return arena
            addresses = Address(at.host or self._uplink.numeric.host, at.port).resolve()
        except (TimeoutError, FeedlineError) as error:
            self._unreached[holder] = FETCH_SILENCE_S, f"producer {at.name}: {error}"
            return None
        connection = Connection(
            self._loop, at, addresses[0], self._uplink.key, self._window, lambda: self._read(holder)
        )
        connection.patience_s = self._unreached.get(holder, (FETCH_SILENCE_S, ""))[0]
        self._connections[holder] = connection
        self._window.block_bytes = 2 * BLOCK_BYTES  # Each costs more messages, and one is always on its way.
        return connection

    def _read(self, holder: int) -> None:
        connection = self._connections[holder]
        with self._lock:
            self._bytes["network_bytes"] += connection.read()
            if connection.broken:
                self._give_up(connection, "sends damaged frames")
            else:
                self._unreached.pop(holder, None)
        self._share_news()

    def _give_up(self, connection: Connection, problem: str) -> None:
        at = connection.at
        self._unreached[at.holder] = (
            min(2 * connection.patience_s, _MOST_PATIENCE_S),
            _unreachable(at, connection.address, problem),
        )
        self._connections.pop(at.holder).close()

    def _tick(self) -> None:
        window = self._window
        with self._lock:
            window.outbox += self._meter.pulses(self._batches_ready(), self._bytes["network_bytes"])
            while self._deferred:
                window.missed(self._deferred.pop(), "retry")
            for holder, connection in list(self._connections.items()):
                connection.tick()
                if window.holders.get(holder) != connection.at:
                    self._connections.pop(holder).close()
                elif connection.silent_s > connection.patience_s:
                    self._give_up(connection, "doesn't answer")
                elif connection.silent_s > FETCH_SILENCE_S / 3:
                    reason = _unreachable(connection.at, connection.address, "doesn't answer")
                    self._unreached[holder] = connection.patience_s, reason
            # Twice as much, so that it grows until something else is the limit.
            window.transit_bytes = min(MAX_TRANSIT_BYTES, 2 * sum(c.transit_bytes for c in self._connections.values()))
            # A dead holder's arena lives for as long as anyone maps it.
            self._arenas = {holder: arena for holder, arena in self._arenas.items() if holder in window.holders}
            self._unreached = {holder: why for holder, why in self._unreached.items() if holder in window.holders}
        if window.together.warning not in ("", self._warned):
            self._warned = window.together.warning
            log.warning("%s", plain(self._warned))


def _unreachable(at: HolderAt, address: Address, problem: str) -> str:
    return (
        f"rows from producer {at.name}, which {problem} at {address}. If trainers can't reach that address, start the "
        "producer with --advertise HOST, or with --relay"
    )
