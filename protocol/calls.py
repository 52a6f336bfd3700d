"""What a Writer, Replay or Variable asks of the broker's store, and the answers. docs/online-protocol.md has more."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from feedline.protocol.chunk import Layout
from feedline.protocol.dtypes import Array
from feedline.protocol.limits import GIB
from feedline.protocol.messages import Message, Refused
from feedline.protocol.order import Count, Positive
from feedline.protocol.stream import Name
from feedline.protocol.table import Form, Table

MAX_WRITERS = 10_000  # Declared for one stream: as many as a broker has peers.
MAX_DRAW = 2**24  # Rows in one sample or pop.
NO_LIMIT = 2**60
Seconds: TypeAlias = Annotated[float, Meta(gt=0, le=1e18)]


class StreamSettings(Struct, frozen=True):
    writers: Annotated[int, Meta(ge=1, le=MAX_WRITERS)] | None = None
    capacity: Positive | None = None
    max_bytes: Positive = GIB
    on_full: Literal["wait", "drop"] = "wait"
    durable: bool = True


class TableSettings(Struct, frozen=True):
    capacity: Positive
    alpha: Annotated[float, Meta(ge=0, le=1e18)] = 0.0
    min_size: Positive = 1
    max_age: Seconds | None = None
    samples_per_push: Seconds | None = None
    durable: bool = True


# A channel's first call is one of these.


class Open(Message):
    client: Positive  # Random, for the life of the object.
    name: Name
    known: Count  # The id in the last Opened, or 0.


class OpenStream(Open):
    settings: StreamSettings
    index: Count = 0


class OpenTable(Open):
    settings: TableSettings | None  # None to join one.
    next_key: Count = 0  # Above every key that this client has seen.
    fields: bytes = b""  # What it last heard of the table's rows.


class OpenVariable(Open):
    pass


class Delete(Message):
    name: Name


# Writes. Each is carried out once, however often it is sent, and in the order of its client's numbers.


class Push(Message):
    """With the rows. For a table they are flat, and a last column has their priorities, or NaN for the default."""


class EndEpoch(Message):
    pass


class Close(Message):
    pass


class Declare(Message):
    """Fixes the fields of a table that has none yet. The answer has the table's."""

    fields: bytes  # An encoded layout of no rows.


class Update(Message):
    """With keys and priorities."""


class Replace(Message):
    """With flat rows, and then their keys."""


class Remove(Message):
    """With keys."""

    all_or_none: bool = False


class Set(Message):
    """With one row."""

    version: Count | None = None


# Reads, which never wait behind their client's writes.


class Sample(Message):
    """Answered with flat rows, their keys, and the table's least chance of a draw over each row's."""

    rows: Annotated[int, Meta(ge=1, le=MAX_DRAW)]


class Oldest(Message):
    """Answered with flat rows and their keys."""

    rows: Annotated[int, Meta(ge=1, le=MAX_DRAW)]


class Size(Message):
    pass


class Get(Message):
    at_least: Count = 0
    held: tuple[Count, Count] | None = None  # The variable's id, and a version that needn't be sent.


class Withdraw(Message):
    """Under the number of a read that is no longer wanted. It has no answer."""


# Answers.


class Opened(Message):
    id: Positive  # Random, for the life of the stream, table or variable.
    epoch: Count = 0
    room: Count = NO_LIMIT  # Rows that a stream would take now.
    max_bytes: Count = NO_LIMIT  # Of one push.
    settings: TableSettings | None = None


class Done(Message):
    value: Count = 0
    room: Count = NO_LIMIT
    fields: bytes = b""
    next_key: Count = 0


class Pending(Message):
    """No answer yet. One comes each tick."""

    reason: str
    failing: bool = False  # Whether the caller should raise. The broker keeps trying.


Opening: TypeAlias = OpenStream | OpenTable | OpenVariable | Delete
Write: TypeAlias = Push | EndEpoch | Close | Declare | Update | Replace | Remove | Set
Read: TypeAlias = Sample | Oldest | Size | Get
Answer: TypeAlias = Opened | Done | Pending | Refused


def flat(columns: list[Array]) -> Table:
    """A table's rows travel without their nesting, which only its clients need."""
    return Table(Form("tuple", (Form("array"),) * len(columns)), list(columns), len(columns[0]))


def row_shapes(layout: Layout) -> list[tuple[str, tuple[int, ...]]]:
    """The dtype and shape of each field of one row."""
    return [(buffer.dtype, buffer.shape[1:]) for buffer in layout.buffers()]
