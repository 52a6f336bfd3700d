"""The jobs that read a live stream: where their ranks are, and what keeps their steps alike. No I/O."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from feedline.broker.peers import Reader
from feedline.protocol import messages as m
from feedline.protocol.order import Cursor

ITEM_BYTES = 512  # What the broker's record of a chunk counts for, beside the chunk.
JobKey: TypeAlias = tuple[str, int, int]  # Its name, its ranks, and its reader if it has only that to go by.


@dataclass(eq=False, slots=True)
class Item:
    """A chunk, or an end, which has no rows."""

    number: int
    start: int
    stop: int
    epoch: int
    epoch_start: int
    message: m.Offer | m.Ended | m.Closed
    size: int = ITEM_BYTES
    owner: object = None  # Keeps its bytes.

    @property
    def epoch_after(self) -> int:
        return self.epoch + isinstance(self.message, m.Ended)

    def is_before(self, row: int) -> bool:
        return self.start < row and self.stop <= row


class Hold(NamedTuple):
    """The first row that someone's trainer hasn't had."""

    row: int
    who: str
    starving: bool = False  # It can't go on without more rows.


class Start(Struct):
    """Where a job's ranks begin."""

    asked: int | str | None
    found: Cursor  # The answer that the first of them got,
    told: dict[int, int] = {}  # and the reader of each rank that has had it.


class JobState(Struct):
    """What a durable stream's log says of a job."""

    key: JobKey
    name: str
    readers: dict[int, int]  # With their ranks. None are left once it has gone.
    seen: list[int] = []
    start: Start | None = None
    frontier: int = 0
    spared: tuple[int, int] = (0, 0)  # The numbers that its spared items lie between.


@dataclass(eq=False)
class Follower:
    """One reader, which keeps its place for a while after its session has ended."""

    id: int
    rank: int
    job: LiveJob
    reader: Reader | None = None
    kept: Hold | None = None  # Stands in for `held`, while the reader is joining or away,
    lapses_at: float | None = None  # until this time, which a tick sets.
    first: Cursor | None = None  # The oldest row when it joined.
    expected: bool = False  # It has yet to say what it was offered before the broker's restart.
    seek: m.Seek | None = None  # Until its epoch begins.
    held: int | None = None  # None until it is placed.
    reached: int | None = None  # The last `held`, which stays while it is away.
    fetched: int = 0
    stop: int = 0  # Of the rows that it wants.
    need: int | None = None
    next: int = 0  # The item to send it,
    row: int = 0  # and where those sent have brought it.
    epoch: int = 0
    mail: deque[tuple[int, m.Message]] = field(default_factory=deque)  # Until that version of its job is saved.

    def send(self, message: m.Message) -> None:
        self.mail.append((self.job.version, message))
        self.deliver()

    def deliver(self) -> None:
        while self.reader and self.mail and self.mail[0][0] <= self.job.saved:
            self.reader.peer.send(self.mail.popleft()[1])


@dataclass(eq=False)
class LiveJob:
    """Ranks must lose the same rows or none, so what one was offered is spared until all trainers have had it."""

    key: JobKey
    name: str
    followers: dict[int, Follower] = field(default_factory=dict)  # By id.
    seen: set[int] = field(default_factory=set)  # Ranks that have been placed.
    start: Start | None = None
    frontier: int = 0  # No rank has been offered this item, or a later one.
    spared: dict[int, Item] = field(default_factory=dict)  # Evicted from the stream. By number, in order.
    spared_bytes: int = 0
    version: int = 0  # Rises with each decision that a rank mustn't hear of until it is on disk.
    saved: int = 0

    @property
    def ranks(self) -> int:
        return self.key[1]

    def who(self, rank: int) -> str:
        return self.name if self.ranks == 1 else f"rank {rank} of {self.name}"

    def absentee(self) -> Hold | None:
        if self.start is None or len(self.seen) >= self.ranks:
            return None
        rank = next(rank for rank in range(self.ranks) if rank not in self.seen)
        return Hold(m.live_row(self.start.found), f"{self.who(rank)}, which hasn't come yet,")

    def slowest(self) -> tuple[int, str]:
        """The first row that some trainer hasn't had, and whose it is. A break gives up rows that were fetched."""
        if absentee := self.absentee():
            return absentee[:2]
        places = ((f.reached, f.rank) for f in self.followers.values() if f.reached is not None)
        row, rank = min(places, default=(2**63, 0))
        return row, self.who(rank)

    def spare(self, item: Item) -> None:
        if item.number not in self.spared:
            self.spared[item.number] = item
            self.spared_bytes += item.size

    def release_first(self) -> None:
        self.spared_bytes -= self.spared.pop(next(iter(self.spared))).size

    def trim(self) -> None:
        row = self.slowest()[0] if self.spared else 0
        while self.spared and next(iter(self.spared.values())).is_before(row):
            self.release_first()

    def state(self) -> JobState:
        readers = {follower.id: follower.rank for follower in self.followers.values()}
        start = self.start and Start(self.start.asked, self.start.found, dict(self.start.told))
        spared = (next(iter(self.spared)), next(reversed(self.spared)) + 1) if self.spared else (0, 0)
        return JobState(self.key, self.name, readers, sorted(self.seen), start, self.frontier, spared)
