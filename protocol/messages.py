"""The control messages. Each is a MessagePack array: its name, then its fields in order. New fields go last."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from feedline.protocol.errors import DataLost, FeedlineError, Finished, Mismatch, ProtocolError
from feedline.protocol.limits import (
    CHUNK_S,
    LEASES_PER_WORKER,
    MAX_CHUNK_ROWS,
    MAX_RANGES,
    MAX_STREAMS,
    WITNESSED_LANES,
)
from feedline.protocol.order import MARK_BYTES, Count, Cursor, Extent, LaneId, Positive
from feedline.protocol.stream import Name, StreamInfo

Port: TypeAlias = Annotated[int, Meta(ge=0, le=65535)]
Text: TypeAlias = Annotated[str, Meta(max_length=1000)]
_ERRORS: dict[str, type[FeedlineError]] = {"mismatch": Mismatch, "lost": DataLost, "finished": Finished}


class Message(Struct, tag=True, array_like=True):
    pass


class Place(Struct, frozen=True, array_like=True):
    """Where a chunk's bytes are, for as long as the first eight hold `stamp`."""

    holder: Count
    offset: Count
    size: Count
    stamp: Count


class Chunk(Struct, frozen=True, array_like=True):
    lane: LaneId
    extent: Extent
    place: Place | None  # None if it has no rows.
    name: Text = ""  # Of its task, for a message if that doesn't repeat.

    def __post_init__(self) -> None:
        rows = self.extent.stop - self.extent.start
        sizes = len(self.extent.marks) in (0, (rows + 1) * MARK_BYTES) and len(self.extent.samples) in (0, rows)
        ends = self.extent.last or self.extent.failure
        if not (sizes and (0 < rows <= 16 * MAX_CHUNK_ROWS if self.place else rows == 0 and ends)):
            raise ValueError("a chunk's rows, marks and place disagree")


# Any peer and the broker.


class Bye(Message):
    pass


class Refused(Message):
    kind: Literal["error", "mismatch", "lost", "finished"]
    reason: str

    @classmethod
    def of(cls, error: FeedlineError) -> Refused:
        kind: Any = next((kind for kind, its_class in _ERRORS.items() if isinstance(error, its_class)), "error")
        return cls(kind, str(error))

    def error(self) -> FeedlineError:
        return _ERRORS.get(self.kind, FeedlineError)(self.reason)


class AskStatus(Message):
    pass


class Status(Message):
    report: dict[str, Any]


# A producer to the broker.


class ProducerHello(Message):
    holder: Positive  # Random, for the life of the process.
    name: Text
    workers: Annotated[int, Meta(ge=1, le=65536)]
    arena_bytes: Positive
    streams: Annotated[list[StreamInfo], Meta(max_length=MAX_STREAMS)]


class Serving(Message):
    """Ready for leases. A Made follows for each chunk that it already holds."""

    host: Text  # Empty for the address that the broker sees.
    port: Port  # 0 to be reached through the broker.
    returning: bool = False  # It has served before.
    generators: list[tuple[Name, LaneId, Count]] = []  # Suspended, before these rows.


class Made(Message):
    lease: Count  # 0 for work from an earlier session.
    stream: Name
    chunk: Chunk
    seconds: Annotated[float, Meta(ge=0, le=1e9)] = 0.0


class Short(Message):
    """No free run of the arena has `size` bytes. Answered with a Drop or a Cancel."""

    lease: Count
    size: Count
    running: list[Count] = []  # The leases that have room. All others wait behind this one.


class Returned(Message):
    lease: Count


class Working(Message):
    """A lease is taking a while."""

    lease: Count
    row: Count  # Before the lease's start while a generator is replayed.
    reads: Count  # Rises while the source gives rows.


# The broker to a producer.


class ProducerWelcome(Message):
    public: bool  # Whether other hosts can reach the broker, and so may need the producer.
    relay_gate: Count
    relay_port: Port


class Lease(Message):
    id: Count
    stream: Name
    lane: LaneId
    params: str
    start: Count
    rows: Positive  # At most.
    size: Positive  # Bytes to set aside.
    most_bytes: Positive  # Stop early rather than pass this.
    movable: bool = False  # Whether replaying the generator on another worker would be quick.
    most_s: Annotated[float, Meta(gt=0)] = 8 * CHUNK_S  # Stop early if the rows turn out this slow.
    depth: Positive = LEASES_PER_WORKER  # A worker may have this many, with this one.


