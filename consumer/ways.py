"""The two ways that a piece's bytes reach a loader: from a mapped arena, and sealed over the network."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from os import urandom

from feedline.consumer.pieces import Piece
from feedline.consumer.window import Window
from feedline.protocol.address import Address
from feedline.protocol.arena import ArenaReader
from feedline.protocol.chunk import check_shapes, decode_layout
from feedline.protocol.dtypes import Array, bytes_of
from feedline.protocol.errors import ProtocolError
from feedline.protocol.holder import split_buffers
from feedline.protocol.keys import Key
from feedline.protocol.limits import FETCH_SILENCE_S, KIB, MIB, PIECE_BYTES, TICK_S
from feedline.protocol.link import DataClient, Loop
from feedline.protocol.messages import HolderAt, encode
from feedline.protocol.seal import REPLY_HEAD, REQUEST_HEAD, SALT_BYTES, Fetch, Seal, decode_reply, new_ticket
from feedline.protocol.table import Table

_FETCHES_IN_A_FRAME = 256
_GATHERED_BYTES = MIB


def copy_from_arena(arena: ArenaReader, piece: Piece, window: Window) -> int:
    """Returns the bytes copied."""
    table = arena.table(piece.place)
    if table is not None:
        part = piece.copy_from(table)
        if arena.holds(piece.place):
            window.fetched(piece, part)
            return part.nbytes
    window.missed(piece, "gone")
    return 0


@dataclass
class _Transfer:
    piece: Piece
    asked_at: float
    part: Table | None = None
    unfilled: deque[Array] = field(default_factory=deque)
    frames: int = 0

    def __post_init__(self) -> None:
        extent = self.piece.chunk.extent  # Until the first frame has come, rows are taken to be of one size.
        self.owed_bytes = self.piece.place.size * len(self.piece.rows) // (extent.stop - extent.start)


class Connection:
    """To one holder. After silence or a bad frame it is replaced, and what it owed is fetched again."""

    def __init__(
        self, loop: Loop, at: HolderAt, address: Address, key: Key, window: Window, on_readable: Callable[[], None]
    ) -> None:
        self._loop, self._window, self.at, self.address = loop, window, at, address
        salt = urandom(SALT_BYTES)
        self._head = REQUEST_HEAD.pack(at.holder, salt)
        self._requests, self._replies = (Seal(key, way, at.holder, salt) for way in ("request", "reply"))
        self._link = DataClient(loop, address, new_ticket(key, at.gate), on_readable)
        self._ids = count()
        self._transfers: dict[int, _Transfer] = {}
        self._heard_at = loop.now
        self._round_trip_s: float | None = None  # The shortest.
        self._tick_bytes = 0
        self.transit_bytes = 0.0  # What came in a round trip, lately.
        self._foreseeable = True  # Whether replies have been as long as expected.
        self.patience_s = FETCH_SILENCE_S
        self.broken = False

    @property
    def silent_s(self) -> float:
        """How long it has owed bytes and brought none."""
        return self._loop.now - self._heard_at if self._transfers else 0.0

    def request(self, pieces: list[Piece]) -> None:
        if not self._transfers:
            self._heard_at = self._loop.now
        fetches = [Fetch.of(next(self._ids), piece.place, piece.rows) for piece in pieces]
        self._transfers.update({fetch.id: _Transfer(piece, self._loop.now) for fetch, piece in zip(fetches, pieces)})
        for start in range(0, len(fetches), _FETCHES_IN_A_FRAME):
            self._link.send(self._requests.seal(self._head, encode(fetches[start : start + _FETCHES_IN_A_FRAME])))
        self._gather_if_more_follows()

    def _gather_if_more_follows(self) -> None:
        """Only while later bytes are sure to push the next frame's last ones through."""
        owed = sum(map(attrgetter("owed_bytes"), self._transfers.values()))
        more = self._foreseeable and owed > PIECE_BYTES + 2 * _GATHERED_BYTES
        self._link.wake_for(_GATHERED_BYTES if more else 1)

    def tick(self) -> None:
        self.transit_bytes, self._tick_bytes = self._tick_bytes / TICK_S * (self._round_trip_s or 0), 0
        if self.silent_s > TICK_S / 2:  # Whatever went wrong, nothing may stay behind in the kernel.
            self._link.wake_for(1)

    def read(self) -> int:
        """Returns the bytes received. It stops at each whole piece, so that a finished block is handed on at once."""
        size = 0
        for frames in self._link.received():
            self.patience_s = max(FETCH_SILENCE_S, 3 * self.silent_s)
            self._heard_at = self._loop.now
            self._window.progress += 1
            size += len(frames[-1])
            try:
                if self._take(frames[-1].buffer):
                    break
            except (ProtocolError, struct.error):
                self.broken = True
                break
        self._gather_if_more_follows()
        self._tick_bytes += size
        return size

    def _take(self, frame: memoryview) -> bool:
        fetch, number = REPLY_HEAD.unpack_from(frame)
        transfer = self._transfers.get(fetch)
        if transfer is None or not transfer.piece.wanted:
            self._transfers.pop(fetch, None)
            return False
        piece = transfer.piece
        if number == 0:
            waited_s = self._loop.now - transfer.asked_at
            self._round_trip_s = min(waited_s, self._round_trip_s or waited_s)
            reply = decode_reply(self._replies.open(frame, REPLY_HEAD.size))
            if not reply.layout:
                self._foreseeable = False
                self._window.missed(self._transfers.pop(fetch).piece, "gone")
                return False
            layout = decode_layout(reply.layout)
            if layout.rows != len(piece.rows) or sum(buffer.nbytes for buffer in layout.buffers()) > piece.place.size:
                raise ProtocolError("a reply doesn't match its fetch")
            transfer.part = piece.filling.gather.reserve(piece.span.at, layout)
            self._foreseeable &= transfer.part.nbytes > 0.8 * transfer.owed_bytes - KIB
            inline, pieces = split_buffers(list(map(bytes_of, transfer.part.buffers())))
            if list(map(len, inline)) != list(map(len, reply.inline)):
                raise ProtocolError("a reply doesn't match its layout")
            for buffer, content in zip(inline, reply.inline):
                buffer.data[:] = content
            transfer.unfilled, transfer.frames = deque(pieces), 1
        elif number == transfer.frames:
            self._replies.open(frame, REPLY_HEAD.size, into=transfer.unfilled.popleft().data)
            transfer.frames += 1
        else:
            raise ProtocolError("a frame is missing")
        if transfer.unfilled or transfer.part is None:
            transfer.owed_bytes = sum(map(len, transfer.unfilled))
            return False
        check_shapes(transfer.part)
        del self._transfers[fetch]
        self._window.fetched(piece, transfer.part)
        return True

    def close(self) -> None:
        self._link.close()
        for transfer in self._transfers.values():
            self._window.missed(transfer.piece, "retry")
        self._transfers.clear()
