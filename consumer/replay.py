"""`fl.Replay`: a table of experience in the broker, for any number of actors and learners."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from feedline.consumer.adapters import converter
from feedline.consumer.fields import Fields, declared
from feedline.protocol import calls as c
from feedline.protocol.batch import batches
from feedline.protocol.dtypes import Array
from feedline.protocol.endpoint import PUSH_BYTES, Endpoint, Sender, from_batch
from feedline.protocol.errors import FeedlineError, ShapeError, UsageError, whole_number
from feedline.protocol.limits import MAX_CHUNK_ROWS, PREFETCH_BYTES
from feedline.protocol.priority import weights_of
from feedline.protocol.remote import Call
from feedline.protocol.table import Table
from feedline.protocol.tensors import torch_converter
from feedline.protocol.text import show_bytes
from feedline.protocol.tree import tabulate
from feedline.protocol.values import Sample, as_array, canonical

log = logging.getLogger("feedline")
_DRAWS_AHEAD = 2
_FRESH_S = 1.0  # A batch that was drawn ahead longer ago than this is thrown away.
_ROWS_IN_A_DRAW = 1024  # A quick learner's small batches are drawn several at a time, up to this many rows,
_QUICK_S = 0.01  # for as long as it uses them up within this time.
_MOST_GATHERED = MAX_CHUNK_ROWS // 8  # Rows or keys that wait for one message, while another is on its way.


class Replay(Endpoint):
    """With `capacity` it creates the table, and without it joins one. When the table is full, the oldest row goes.

    A row is drawn in proportion to priority ** alpha. `max_age` is in seconds. Sampling waits for `min_size` rows, and
    while more than `samples_per_push` rows have been drawn for each one pushed.
    """

    def __init__(
        self,
        name: str,
        *,
        capacity: int | None = None,
        alpha: float = 0.0,
        min_size: int = 1,
        max_age: float | None = None,
        samples_per_push: float | None = None,
        durable: bool = True,
        to: str | None = None,
        device: Any = None,
        broker: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__("table", name, broker, timeout)
        self._options, self._convert = {"to": to, "device": device, **self._options}, converter(to, device)
        settings = c.TableSettings(
            whole_number("capacity", 2**60 if capacity is None else capacity),
            _number("alpha", alpha, zero=True),
            whole_number("min_size", min_size, 1, capacity or 2**60),
            None if max_age is None else _number("max_age", max_age),
            None if samples_per_push is None else _number("samples_per_push", samples_per_push),
            bool(durable),
        )
        if capacity is None and settings not in (c.TableSettings(2**60), c.TableSettings(2**60, durable=False)):
            raise UsageError("a table's settings are given where it is created. Pass capacity= too, or leave them out.")
        self._sender: _Table | None = None
        if capacity is not None:
            self._sender = self._connect(_Table(self.name, settings))
            self._wait_until_open(self._sender)

    def push(self, sample: Sample, priority: float | None = None) -> None:
        """Copies the sample. With no priority it gets the highest so far. The first push fixes the table's fields."""
        table = self._table()
        with table.remote.lock:
            fields = table.fields or table.declare(tabulate([canonical(sample)]))
            leaves = fields.of_sample(sample)
            if priority is None:
                priority = math.nan
            elif not (type(priority) is float and 0 <= priority <= table.safe_priority):
                priority = table.priorities(priority, 1)[0]
            table.add(leaves, priority)

    def push_batch(self, batch: Any, priorities: Any = None) -> None:
        table = self._table()
        with table.remote.lock:
            table.remote.wait(lambda: table.remote.opened)
            if table.fields:
                rows = len((columns := table.fields.of_batch(batch))[0])
            else:
                rows = (first := from_batch(batch)).rows
            priorities = np.full(rows, np.nan) if priorities is None else table.priorities(priorities, rows)
            if rows:
                columns = columns if table.fields else table.declare(first).of_batch(batch)
                table.write(c.Push(), [*columns, priorities])

    def flush(self) -> None:
        """Returns once the broker has every push and update, on its disk if the table is durable."""
        table = self._table()
        with table.remote.lock:
            table.flush()

    def sample(self, n: int, *, beta: float = 1.0) -> tuple[Any, Array, Any]:
        """`n` rows drawn with replacement, their keys, and importance weights, of which the rarest row's is 1."""
        n, beta, table = whole_number("n", n, 1, c.MAX_DRAW), _number("beta", beta, zero=True), self._table()
        with table.remote.lock:
            *columns, keys, chances = table.draw(n)
        assert table.fields
        weights = (chances**beta).astype(np.float32)
        convert = self._convert or (torch_converter() if "tensor" in table.fields.form.leaves() else None)
        return self._batch(table.fields, columns), keys.copy(), convert(weights) if convert else weights

    def update(self, keys: Any, priorities: Any) -> None:
        """Keys of rows that have gone are ignored. It doesn't wait for the broker."""
        keys, table = _keys(keys), self._table()
        with table.remote.lock:
            table.update(keys, table.priorities(priorities, len(keys)))

    def replace(self, keys: Any, batch: Any) -> int:
        """Gives these rows other content, and leaves their priorities. Returns how many were still there."""
        keys, table = _keys(keys), self._table()
        with table.remote.lock:
            columns = (table.fields or table.declare(from_batch(batch))).of_batch(batch)
            if len(columns[0]) != len(keys):
                raise ShapeError(f"replace got {len(keys)} keys and {len(columns[0])} rows")
            return table.change(c.Replace(), [*columns, keys])

    def remove(self, keys: Any) -> int:
        """Returns how many were still there."""
        keys, table = _keys(keys), self._table()
        with table.remote.lock:
            return table.change(c.Remove(), [keys])

    def pop(self, n: int) -> Any:
        """Takes the `n` oldest rows out of the table, once it has so many. No other caller gets the same."""
        n, table = whole_number("n", n, 1, c.MAX_DRAW), self._table()
        with table.remote.lock:
            while True:  # Reading comes first, so that no death of the broker can take rows that no one has.
                *columns, keys = table.read(c.Oldest(n))
                if table.change(c.Remove(all_or_none=True), [keys]):
                    assert table.fields
                    return self._batch(table.fields, columns)

    def __len__(self) -> int:
        """The table's rows, with this client's own pushes."""
        table = self._table()
        with table.remote.lock:
            table.flush()
            size: int = table.remote.result(table.remote.send(c.Size())).value
            return size

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Flushes. The table stays in the broker."""
        self._close_after(self._sender, lambda table: table.flush())

    def __reduce__(self) -> Any:
        """Another process joins the same table."""
        return partial(Replay, **self._options), (self.name,)

    def _table(self) -> _Table:
        if self._sender is None or self._sender.remote.forked:
            self._sender = self._connect(_Table(self.name, None))
        self._sender.check()
        return self._sender

    def _batch(self, fields: Fields, columns: list[Array]) -> Any:
        """The columns lie in one buffer. A small one is copied, so that keeping it doesn't keep the rest."""
        size = max(column.base.nbytes if isinstance(column.base, np.ndarray) else 0 for column in columns)
        own = [column if 2 * column.nbytes > size else column.copy() for column in columns]
        rows = len(columns[0])
        return next(batches(Table(fields.form, list(own), rows), (0, rows), None, self._convert, share=True))


