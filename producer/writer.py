"""`fl.Writer`: pushes rows into a live stream."""

from __future__ import annotations

import logging
from collections import deque
from contextlib import suppress
from typing import Any, Literal

from feedline.producer.mould import Mould, Unfit
from feedline.protocol import calls as c
from feedline.protocol.endpoint import PUSH_BYTES, Endpoint, Sender, from_batch
from feedline.protocol.errors import FeedlineError, UsageError, whole_number
from feedline.protocol.limits import GIB, KIB, MAX_CHUNK_ROWS
from feedline.protocol.remote import Call
from feedline.protocol.table import NO_ROWS, Table
from feedline.protocol.text import show_bytes
from feedline.protocol.tree import tabulate
from feedline.protocol.values import Sample, canonical, size_of

log = logging.getLogger("feedline")
_SMALL_BATCH_BYTES = 256 * KIB  # Up to here, a message of its own costs a batch more than another copy does.
_MOST_MOULDS = 8  # For samples, and for batches. A writer that needs more has rows that keep changing.


class Writer(Endpoint):
    """Pushes into a live stream, which any number of jobs `subscribe` to.

    With `writers=N` an epoch ends once each `index` has ended it or closed. Without, writers come and go, and any one's
    `end_epoch` ends it. `capacity` counts rows. All writers of a stream pass the same settings.
    """

    def __init__(
        self,
        stream: str,
        *,
        writers: int | None = None,
        index: int = 0,
        capacity: int | None = None,
        max_bytes: int = GIB,
        on_full: Literal["wait", "drop"] = "wait",
        durable: bool = True,
        broker: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__("stream", stream, broker, timeout)
        self._who = f"the writer of {self._who}"
        if on_full not in ("wait", "drop"):
            raise UsageError(f'on_full must be "wait" or "drop", not {on_full!r}')
        settings = c.StreamSettings(
            None if writers is None else whole_number("writers", writers, 1, c.MAX_WRITERS),
            None if capacity is None else whole_number("capacity", capacity),
            whole_number("max_bytes", max_bytes, 4 * KIB),
            on_full,
            bool(durable),
        )
        index = whole_number("index", index, 0, (settings.writers or c.NO_LIMIT) - 1)
        self.pushed = 0
        """Rows that this writer has pushed."""
        self._sender = self._connect(_Rows(self.name, settings, index))
        self._wait_until_open(self._sender)

    @property
    def epoch(self) -> int:
        """The epoch that the next row goes into. Without `writers`, as far as this writer has heard."""
        return self._sender.epoch

    def push(self, sample: Sample) -> None:
        """Copies the sample, and waits while the stream is full. After a Timeout it hasn't been pushed."""
        sender = self._sender
        if (mould := sender.moulds[False]) and (leaves := mould.leaves_of(sample)):
            return self._pour(mould, leaves, 1)
        row = canonical(sample)
        size = size_of(row)
        with self._lock():
            self._admit(size)
            sender.add(row, size)
            self.pushed += 1
            if sender.moulds_left[False]:
                sender.remould(sample, tabulate([row]) if size <= PUSH_BYTES else NO_ROWS, batched=False)

    def push_batch(self, batch: Any) -> None:
        """Pushes each row of a batch: a sample's nesting, with an array or a list of rows at each leaf."""
        sender = self._sender
        leaves = mould.leaves_of(batch) if (mould := sender.moulds[True]) else None
        rows = len(leaves[0]) if leaves else 0
        if mould and leaves and 0 < rows <= mould.most_rows and rows * mould.row_bytes <= _SMALL_BATCH_BYTES:
            return self._pour(mould, leaves, rows)
        table = from_batch(batch)
        with self._lock():
            self._admit(table.nbytes // max(1, table.rows))
            sender.add_table(table)
            self.pushed += table.rows
            if sender.moulds_left[True] and table.rows and not leaves:
                sender.remould(batch, table, batched=True)

    def flush(self) -> None:
        """Returns once the broker has every row, on its disk if the stream is durable."""
        with self._lock():
            self._sender.flush()

    def end_epoch(self) -> None:
        """Flushes, too. After a Timeout the end is still on its way: call `flush` to go on waiting."""
        with self._lock():
            self._sender.end(c.EndEpoch())

    def close(self) -> None:
        """Flushes. With `writers`, this index then counts as having ended every epoch."""
        self._close_after(self._sender, lambda rows: rows.end(c.Close() if rows.settings.writers else None))

    def __reduce__(self) -> Any:
        raise TypeError("a Writer can't be pickled. Make one in each process that pushes.")

    def _lock(self) -> Any:
        if self._sender.remote.forked:
            raise FeedlineError("a Writer can't be used after a fork. Make one in each process that pushes.")
        self._sender.check()
        return self._sender.remote.lock

    def _pour(self, mould: Mould, leaves: list[Any], rows: int) -> None:
        with self._lock():
            self._admit(mould.row_bytes)
            self._sender.pour(mould, leaves, rows)
            self.pushed += rows

    def _admit(self, row_bytes: int) -> None:
        sender = self._sender
        if row_bytes > sender.max_bytes:
            raise UsageError(
                f"a row of {show_bytes(row_bytes)} doesn't fit {self._who}, which holds "
                f"{show_bytes(sender.max_bytes)}. Give it a larger max_bytes, or the broker a larger --store-memory."
            )
        if not sender.has_room():
            sender.remote.wait(sender.has_room)


class _Rows(Sender):
    def __init__(self, name: str, settings: c.StreamSettings, index: int) -> None:
        super().__init__(name)
        self.settings, self._index = settings, index
        self.epoch = 0
        self._limit_to(settings.max_bytes)
        self._room = 0  # As the broker last said.
        self._unanswered = self._unanswered_bytes = 0  # Those that are gathering too.
        self._sizes: deque[int] = deque()
        self.moulds: dict[bool, Mould | None] = {False: None, True: None}  # By whether they are for batches.
        self.moulds_left = dict.fromkeys(self.moulds, _MOST_MOULDS)
        self._rows: list[Sample] = []  # Rows gather here,
        self._filling: Mould | None = None  # or else here.
        self._bytes = 0
        self._ending: Call | None = None

    def opening(self) -> c.OpenStream:
        return c.OpenStream(self.id, self.name, self.known, self.settings, self._index)

    def opened(self, answer: c.Opened) -> None:
        if self.known not in (0, answer.id):
            log.warning("the broker has restarted, and the stream %r, which isn't durable, has begun anew", self.name)
        self.epoch, self._room = answer.epoch, answer.room
        self._limit_to(answer.max_bytes)

    def _limit_to(self, max_bytes: int) -> None:
        """A stream gives up whole chunks, so it holds at least a few."""
        self.max_bytes, self._chunk_bytes = max_bytes, min(PUSH_BYTES, max_bytes // 4)
        self._chunk_rows = min(MAX_CHUNK_ROWS, -(-(self.settings.capacity or c.NO_LIMIT) // 4))

    def answered(self, call: Call) -> None:
        super().answered(call)
        if isinstance(call.message, c.Push):
            self._unanswered -= call.rows
            self._unanswered_bytes -= self._sizes.popleft()
        if isinstance(call.answer, c.Done):
            self.epoch, self._room = call.answer.value, call.answer.room

    def has_room(self) -> bool:
        """One row may always be on its way, since its wait is how the broker says that there is room again."""
        within = self._unanswered < self._room and self._unanswered_bytes < self.max_bytes // 2
        return (within or not self._unanswered) and not self.crowded

    def _rows_in_a_chunk(self, table: Table) -> int:
        return min(self._chunk_rows, self._chunk_bytes * table.rows // max(1, table.nbytes))

    def remould(self, first: Any, table: Table, *, batched: bool) -> None:
        self.moulds[batched] = None
        self.moulds_left[batched] -= 1
        if self.moulds_left[batched] and (rows := self._rows_in_a_chunk(table)):
            with suppress(Unfit):
                self.moulds[batched] = Mould(first, table, rows, batched=batched)

    def add(self, row: Sample, size: int) -> None:
        if self._filling:
            self.idle()
        self._rows.append(row)
        self._gathered(1, size, len(self._rows))

    def pour(self, mould: Mould, leaves: list[Any], rows: int) -> None:
        if self._filling is not mould or mould.rows + rows > mould.most_rows:
            self.idle()
        mould.pour(leaves, rows)
        self._filling = mould
        self._gathered(rows, rows * mould.row_bytes, mould.rows)

    def _gathered(self, rows: int, size: int, rows_in_all: int) -> None:
        self._bytes += size
        self._unanswered += rows
        self._unanswered_bytes += size
        if rows_in_all >= self._chunk_rows or self._bytes >= self._chunk_bytes:
            self.idle()
        elif rows_in_all == rows and not self.remote.writes:
            self.remote.wake()

    def add_table(self, table: Table) -> None:
        self.idle()
        step = max(1, self._rows_in_a_chunk(table))
        for start in range(0, table.rows, step):
            part = table.select(range(start, min(start + step, table.rows)))
            self.remote.send(c.Push(), part)
            self._sizes.append(part.nbytes)
            self._unanswered += part.rows
            self._unanswered_bytes += part.nbytes

    def idle(self) -> None:
        if (mould := self._filling) or self._rows:
            self.remote.send(c.Push(), mould.table() if mould else tabulate(self._rows))
            self._sizes.append(self._bytes)
            self._rows, self._filling, self._bytes = [], None, 0
            if mould:
                mould.rows = 0

    def end(self, how: c.EndEpoch | c.Close | None) -> None:
        self.idle()
        if how and not (isinstance(how, c.Close) and self._ending and self._ending.message == how):
            self._ending = self.remote.send(how)
        self.flush()
        if how and self._ending:
            self.remote.result(self._ending)
