"""Indexed rows that are runs of other rows: windows and whole batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy import ndarray

from feedline.producer.node import Blamed, Traits
from feedline.producer.rows import Rows
from feedline.protocol.batch import RowsDisagree, batches
from feedline.protocol.dtypes import Array
from feedline.protocol.table import Allocator, Ragged, Table
from feedline.protocol.tree import tabulate
from feedline.protocol.values import Sample, snapshot

_PICKED_ROWS = 4096


@dataclass(eq=False)
class Grouped(Rows):
    """Each row is a run of its input's rows, stacked: a window, or a whole batch."""

    size: int
    shift: int
    partial: bool = False  # Whether the last run may be short.
    pad: Any = None
    collate_fn: Callable[[list[Sample]], Any] | None = None

    def traits(self) -> Traits:
        label = f"batch({self.size})" if self.partial else f"window({self.size}, shift={self.shift})"
        return Traits(label, code=(self.pad, self.collate_fn))

    @cached_property
    def length(self) -> int:
        return max(0, (self.source.length - (1 if self.partial else self.size)) // self.shift + 1)

    @cached_property
    def columnar(self) -> bool:
        return self.source.columnar and self.source.grain == 1 and not self.partial

    @cached_property
    def fresh(self) -> bool:
        return self.collate_fn is None

    @cached_property
    def grain(self) -> int:
        return 1

    def _run(self, position: int) -> range:
        return range(position * self.shift, min(position * self.shift + self.size, self.source.length))

    def _stacked(self, position: int, epoch: int) -> Sample:
        run = self._run(position)
        at = np.arange(run.start, run.stop)
        try:
            return next(batches(self.source.tabled(at, epoch), (0, len(at)), self.pad, share=True))
        except RowsDisagree as error:
            raise Blamed(self.source.origin(run[error.row], epoch)) from error

    def _collated(self, collate: Callable[[list[Sample]], Any], at: Array, epoch: int) -> Iterator[Sample]:
        """Asks the source for the rows of many runs at once, since each request costs as much as ten tiny rows."""
        source = self.source
        row_by_row = not any(isinstance(part, Rows) and part.columnar for part in source.walk())
        step = max(1, _PICKED_ROWS // self.size) if row_by_row else 1
        for some in (at[start : start + step] for start in range(0, len(at), step)):
            wanted = (some[:, None] * self.shift + np.arange(self.size)).ravel()
            picked, items = source.picks(wanted[wanted < source.length], epoch)
            for run in map(self._run, some.tolist()):
                rows: list[Sample] = []
                try:
                    for one in islice(picked, len(run)):
                        sample = one if items is None else items[one]
                        rows.append(sample.copy() if type(sample) is ndarray else snapshot(sample))
                except Exception as error:
                    source.blame(error, run[len(rows)], epoch)
                yield collate(rows)

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        if self.collate_fn:
            return self._collated(self.collate_fn, at, epoch)
        return (self._stacked(position, epoch) for position in at.tolist())

    def table(self, at: Array, epoch: int, empty: Allocator = np.empty) -> Table:
        flat = self.source.table((at[:, None] * self.shift + np.arange(self.size)).ravel(), epoch, empty)
        dense = [column for column in flat.columns if not isinstance(column, Ragged)]
        if len(dense) < len(flat.columns) or set(flat.form.leaves()) != {"array"}:
            return tabulate(self.listed(at, epoch))
        return Table(flat.form, [c.reshape(len(at), self.size, *c.shape[1:]) for c in dense], len(at))

    def origin(self, position: int, epoch: int) -> str:
        kind = "batch" if self.partial else "window"
        return f"the {kind} that begins with {self.source.origin(position * self.shift, epoch)}"