def _number(what: str, value: Any, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1e18 or not (value or zero):
        raise UsageError(f"{what} must be a number {'of 0 or more' if zero else 'above 0'}, not {repr(value)[:80]}")
    return float(value)


def _keys(keys: Any) -> Array:
    array = as_array(keys, ("keys",)).reshape(-1)
    if array.dtype.kind not in "iu" and len(array):
        raise UsageError(f"keys are the integers that `sample` gave, not {array.dtype}")
    return array.astype(np.int64, copy=False)


class _Table(Sender):
    def __init__(self, name: str, settings: c.TableSettings | None) -> None:
        super().__init__(name)
        self._settings = settings
        self.fields: Fields | None = None
        self.safe_priority = 0.0  # Up to here, one needs no further check.
        self._next_key = 0
        self._columns: list[Array] = []  # Where single rows gather.
        self._gathered = 0
        self._updates: list[tuple[Array, Array]] = []  # They gather too, and are newer than any of those rows.
        self._updated = 0
        self._written = False  # Since the last flush.
        self._ahead: deque[tuple[Call, float]] = deque()  # Draws, with when each was asked for.
        self._in_hand: deque[list[Array]] = deque()  # Batches of the last one.
        self._rows = 0  # In each batch,
        self._together = 1  # and batches in each draw.
        self._asked_at = self._taken_at = 0.0  # Of those in hand.

    def opening(self) -> c.OpenTable:
        fields = self.fields.encoded if self.fields else b""
        return c.OpenTable(self.id, self.name, self.known, self._settings, self._next_key, fields)

    def opened(self, answer: c.Opened) -> None:
        assert answer.settings
        if self.known not in (0, answer.id):
            log.warning("the broker has restarted, and the table %r, which isn't durable, has begun anew", self.name)
        self._settings, self.safe_priority = answer.settings, 1e37 ** (1 / max(1.0, answer.settings.alpha))

    def answered(self, call: Call) -> None:
        super().answered(call)
        if isinstance(call.answer, c.Done):
            self.fields = self.fields or (Fields(call.answer.fields) if call.answer.fields else None)
            self._next_key = max(self._next_key, call.answer.next_key)

    def declare(self, first: Table) -> Fields:
        self.remote.result(self.remote.send(c.Declare(declared(first))))
        assert self.fields
        return self.fields

    def priorities(self, given: Any, rows: int) -> Array:
        self.remote.wait(lambda: self.remote.opened)
        assert self._settings
        try:
            array = as_array(given).astype(np.float64, casting="same_kind").reshape(-1)
        except (ShapeError, TypeError):
            raise UsageError(f"priorities must be real numbers, not {repr(given)[:80]}") from None
        if len(array) != rows and np.ndim(given):
            raise UsageError(f"there are {len(array)} priorities for {rows} rows")
        if not (array.min(initial=0) >= 0 and array.max(initial=0) <= self.safe_priority):
            weights_of(array, self._settings)
        return array if len(array) == rows else array.repeat(rows)

    # Writing.

    def add(self, leaves: list[Any], priority: float) -> None:
        assert self.fields
        if not self._columns:
            rows = max(1, min(PUSH_BYTES // max(1, self.fields.row_bytes), _MOST_GATHERED))
            self._columns = [np.empty((rows, *shape), dtype) for shape, dtype in self.fields.shapes] + [np.empty(rows)]
        if self._updates or self._gathered == len(self._columns[-1]):
            self.remote.wait(lambda: not self.crowded)
            self.idle()
        row = self._gathered
        leaves.append(priority)
        for column, leaf in zip(self._columns, leaves):
            column[row] = leaf
        self._gathered = row + 1
        if not row and not self.remote.writes:
            self.remote.wake()

    def idle(self) -> None:
        if self._gathered:
            self.remote.send(c.Push(), c.flat([column[: self._gathered] for column in self._columns]))
            self._gathered, self._written = 0, True
        if self._updates:
            self.remote.send(c.Update(), c.flat([np.concatenate(parts) for parts in zip(*self._updates)]))
            self._updates, self._updated, self._written = [], 0, True

    def update(self, keys: Array, priorities: Array) -> None:
        if self.remote.writes and 0 < len(keys) <= _MOST_GATHERED - self._updated:
            self._updates.append((keys.copy(), priorities))
            self._updated += len(keys)
        else:
            self.write(c.Update(), [keys, priorities])

    def write(self, message: c.Write, columns: list[Array]) -> Call | None:
        if not len(columns[0]):
            return None
        self.remote.wait(lambda: self.remote.opened and not self.crowded)
        if (size := sum(column.nbytes for column in columns)) > self.remote.opened.max_bytes:
            raise UsageError(
                f"{show_bytes(size)} at once is over half of the broker's --store-memory. Send it in parts."
            )
        self.idle()
        self._written = True
        return self.remote.send(message, c.flat(columns))

    def change(self, message: c.Write, columns: list[Array]) -> int:
        call = self.write(message, columns)
        self.flush()
        return self.remote.result(call).value if call else 0

    def flush(self, timeout: float | None = None) -> None:
        super().flush(timeout)
        if self._written:
            self._written = bool(self._gathered or self._updates or self.remote.writes)
            self._forget_draws()

    # Reading.

    def read(self, message: c.Read) -> list[Array]:
        self.idle()
        self._forget_draws()  # One that waits for min_size would hold this up.
        call = self.remote.send(message)
        try:
            self.remote.result(call)
        finally:
            self.remote.cancel(call)
        assert call.table
        return call.table.buffers()

    def _forget_draws(self) -> None:
        self._in_hand.clear()
        while self._ahead:
            self.remote.cancel(self._ahead.pop()[0])

    def draw(self, rows: int) -> list[Array]:
        """Drawing ahead would use up a limit on samples, and could give rows past their age."""
        self.remote.wait(lambda: self.remote.opened)
        assert self._settings
        if self._settings.samples_per_push or self._settings.max_age:
            return self.read(c.Sample(rows))
        now = time.monotonic()
        answered = self._in_hand or (self._ahead and self._ahead[0][0].answer)
        if rows != self._rows or (answered and now - self._asked_at > _FRESH_S):
            self._forget_draws()
            self._rows, self._together = rows, 1
        if not self._in_hand:
            self._take_draw(now)
        return self._in_hand.popleft()

    def _take_draw(self, now: float) -> None:
        rows, ahead = self._rows, self._ahead
        if self._updates:  # A draw reflects every update that came before it.
            self.idle()
        batch_bytes = rows * (self.fields.row_bytes + 16) if self.fields else PREFETCH_BYTES
        most = max(1, min(_ROWS_IN_A_DRAW // rows, PUSH_BYTES // batch_bytes))
        self._together = min(2 * self._together, most) if now - self._taken_at < _QUICK_S else -(-self._together // 2)
        while len(ahead) <= min(_DRAWS_AHEAD, PREFETCH_BYTES // batch_bytes):
            ahead.append((self.remote.send(c.Sample(rows * self._together)), now))
        call = ahead[0][0]
        try:
            self.remote.result(call)
        except FeedlineError:
            if call.answer:
                self._forget_draws()
            raise
        if ahead and ahead[0][0] is call:  # Another thread's flush may have dropped it.
            self._asked_at = ahead.popleft()[1]
        self._taken_at = time.monotonic()
        assert call.table
        columns = call.table.buffers()
        self._in_hand += [[column[at : at + rows] for column in columns] for at in range(0, call.table.rows, rows)]
