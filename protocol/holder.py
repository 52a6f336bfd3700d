"""Answers fetches from an arena, on a thread of its own so that bulk bytes never delay a heartbeat."""

from __future__ import annotations

import logging
import os
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from feedline.protocol.address import Address
from feedline.protocol.arena import ArenaReader, Door
from feedline.protocol.buffers import BufferPool
from feedline.protocol.chunk import Layout, encode_layout
from feedline.protocol.dtypes import Array, bytes_of
from feedline.protocol.errors import ProtocolError
from feedline.protocol.keys import Key
from feedline.protocol.limits import MIB, PIECE_BYTES, SILENCE_S
from feedline.protocol.link import DataClient, DataServer, Link, Loop
from feedline.protocol.memory import STAMP
from feedline.protocol.messages import encode
from feedline.protocol.seal import (
    INLINE_BYTES,
    REPLY_HEAD,
    REQUEST_HEAD,
    Fetch,
    Gate,
    Reply,
    Seal,
    decode_fetches,
    new_ticket,
)

log = logging.getLogger("feedline")
PING = b"ping"  # From a holder to the relay, which sends it back.
_BYTES_AHEAD = 2 * PIECE_BYTES + 1


@dataclass(eq=False)
class _Backlog:
    replies: deque[Iterator[Array]] = field(default_factory=deque)
    unsent: int = 0  # Bytes that ZeroMQ still holds.


class Holder:
    """Serves one arena: by its descriptor on this host, and sealed on `listener` or through the broker's relay."""

    def __init__(self, holder: int, arena_fd: int, key: Key, listener: socket.socket | None) -> None:
        self._id, self._arena_fd, self._key, self._listener = holder, arena_fd, key, listener
        self._relay: tuple[Address, int] | None = None  # Its address and gate.
        self._connected_to: tuple[Address, int] | None = None
        self._link: Link | None = None
        self._heard_at = 0.0
        self._arena = ArenaReader(arena_fd)
        self._pool = BufferPool()
        self._backlogs: dict[bytes, _Backlog] = {}  # By reader.
        self._sent: deque[tuple[bytes, _Backlog, int]] = deque()
        self._seals = lru_cache(maxsize=256)(lambda way, salt: Seal(key, way, holder, salt))
        self._reachable = threading.Event()

    def set_up(self, loop: Loop) -> Callable[[], None]:
        self._loop = loop
        loop.after_round.append(self._send_more)
        door = Door(loop, self._id, self._arena_fd, self._key)
        if self._listener:
            self._link = DataServer(loop, self._listener, Gate(self._key, self._id).admits, self._on_readable)
            self._reachable.set()
        else:
            loop.on_tick.append(self._keep_relay)
            loop.after_round.append(lambda: self._keep_relay() if self._relay != self._connected_to else None)
        return door.close

    def become_reachable(self, loop: Loop, relay: Address, gate: int) -> None:
        """From the owner's thread. Returns once a fetch would arrive, or after a moment if that takes longer."""
        if self._listener is None and self._relay != (relay, gate):
            self._reachable.clear()
            self._relay = relay, gate
            loop.wake()
        self._reachable.wait(SILENCE_S / 3)

    def _keep_relay(self) -> None:
        relay = self._relay
        if relay and (relay != self._connected_to or self._loop.now - self._heard_at > 3 * SILENCE_S):
            if self._link:
                self._link.close()
            ticket, route = new_ticket(self._key, relay[1]), b"h" + STAMP.pack(self._id)
            self._link = DataClient(self._loop, relay[0], ticket, self._on_readable, routing_id=route)
            self._connected_to, self._heard_at = relay, self._loop.now
        if self._link:
            self._link.send(PING)

    def _on_readable(self) -> None:
        assert self._link
        for frames in self._link.received():
            self._heard_at = self._loop.now
            if len(frames) != 2:
                self._reachable.set()  # The relay has answered a ping.
                continue
            self.answer(frames[0].bytes, frames[1].buffer)

    def answer(self, route: bytes, request: memoryview) -> None:
        try:
            salt = REQUEST_HEAD.unpack_from(request)[1]
            fetches = decode_fetches(self._seals("request", salt).open(request, REQUEST_HEAD.size))
        except (ProtocolError, struct.error) as error:
            log.debug("ignored a request: %s", error)
            return
        backlog = self._backlogs.setdefault(route, _Backlog())
        backlog.replies += [self._frames(fetch, self._seals("reply", salt)) for fetch in fetches]
        self._send(route, backlog)

    def _send(self, route: bytes, backlog: _Backlog) -> None:
        """Only a few frames are sealed ahead of the socket, so that a slow or frozen reader costs little memory."""
        assert self._link
        while backlog.replies and backlog.unsent < _BYTES_AHEAD:
            try:
                frame = next(backlog.replies[0], None)
            except ProtocolError as error:
                log.debug("ignored a fetch: %s", error)
                frame = None
            if frame is None:
                backlog.replies.popleft()
            elif not self._link.send(route, frame):
                backlog.replies.clear()
            elif len(frame) > INLINE_BYTES:
                backlog.unsent += len(frame)
                weakref.finalize(frame, self._on_sent, route, backlog, len(frame)).atexit = False
                del frame
        if not backlog.replies and not backlog.unsent:
            self._backlogs.pop(route, None)

    def _on_sent(self, route: bytes, backlog: _Backlog, size: int) -> None:
        """On whichever thread lets go of a frame."""
        self._sent.append((route, backlog, size))
        self._loop.wake()

    def _send_more(self) -> None:
        while self._sent:
            route, backlog, size = self._sent.popleft()
            backlog.unsent -= size
            self._send(route, backlog)

    def _frames(self, fetch: Fetch, seal: Seal) -> Iterator[Array]:
        """Each frame is checked after it is sealed, and sent only if the chunk was still there."""
        table = self._arena.table(fetch.place)
        if table is not None:
            part = table.select(fetch.rows(table.rows), self._pool.empty)
            inline, pieces = split_buffers(list(map(bytes_of, part.buffers())))
            first = encode(Reply(encode_layout(Layout.of(part)), [buffer.tobytes() for buffer in inline]))
            for number, content in enumerate([first, *(piece.data for piece in pieces)]):
                frame = seal.seal(REPLY_HEAD.pack(fetch.id, number), content, self._pool.empty)
                if not self._arena.holds(fetch.place):
                    break
                yield frame
                del frame
            else:
                return
        yield seal.seal(REPLY_HEAD.pack(fetch.id, 0), encode(Reply()))


def shares_memory() -> bool:
    """Whether to try a holder's arena before its port."""
    return os.environ.get("FEEDLINE_SHARED_MEMORY", "1").strip().lower() not in ("0", "false", "no", "off")


def split_buffers(buffers: list[Array]) -> tuple[list[Array], list[Array]]:
    """Which bytes of a reply are inline, and the pieces of the rest. Both ends work this out alike."""
    inline, pieces, room = [], [], MIB
    for buffer in buffers:
        if len(buffer) <= min(INLINE_BYTES, room):
            inline.append(buffer)
            room -= len(buffer)
        else:
            pieces += [buffer[start : start + PIECE_BYTES] for start in range(0, len(buffer), PIECE_BYTES)]
    return inline, pieces
