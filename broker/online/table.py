"""A replay table: a ring of rows, their chances of being drawn, and when a learner must wait. No I/O."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct

from feedline.broker.online.kept import Change, Commons, Kept, Part, Record, Reply, needed
from feedline.broker.online.priorities import Weights, distinct
from feedline.protocol import calls as c
from feedline.protocol.chunk import Layout, Slot, chunk_bytes, decode_layout
from feedline.protocol.dtypes import Array, named
from feedline.protocol.errors import FeedlineError, ProtocolError
from feedline.protocol.limits import MIB
from feedline.protocol.priority import weights_of
from feedline.protocol.stock import Parcel
from feedline.protocol.text import show_bytes

_GONE = -0.0
_PART_BYTES = 16 * MIB
_AGE_STEPS = 1000  # Pushes within this part of max_age share a time, so that times take no memory to speak of.
_KEYS, _PRIORITIES = ("int64", ()), ("float64", ())


class TableState(Struct):
    settings: c.TableSettings
    fields: bytes = b""
    oldest: int = 0
    next_key: int = 0
    first_key: int = 0  # Above 0 if it stands in for a table that a restart took away.
    drawn: int = 0
    top_weight: float = 0.0  # The highest so far, which a row pushed with no priority gets.
    times: list[tuple[int, float]] = []  # Keys up to each were pushed at about that time.


class ReplayTable(Kept):
    """A row's slot is its key modulo the capacity, so keys take no memory."""

    kind = "table"

    def __init__(self, commons: Commons, name: str, its_id: int, state: TableState) -> None:
        super().__init__(commons, name, its_id, durable=state.settings.durable)
        self.settings, self._capacity = state.settings, state.settings.capacity
        self._oldest, self._next, self._first = state.oldest, state.next_key, state.first_key
        self._drawn, self._top_weight, self._times = state.drawn, state.top_weight, deque(state.times)
        self._fields, self._size, self._row_bytes, self._reserved = b"", 0, 0, 0
        self._columns: list[Array] = []
        self._shapes: list[tuple[str, tuple[int, ...]]] = []
        self._weights = Weights(1)
        self._rng = np.random.default_rng(commons.new_id())
        if state.fields:
            self._declare(state.fields)

    def open(self, opening: c.OpenTable) -> c.Opened:
        if opening.settings:
            self.check_same(self.settings, opening.settings)
        if opening.fields and not self._fields:
            self.check_fits(opening.fields)
            self._declare(opening.fields)
        if opening.fields and self._fields and c.row_shapes(decode_layout(opening.fields)) != self._shapes:
            raise FeedlineError(f"{self} has been made anew, with other fields")
        return c.Opened(self.id, max_bytes=self.commons.memory_bytes // 2, settings=self.settings)

    def check_fits(self, fields: bytes) -> None:
        layout = decode_layout(fields) if fields else None
        if layout and (not layout.columns or any(len(column) > 1 for column in layout.columns)):
            raise FeedlineError("a table's rows have one or more fields, each of a fixed shape")
        row_bytes = _row_bytes(layout) if layout else 0
        size, free = self._capacity * row_bytes + Weights.bytes_for(self._capacity), self.commons.free_bytes
        if size > free:
            rows = f"{self._capacity} rows" + (f" of {show_bytes(row_bytes)}" if fields else "")
            raise FeedlineError(
                f"{self} needs {show_bytes(size)} for {rows}, and the broker has {show_bytes(max(0, free))} free. "
                "Give the broker a larger --store-memory, or `feedline remove` the table and use a smaller capacity."
            )

    def _declare(self, fields: bytes) -> None:
        layout = decode_layout(fields)
        self._fields, self._shapes, self._row_bytes = fields, c.row_shapes(layout), _row_bytes(layout)
        self._columns = [np.zeros((self._capacity, *shape), named(dtype)) for dtype, shape in self._shapes]
        self._weights = Weights(self._capacity)
        self._reserved = self._capacity * self._row_bytes + Weights.bytes_for(self._capacity)
        self.commons.reserved_bytes += self._reserved

    # Writes.

    def prepare(self, opening: c.OpenTable, change: Change, parcel: Parcel | None) -> str | None:
        write = change.write
        if self.rewriting:
            return "the broker to write the table to its disk afresh"
        if isinstance(write, c.Declare):
            if not self._fields:
                self.check_fits(write.fields)
            return None
        expected = {
            c.Push: [*self._shapes, _PRIORITIES],
            c.Update: [_KEYS, _PRIORITIES],
            c.Replace: [*self._shapes, _KEYS],
            c.Remove: [_KEYS],
        }.get(type(write))
        table = needed(parcel).table()
        if c.row_shapes(Layout.of(table)) != expected or len(table.columns) != len(expected or ()):
            raise ProtocolError(f"a {type(write).__name__} doesn't have the fields of {self}")
        if isinstance(write, c.Push | c.Replace) and not self._fields:
            raise ProtocolError(f"{self} has no fields yet")
        if isinstance(write, c.Push | c.Update):
            priorities = table.buffers()[-1]
            weights_of(priorities[~np.isnan(priorities)] if isinstance(write, c.Push) else priorities, self.settings)
        return None

    def apply(self, change: Change, parcel: Parcel | None) -> int:
        write = change.write
        self._expire(change.time)
        if isinstance(write, c.Declare):
            if not self._fields:
                self._declare(write.fields)
            return 0
        *columns, last = needed(parcel).table().buffers()
        if isinstance(write, c.Push):
            self._push(columns, last, change.time)
            return self._next
        keys = columns[0] if isinstance(write, c.Update) else last
        present = self._present(keys)
        slots = keys[present] % self._capacity
        if isinstance(write, c.Update):
            self._weigh(slots, weights_of(last[present], self.settings))
        elif isinstance(write, c.Replace):
            for column, rows in zip(self._columns, columns):
                column[slots] = rows[present]
        elif isinstance(write, c.Remove) and (present.all() or not write.all_or_none):
            slots = distinct(slots)
            self._weights.set(slots, _GONE)
            self._size -= len(slots)
        else:
            return 0
        return len(slots)

    def done(self, change: Change, value: int) -> c.Done:
        return c.Done(value, fields=self._fields if isinstance(change.write, c.Declare) else b"", next_key=self._next)

    def _present(self, keys: Array) -> Array:
        present: Array = (keys >= self._oldest) & (keys < self._next)
        present[present] = ~np.signbit(self._weights.leaves[keys[present] % self._capacity])
        return present

    def _weigh(self, slots: Array, weights: Array) -> None:
        self._weights.set(slots, weights)
        self._top_weight = max(self._top_weight, float(weights.max(initial=0)))

    def _push(self, columns: list[Array], priorities: Array, time: float) -> None:
        given = ~np.isnan(priorities)
        weights = np.zeros(len(priorities), np.float32)
        weights[given] = weights_of(priorities[given], self.settings)
        if not given.all():  # The highest before each, wherever the pushes were cut.
            highest = np.maximum(np.maximum.accumulate(weights), self._top_weight)
            weights[~given] = np.where(highest > 0, highest, 1)[~given]
        self._top_weight = max(self._top_weight, float(weights.max(initial=0)))
        stop = self._next + len(weights)
        self._evict(min(stop - self._capacity, self._next), reweigh=False)
        start = max(self._next, stop - self._capacity)
        self._oldest = max(self._oldest, stop - self._capacity)
        self._store(start, [column[start - self._next :] for column in (*columns, weights)])
        self._next = stop
        if max_age := self.settings.max_age:
            joins = self._times and time - self._times[-1][1] < max_age / _AGE_STEPS
            self._times.append((stop, self._times.pop()[1] if joins else time))

    def _store(self, key: int, columns: list[Array]) -> None:
        """Rows from `key` on, with their weights as a last column."""
        *columns, weights = columns
        slot = key % self._capacity
        before_wrap = min(len(weights), self._capacity - slot)
        for column, rows in zip(self._columns, columns):
            column[slot : slot + before_wrap] = rows[:before_wrap]
            if before_wrap < len(rows):
                column[: len(rows) - before_wrap] = rows[before_wrap:]
        self._weights.set(np.arange(key, key + len(weights)) % self._capacity, weights)
        self._size += len(weights) - int(np.signbit(weights).sum())

    def _evict(self, key: int, *, reweigh: bool = True) -> None:
        """Every row before that one."""
        if key > self._oldest:
            slots = np.arange(self._oldest, key) % self._capacity
            self._size -= len(slots) - int(np.signbit(self._weights.leaves[slots]).sum())
            self._oldest = key
            if reweigh:
                self._weights.set(slots, _GONE)

    def _expire(self, now: float) -> None:
        key = self._oldest
        while self._times and now - self._times[0][1] > (self.settings.max_age or 0):
            key = self._times.popleft()[0]
        self._evict(key)

    # Reads.

    def read(self, read: c.Read) -> Reply | str:
        self._expire(self.commons.now)
        if isinstance(read, c.Size):
            return Reply(c.Done(self._size))
        if not isinstance(read, c.Sample | c.Oldest):
            raise ProtocolError(f"a {type(read).__name__} is out of place")
        if read.rows * (self._row_bytes + 16) > self.commons.memory_bytes // 2:
            raise FeedlineError(f"{read.rows} rows of {self} take over half of the broker's --store-memory")
        least = read.rows if isinstance(read, c.Oldest) else self.settings.min_size
        if self._size < least:
            return f"more rows: the table has {self._size} and needs {least}"
        if isinstance(read, c.Oldest):
            keys = self._oldest_keys(read.rows)
            return self._rows(keys % self._capacity, [keys])
        ratio, pushed = self.settings.samples_per_push, self._next - self._first
        if ratio:
            if self._drawn + read.rows > ratio * pushed:
                more = math.ceil((self._drawn + read.rows) / ratio) - pushed
                return f"{more} more pushes, at samples_per_push={ratio:g}: there have been {pushed}"
            self._drawn += read.rows
            self.log(Part("drawn", (self._drawn,)), urgent=False)
        if lightest := self._weights.least:
            slots = self._weights.draw(read.rows, self._rng)
            chances = lightest / self._weights.leaves[slots].astype(np.float64)
        else:  # Every priority is 0, so all are alike.
            slots = self._rng.choice(self._oldest_keys(self._size), read.rows) % self._capacity
            chances = np.ones(read.rows)
        return self._rows(slots, [self._oldest + (slots - self._oldest) % self._capacity, chances])

    def _oldest_keys(self, count: int) -> Array:
        span = count
        while True:
            keys = np.arange(self._oldest, min(self._oldest + span, self._next))
            keys, span = keys[self._present(keys)], 4 * span
            if len(keys) >= count:
                self._oldest = int(keys[0])
                return keys[:count]

    def _rows(self, slots: Array, more: list[Array]) -> Reply:
        blank = c.flat(
            [np.broadcast_to(column[:1], (len(slots), *column.shape[1:])) for column in self._columns] + more
        )
        parcel = self.commons.stock.take(chunk_bytes(blank))
        slot = Slot(parcel.memory)
        slot.write(c.flat(c.flat(self._columns).select(slots, slot.empty).buffers() + more))
        return Reply(c.Done(self._size, fields=self._fields, next_key=self._next), parcel)

    # On disk.

    def state(self) -> TableState:
        keys = self._oldest, self._next, self._first
        return TableState(self.settings, self._fields, *keys, self._drawn, self._top_weight, list(self._times))

    def parts(self) -> Iterator[Record]:
        return self._parts(self._oldest, self._next)

    def _parts(self, key: int, stop: int) -> Iterator[Record]:
        while key < stop:
            slot = key % self._capacity
            rows = min(stop - key, self._capacity - slot, max(1, _PART_BYTES // (self._row_bytes + 4)))
            table = c.flat([column[slot : slot + rows] for column in (*self._columns, self._weights.leaves)])
            memory = np.zeros(chunk_bytes(table), np.uint8)
            Slot(memory).write(table)
            yield Part("rows", (key,)), Parcel(memory)
            key += rows

    def restore(self, part: Part, parcel: Parcel | None) -> None:
        if parcel:
            self._store(part.numbers[0], parcel.table().buffers())
        else:
            self._drawn = part.numbers[0]

    def release(self) -> None:
        self.commons.reserved_bytes -= self._reserved

    @property
    def held_bytes(self) -> int:
        return (self._next - self._oldest) * (self._row_bytes + 4)

    def report(self) -> dict[str, Any]:
        return {"rows": self._size, "pushed": self._next - self._first, "capacity": self._capacity}


def _row_bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * named(dtype).itemsize for dtype, shape in c.row_shapes(layout))
