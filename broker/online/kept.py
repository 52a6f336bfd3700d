"""What pushed streams, tables and variables share: each write happens once, and nothing shows until it is on disk.

A write is applied at once, by the same code that applies it after a restart, and its record is queued for the disk.
What would reveal it, an answer or an offer of its rows, waits until the record is saved.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

from msgspec import Struct

from feedline.broker.online.live import LiveStream
from feedline.protocol import calls as c
from feedline.protocol.errors import FeedlineError, Mismatch, ProtocolError
from feedline.protocol.limits import MAX_PEERS, MIB
from feedline.protocol.messages import HolderAt, Message
from feedline.protocol.stock import Parcel, Stock

_CLIENTS_REMEMBERED = 4 * MAX_PEERS  # One that is forgotten has been silent while this many others wrote.
_SLACK_BYTES = 32 * MIB  # A log is written afresh once it takes twice what it holds, and this much more.


class Head(Message):
    """A log's first record."""

    kind: str
    name: str
    id: int
    last_writes: list[tuple[int, int, int]]  # Client, number, and the value that it was answered with.
    state: Any


class Change(Message):
    client: int
    number: int
    write: c.Write
    index: int = 0  # The writer's.
    first: int = 0  # A stream's items before this one were evicted.
    time: float = 0.0


class Part(Message):
    """Some of what was held when the log was written afresh, or news of it that is no client's write."""

    label: str
    numbers: tuple[int, ...] = ()
    state: Any = None


Record: TypeAlias = tuple[Head | Change | Part, Parcel | None]


class Reply(NamedTuple):
    answer: Message
    parcel: Parcel | None = None


@dataclass(eq=False)
class Commons:
    """What all that is kept draws on."""

    stock: Stock
    at: HolderAt
    memory_bytes: int
    streams: dict[str, LiveStream]  # Shared with the thread that serves readers,
    lock: AbstractContextManager[Any]  # under this.
    taken: Callable[[str], bool]  # Whether producers serve a stream of that name.
    new_id: Callable[[], int]
    reserved_bytes: int = 0  # By tables.
    now: float = 0.0  # By the wall, since rows age across restarts.
    kept: dict[str, Kept] = field(default_factory=dict)

    @property
    def free_bytes(self) -> int:
        return self.memory_bytes - self.reserved_bytes - self.stock.used


class Kept:
    kind: ClassVar[str]

    def __init__(self, commons: Commons, name: str, its_id: int, *, durable: bool) -> None:
        self.commons, self.name, self.id, self.durable = commons, name, its_id, durable
        self.last_writes: dict[int, tuple[int, int]] = {}  # By client, least recent first.
        self.unsaved: list[Record] = []
        self.logged = self.saved = 0  # Records so far.
        self.urgent = 0  # Reads wait for the records up to here. Later ones only change the chances of a draw.
        self.file_bytes = 0
        self.rewrite_after_bytes = 0  # Put off, after the disk had no room for a second copy.
        self.saving = self.rewriting = self.removed = False
        self.trouble = ""  # With the disk.
        self._gated: deque[tuple[int, Callable[[], None]]] = deque()

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"

    # For each kind.

    def open(self, opening: Any) -> c.Opened:
        return c.Opened(self.id)

    def prepare(self, opening: Any, change: Change, parcel: Parcel | None) -> str | None:
        """Raise if the write is bad, say what it must wait for, or else complete `change` and return None."""
        raise NotImplementedError

    def apply(self, change: Change, parcel: Parcel | None) -> int:
        raise NotImplementedError

    def done(self, change: Change, value: int) -> c.Done:
        return c.Done(value)

    def read(self, read: c.Read) -> Reply | str:
        raise ProtocolError(f"a {type(read).__name__} is out of place")

    def catch_up(self) -> None:
        """Log what has changed on another thread."""

    def state(self) -> Struct | None:
        return None

    def parts(self) -> Iterable[Record]:
        """With `state`, all that it holds. It is run on another thread, while `rewriting` is set."""
        raise NotImplementedError

    def restore(self, part: Part, parcel: Parcel | None) -> None:
        raise NotImplementedError

    def recovered(self) -> None:
        pass

    def release(self) -> None:
        """It has been removed."""

    def report(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def held_bytes(self) -> int:
        raise NotImplementedError

    # Writing.

    def write(self, opening: c.Open, number: int, write: c.Write, parcel: Parcel | None) -> Reply | str:
        change = Change(opening.client, number, write, time=self.commons.now)
        last, value = self.last_writes.get(opening.client, (0, 0))
        if number > last:
            if reason := self.prepare(opening, change, parcel):
                return reason
            parcel = self.commons.stock.adopt(parcel) if parcel and self.durable else parcel
            self.log(change, parcel, urgent=not isinstance(write, c.Update))
            value = self.redo(change, parcel)
        return Reply(self.done(change, value))

    def redo(self, change: Change, parcel: Parcel | None) -> int:
        value = self.apply(change, parcel)
        self.last_writes.pop(change.client, None)
        self.last_writes[change.client] = change.number, value
        if len(self.last_writes) > _CLIENTS_REMEMBERED:
            del self.last_writes[next(iter(self.last_writes))]
        return value

    def log(self, record: Change | Part, parcel: Parcel | None = None, *, urgent: bool = True) -> None:
        if self.durable:
            self.unsaved.append((record, parcel))
            self.logged += 1
            self.urgent = self.logged if urgent else self.urgent

    def when_saved(self, action: Callable[[], None]) -> None:
        if self.saved == self.logged:
            action()
        else:
            self._gated.append((self.logged, action))

    def head(self) -> Head:
        last_writes = [(client, *last) for client, last in self.last_writes.items()]
        return Head(self.kind, self.name, self.id, last_writes, self.state())

    @property
    def bloated(self) -> bool:
        coming = sum(parcel.size for _, parcel in self.unsaved if parcel)
        return self.file_bytes + coming > max(2 * self.held_bytes + _SLACK_BYTES, self.rewrite_after_bytes)

    def mark_saved(self, records: int, file_bytes: int) -> None:
        del self.unsaved[:records]
        self.saved, self.file_bytes, self.trouble = self.saved + records, file_bytes, ""
        while self._gated and self._gated[0][0] <= self.saved:
            self._gated.popleft()[1]()

    def check_same(self, ours: Struct, theirs: Struct) -> None:
        for name in ours.__struct_fields__:
            if getattr(ours, name) != getattr(theirs, name):
                raise Mismatch(
                    f"{self} exists with {name}={getattr(ours, name)!r}, not {getattr(theirs, name)!r}. Pass the same "
                    "settings, use another name, or delete it with `feedline remove`."
                )


def needed(parcel: Parcel | None) -> Parcel:
    if parcel is None:
        raise FeedlineError("a write came without its rows")
    return parcel