class Drop(Message):
    stamp: Count


class Cancel(Message):
    lease: Count


class Forget(Message):
    """Close the lane's generators."""

    stream: Name
    lane: LaneId


# A reader to the broker.


class ReaderHello(Message):
    reader: Positive  # Random, for the life of the loader.
    name: Text
    stream: Name
    job: Name | None = None
    rank: Count = 0
    ranks: Positive = 1
    together: Count = 0  # How many of the job's ranks must begin an epoch before this one may end it.
    join: bool = False  # Whether it asks where the running jobs are.


class Want(Message):
    """All that a reader wants now. It replaces the last."""

    cursor: Cursor
    ranges: Annotated[list[tuple[LaneId, Count, Count]], Meta(max_length=MAX_RANGES)]  # Most urgent first.
    need: tuple[LaneId, Count] | None  # The row that its trainer waits for.
    next_params: str


class Begun(Message):
    epoch: Count
    step: Count | None  # Batches before it, where all ranks must agree on that.


class Witness(Message):
    """How far this rank was offered generators' rows, for a broker that may have forgotten. Each extent is empty."""

    ends: Annotated[list[tuple[LaneId, Extent, Text]], Meta(max_length=WITNESSED_LANES)]  # With their tasks' names.


# The broker to a reader.


class ReaderWelcome(Message):
    info: StreamInfo
    cursor: Cursor | None = None  # Where to join.


class HolderAt(Message):
    holder: Count
    name: Text
    host: Text  # Empty for the broker's.
    port: Port
    gate: Count  # Whose port it is: the holder's own, or the relay's.


class HolderGone(Message):
    holder: Count


class Offer(Message):
    """A chunk has entered one of the reader's ranges."""

    chunk: Chunk


class Gone(Message):
    lane: LaneId
    start: Count


class Advice(Message):
    ahead: Count  # Rows to want, so that all workers are busy.
    short_task_rows: Count  # What a short task has been giving.


class Waiting(Message):
    reason: str
    progress: Count = 0  # Changes while work on the row that is needed moves.


class Together(Message):
    epoch: int  # Every rank has begun this one. -1 for none.
    behind: list[int] = []  # Some of the ranks that have begun no later one.
    warning: str = ""


# A live stream and its readers. Its rows are one lane, numbered from the stream's first and across its epochs.

LIVE_LANE = LaneId(0, 0, 0)


def live_cursor(cursor: Cursor, at: int, log: int) -> Cursor:
    """`cursor`, placed at a row of the lane. `log` is the random id of this numbering."""
    return Cursor(cursor.epoch, row=cursor.row, next_task=1, open=((0, at, log),))


def live_row(cursor: Cursor) -> int:
    return cursor.open[0][1]


class Seek(Message):
    """Answered by Found, and then by all that follows the cursor, in order, as far as each Want reaches."""

    number: Count
    cursor: Cursor  # Placed, or else the start of an epoch.
    held: Cursor | None = None  # Its trainer's, if this only takes up where it was. None for a resume or a jump.


class Found(Message):
    number: Count
    cursor: Cursor


class Ended(Message):
    epoch: Count
    row: Count


class Closed(Message):
    """All writers have closed, and this epoch never begins."""

    epoch: Count


class Lost(Message):
    """These rows are gone. Row `stop` is in `epoch`, which began at `epoch_start`."""

    start: Count
    stop: Count
    epoch: Count
    epoch_start: Count


# A Writer, Replay or Variable and the broker. The rest of their talk is on the store's port.


class StoreHello(Message):
    """Asks for a channel, in place of any that this session had."""

    number: Count = 0


class StoreAt(Message):
    number: Count
    port: Port
    holder: Count
    salt: Annotated[bytes, Meta(min_length=16, max_length=16)]  # Names the channel, and makes its keys.


encode = msgspec.msgpack.Encoder().encode


class Decoder:
    """Decodes the kinds of message that one role accepts."""

    def __init__(self, kinds: Any) -> None:
        self.kinds = kinds
        self._decode = msgspec.msgpack.Decoder(kinds).decode

    def __call__(self, data: Any) -> Any:
        try:
            return self._decode(data)
        except Exception as error:
            raise ProtocolError(f"a malformed message: {str(error)[:300]}") from None
