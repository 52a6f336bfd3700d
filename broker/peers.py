"""The broker's records of who is connected."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Raw

from feedline.protocol.limits import CHUNK_S, LEASES_PER_WORKER
from feedline.protocol.messages import Advice, HolderAt, Message, ProducerHello, ReaderHello, Waiting
from feedline.protocol.order import Cursor, LaneId

if TYPE_CHECKING:
    from feedline.broker.directory import Entry, Range, Stream
    from feedline.broker.online.live import LiveStream


@dataclass(eq=False)
class Peer:
    """One session."""

    host: str  # As the broker sees it.
    with_mail: dict[Peer, None]  # Shared by all peers: those that have something to be sent.
    heard_at: float = 0.0
    outbox: list[Message | Raw] = field(default_factory=list)
    role: Producer | Reader | None = None
    channel: bytes = b""  # To the store, if it has one.

    def send(self, message: Message | Raw) -> None:
        self.outbox.append(message)
        self.with_mail[self] = None


@dataclass(eq=False)
class Pace:
    """How fast one producer's workers make one stream. Recent chunks count most."""

    seconds: float = 0.0
    rows: float = 0.0
    row_s: float = 0.0
    most_rows: int = 0  # In one chunk so far.

    def add(self, rows: int, seconds: float) -> None:
        self.rows, self.seconds = 0.75 * self.rows + rows, 0.75 * self.seconds + seconds
        self.row_s, self.most_rows = self.seconds / self.rows, max(self.most_rows, rows)


@dataclass(eq=False)
class Producer:
    peer: Peer
    hello: ProducerHello
    arrived_at: float
    streams: dict[Stream, Pace] = field(default_factory=dict)  # Empty until it is admitted.
    at: HolderAt | None = None  # None until it is serving.
    leases: dict[int, Entry] = field(default_factory=dict)
    held: dict[Entry, None] = field(default_factory=dict)  # Oldest first.
    # Held chunks that no reader wants now, oldest first: those of plain data, and those of generators.
    spare: tuple[dict[Entry, None], dict[Entry, None]] = field(default_factory=lambda: ({}, {}))
    short: dict[Entry, None] = field(default_factory=dict)  # Leases that wait for room,
    running: set[int] = field(default_factory=set)  # and those that go on meanwhile.
    used_bytes: int = 0  # Held, and set aside for leases.
    spare_bytes: int = 0
    cramped: bool = False  # A lease found no room, and nothing has been dropped since.
    generators: int = 0
    rows_made: int = 0
    busy_s: float = 0.0
    chunk_s: float = CHUNK_S  # Recent chunks count most.
    depth: int = LEASES_PER_WORKER


@dataclass(eq=False)
class Reader:
    peer: Peer
    hello: ReaderHello
    stream: Stream | None = None
    live: LiveStream | None = None  # In place of `stream`.
    cursor: Cursor | None = None  # Where it is fetching.
    begun_epoch: int | None = None  # Where its trainer is.
    params: dict[int, str] = field(default_factory=dict)
    ranges: dict[LaneId, Range] = field(default_factory=dict)  # Most urgent first.
    lacking: dict[Range, None] = field(default_factory=dict)  # Those of them that may have a gap.
    need: tuple[LaneId, int] | None = None
    served_s: float = 0.0  # Work done for it, over its weight: the reader with the least goes next.
    weight: int = 1
    advice: Advice | None = None
    waiting: Waiting | None = None
