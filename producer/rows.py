"""Indexed nodes: any row can be made by its number. Each is lazy, so a row's work happens under that row's seed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NoReturn

import numpy as np

from feedline.producer.calls import map_columns, name_of, on_field, reader_columns
from feedline.producer.context import Context, Dice, context, derive, within
from feedline.producer.node import Blamed, Node, Traits
from feedline.producer.packer import Packer
from feedline.producer.permutation import permute
from feedline.producer.reach import kept_generators
from feedline.producer.reader import Reader
from feedline.protocol.dtypes import Array
from feedline.protocol.errors import Mismatch, ShapeError, UsageError
from feedline.protocol.limits import EPOCHS_AHEAD
from feedline.protocol.table import Allocator, Table
from feedline.protocol.tree import concat, samples, tabulate
from feedline.protocol.values import ATOMS, Sample, canonical, kind_of, snapshot

_PACKED_ROWS = 32  # Fewer don't repay the function that a packer writes.
_KEPT_DRAWS = 2 * (EPOCHS_AHEAD + 1)  # Enough for two jobs that are far apart.


@dataclass(eq=False)
class Rows(Node):
    """Unless a subclass says otherwise, it has the length and the properties of its input."""

    @property
    def source(self) -> Rows:
        return self.inputs[0]  # type: ignore[no-any-return]

    @cached_property
    def length(self) -> int:
        return self.source.length

    @cached_property
    def columnar(self) -> bool:
        """Whether `table` works."""
        return all(source.columnar for source in self.inputs)

    @cached_property
    def fresh(self) -> bool:
        """Whether nothing else holds its samples, so that a step may change them."""
        return all(source.fresh for source in self.inputs)

    @cached_property
    def grain(self) -> int:
        """How many rows are seeded and made together, because user code sees them together."""
        return max((source.grain for source in self.inputs), default=1)

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        raise NotImplementedError

    def table(self, at: Array, epoch: int, empty: Allocator = np.empty) -> Table:
        """A private table of the rows."""
        raise NotImplementedError

    def picks(self, at: Array, epoch: int) -> tuple[Iterator[Any], Any]:
        """Indices and the object that they index, if the samples are just its items. Else the samples and None."""
        return self.samples(at, epoch), None

    def origin(self, position: int, epoch: int) -> str:
        return self.source.origin(position, epoch)

    def private(self, at: Array, epoch: int) -> Iterator[Sample]:
        """Samples that user code may change."""
        return self.samples(at, epoch) if self.fresh else map(snapshot, self.samples(at, epoch))

    def listed(self, at: Array, epoch: int) -> list[Sample]:
        """A copy of each sample, for a step that needs them all at once."""
        rows: list[Sample] = []
        try:
            for sample in self.samples(at, epoch):
                rows.append(canonical(sample))
        except Exception as error:
            self.blame(error, int(at[len(rows)]), epoch)
        return rows

    def tabled(self, at: Array, epoch: int) -> Table:
        if self.columnar:
            return self.table(at, epoch)
        if len(at) < _PACKED_ROWS:
            return tabulate(self.listed(at, epoch))
        table, error = Packer().pack(self.lazily(at, epoch), len(at), sys.maxsize)
        if error:
            self.blame(error, int(at[table.rows]), epoch)
        return table

    def lazily(self, at: Array, epoch: int) -> Iterator[Sample]:
        """Like `samples`, but it raises only when the first is asked for."""
        return chain.from_iterable(map(self.samples, [at], [epoch]))

    def blame(self, error: Exception, position: int, epoch: int) -> NoReturn:
        if isinstance(error, Blamed):
            raise error
        raise Blamed(self.origin(position, epoch)) from error

    def _rows_of_table(self, at: Array, epoch: int) -> Iterator[Sample]:
        try:
            table = self.table(at, epoch)
        except Exception:
            if len(at) == 1:
                raise
        else:
            yield from samples(table)
            return
        for half in np.array_split(at, 2):  # Find the row at fault.
            yield from self._rows_of_table(half, epoch)


@dataclass(eq=False)
class Items(Rows):
    """Anything with `__len__` and `__getitem__`."""

    items: Any
    count: int

    def traits(self) -> Traits:
        items = self.items
        if isinstance(items, Reader):
            return Traits(f"{type(items).__name__} of {self.count} rows", items.identity(), [type(items)])
        plain = isinstance(items, list | tuple | range | np.ndarray)
        return Traits(f"indexed {type(items).__name__} of {self.count} rows", items if plain else None, items)

    @cached_property
    def length(self) -> int:
        return self.count

    @cached_property
    def columnar(self) -> bool:
        return isinstance(self.items, Reader) and self.items.columnar

    @cached_property
    def fresh(self) -> bool:
        return isinstance(self.items, Reader | range)

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        items = self.items
        # Not `map`, which would take a StopIteration in user code for the end.
        return self._rows_of_table(at, epoch) if self.columnar else (items[index] for index in at.tolist())

    def picks(self, at: Array, epoch: int) -> tuple[Iterator[Any], Any]:
        return super().picks(at, epoch) if self.columnar else (iter(at.tolist()), self.items)

    def table(self, at: Array, epoch: int, empty: Allocator = np.empty) -> Table:
        table = reader_columns(self.items.columns(at))
        if table.rows != len(at):
            raise ShapeError(f"{type(self.items).__name__} was asked for {len(at)} rows and gave {table.rows}")
        return table

    def origin(self, position: int, epoch: int) -> str:
        if isinstance(self.items, Reader):
            return self.items.origin(position)
        return f"row {position} of {type(self.items).__name__}"


@dataclass(eq=False)
class Arrays(Rows):
    data: Table

    def traits(self) -> Traits:
        return Traits(f"arrays of {self.data.rows} rows", (self.data.form.leaves(), self.data.buffers()))

    @cached_property
    def length(self) -> int:
        return self.data.rows

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        return self._rows_of_table(at, epoch)

    def table(self, at: Array, epoch: int, empty: Allocator = np.empty) -> Table:
        return self.data.select(at, empty)

    def origin(self, position: int, epoch: int) -> str:
        return f"row {position} of the arrays"


@dataclass(eq=False)
class Reordered(Rows):
    """Other rows of its input, or the same in another order."""

    def indices(self, at: Array, epoch: int) -> Array:
        raise NotImplementedError

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        return self.source.samples(self.indices(at, epoch), epoch)

    def picks(self, at: Array, epoch: int) -> tuple[Iterator[Any], Any]:
        return self.source.picks(self.indices(at, epoch), epoch)

    def table(self, at: Array, epoch: int, empty: Allocator = np.empty) -> Table:
        return self.source.table(self.indices(at, epoch), epoch, empty)

    def origin(self, position: int, epoch: int) -> str:
        return self.source.origin(int(self.indices(np.array([position]), epoch)[0]), epoch)


@dataclass(eq=False)
class Shuffled(Reordered):
    seed: int

    def traits(self) -> Traits:
        return Traits(f"shuffle(seed={self.seed})")

    def indices(self, at: Array, epoch: int) -> Array:
        return permute(at, self.length, derive("shuffle", self.seed, epoch))


@dataclass(eq=False)
class Sliced(Reordered):
    """Rows `start` to `stop`: of the input as it is, or of one fixed permutation of it."""

    start: int
    stop: int
    seed: int | None = None

    def traits(self) -> Traits:
        rows = f"{self.start}:{self.stop}"
        return Traits(f"take({self.stop})" if self.seed is None else f"split(rows {rows}, seed={self.seed})")

    @cached_property
    def length(self) -> int:
        return self.stop - self.start

    def indices(self, at: Array, epoch: int) -> Array:
        at = at + self.start
        return at if self.seed is None else permute(at, self.source.length, derive("split", self.seed))


@dataclass(eq=False)
class Sampled(Reordered):
    sampler: Any
    count: int
    _drawn: dict[tuple[int, str], Array] = field(default_factory=dict, init=False)  # By epoch and params.

    def traits(self) -> Traits:
        sampler = self.sampler
        label = f"sampler {type(sampler).__name__} of {self.count} rows"
        if isinstance(sampler, list | tuple | range) or kind_of(sampler) in ("array", "tensor"):
            return Traits(label, sampler)
        settings = {
            name: value
            for name, value in getattr(sampler, "__dict__", {}).items()
            if name in ("weights", "indices") or (type(value) in ATOMS and "epoch" not in name)  # See set_epoch.
        }
        return Traits(label, (settings, self._own_seeds(), type(sampler)))

    @cached_property
    def length(self) -> int:
        return self.count

    def _generators(self) -> list[Any]:
        return kept_generators([self.sampler, getattr(self.sampler, "__dict__", {})])

    def _own_seeds(self) -> list[int]:
        return [generator.initial_seed() for generator in self._generators() if hasattr(generator, "initial_seed")]

    def indices(self, at: Array, epoch: int) -> Array:
        key = epoch, context().params_text
        if key not in self._drawn:
            drawn = self._draw(*key)
            if not self._drawn and not np.array_equal(drawn, self._draw(*key)):
                raise Mismatch(
                    "the sampler gives other indices each time, so workers can't agree on an epoch. "
                    "Let it draw from fl.context().rng, random, numpy.random or torch."
                )
            if len(self._drawn) >= _KEPT_DRAWS:
                del self._drawn[next(iter(self._drawn))]
            self._drawn[key] = drawn
        return self._drawn[key][at].astype(np.int64)

    def _draw(self, epoch: int, params: str) -> Array:
        dice = Dice(self._generators())
        with within(Context(epoch, params)), dice.borrowed():
            dice.seeder(derive("sampler", epoch, *self._own_seeds()))(0)
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            drawn = np.array(list(self.sampler))
        if drawn.shape != (self.count,) or drawn.dtype.kind not in "iu":
            raise UsageError(f"the sampler must yield {self.count} integers, not {drawn.dtype} of shape {drawn.shape}")
        if drawn.min() < 0 or drawn.max() >= self.source.length:
            raise UsageError(f"the sampler yields {drawn.min()} to {drawn.max()}, for {self.source.length} rows")
        return drawn.astype(np.min_scalar_type(-self.source.length))

    def origin(self, position: int, epoch: int) -> str:
        drawn = (epoch, context().params_text) in self._drawn
        return super().origin(position, epoch) if drawn else "the sampler's indices"


@dataclass(eq=False)
class Mapped(Rows):
    fn: Callable[[Any], Any]
    field: Any = None

    def traits(self) -> Traits:
        return Traits(f"map({name_of(self.fn)})", code=(self.fn, self.field), reorders=False)

    @cached_property
    def columnar(self) -> bool:
        return False

    @cached_property
    def fresh(self) -> bool:
        return False  # `fn` may return something that it keeps.

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        call = on_field(self.fn, self.field)
        return (call(sample) for sample in self.source.private(at, epoch))


@dataclass(eq=False)
class ColumnMapped(Rows):
    fn: Callable[[Any], Any]
    size: int

    def traits(self) -> Traits:
        return Traits(f"map_batches({name_of(self.fn)})", code=(self.fn, self.size), reorders=False)

    @cached_property
    def columnar(self) -> bool:
        return True

    @cached_property
    def fresh(self) -> bool:
        return True

    @cached_property
    def grain(self) -> int:
        return max(self.size, self.source.grain, 2)  # A table with a grain of 1 is taken to run no user code.

    def _tables(self, at: Array, epoch: int) -> Iterator[Table]:
        for start in range(0, len(at), self.size):
            yield map_columns(self.fn, self.source.tabled(at[start : start + self.size], epoch))

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        return (sample for table in self._tables(at, epoch) for sample in samples(table))

    def table(self, at: Array, epoch: int, empty: Allocator = np.empty) -> Table:
        return concat(list(self._tables(at, epoch)))
