"""Samples to a table as they are made, each copied before the next is asked for, since user code may reuse a buffer.

This loop runs for every row of every pipeline, and walking a nesting in Python costs several times what a tiny row
does. So, as `dataclasses` does for `__init__`, it writes out a flat function for the nesting of the first sample. The
source text holds only numbered names: keys, types and shapes are passed in as values.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np

from feedline.producer.staging import Stage
from feedline.protocol.dtypes import Array, Dtype, travels
from feedline.protocol.limits import KIB, MAX_NESTING
from feedline.protocol.listed import listed
from feedline.protocol.table import NO_ROWS, Allocator, Form, Ragged, Table
from feedline.protocol.tensors import from_torch
from feedline.protocol.tree import concat, container_form, tabulate
from feedline.protocol.values import ATOMS, Path, Sample, as_array, canonical, kind_of, size_of

_IN_PLACE_BYTES = 4 * KIB  # From here on, NumPy's slow assignment beats a second copy.
_RUN_BYTES, _RUN_ROWS = 256 * KIB, 2048  # What is staged in one run stays in the cache.

_FUNCTION = """
def fill(samples, items):
    row = filled[0]
    try:
        for v0 in samples:
            {body}
    finally:
        filled[0] = {rows}
"""


_Finish = Callable[[int], Table]  # A field's table, from the number of rows.
_Begin = Callable[[int, Allocator], _Finish]  # Makes room for that many rows.


class Packer:
    """Remembers which fields have turned out to vary, so that later chunks expect it."""

    def __init__(self) -> None:
        self.ragged: set[Path] = set()  # In shape.
        self.loose: set[Path] = set()  # In type.
        self.stages: list[Stage] = []  # Kept, since fresh memory is slow.
        self.local = False  # Whether the tables stay in this process, and so needn't be bytes in one buffer.
        self._filler: _Filler | None = None

    def pack(
        self,
        samples: Iterator[Sample],
        rows: int,
        most_bytes: int,
        empty: Allocator = np.empty,
        in_time: Callable[[], bool] = lambda: True,
        items: Any = None,
    ) -> tuple[Table, Exception | None]:
        """Up to `rows` samples, and the error that cut them short, if one did. `in_time` is asked between runs.

        With `items`, `samples` are indices into it. That saves a generator, and so a tenth of a tiny row's time.
        """
        tables: list[Table] = []
        try:
            first = [one if items is None else items[one] for one in islice(samples, 1)]
            while first:
                row_bytes = max(1, size_of(first[0]))
                filler, self._filler = self._filler, None
                if filler is None or filler.dense_bytes > row_bytes or filler.indexes != (items is not None):
                    filler = _Filler(self, first[0], indexes=items is not None)
                rows = max(1, min(rows, most_bytes // row_bytes))
                filler.begin(rows, np.empty if tables else empty)
                try:
                    first = filler.fill(first[0], samples, items, in_time, row_bytes)
                except Exception:  # Not an interrupt, which may have come in the middle of anything.
                    tables.append(filler.table())
                    raise
                if (table := filler.table()).rows:
                    tables.append(table)
                rows, self._filler = rows - table.rows, filler if filler.suits else None
        except Exception as error:
            return concat(tables), error
        return concat(tables), None


class _Filler:
    """Takes samples for as long as they are like the one that it was written for, one table after another."""

    def __init__(self, packer: Packer, first: Sample, *, indexes: bool) -> None:
        self.indexes = indexes
        self.dense_bytes = 0  # In a row.
        self.suits = True  # Until samples show that another function would be quicker.
        self._packer = packer
        self._filled = [0]
        self._names: dict[str, Any] = {"filled": self._filled, "canonical": canonical}
        self._checks = ["v0 = items[v0]"] * indexes  # All come first, so that a row is stored whole or not at all.
        self._stores: list[str] = []
        self._spills: list[Callable[[], None]] = []  # After each run.
        self._stages = 0
        self._adds: dict[str, str] = {}  # To lists. They come last, since they can't fail.
        self._in_place = False
        self._paths: list[Path] = [()]
        self._dense: set[int] = set()
        self._begin = self._field(0, first)
        # Counting costs a tiny row a twentieth of its time, and a list of labels has the count anyway.
        lines = [*self._checks, *self._stores, *(f"{add}({value})" for add, value in self._adds.items())]
        rows = f"len({list(self._adds)[-1]}.__self__)" if self._adds and not self._in_place else "row"
        exec(_compiled("\n            ".join(lines + ["row += 1"] * (rows == "row")), rows), self._names)
        self._fill = self._names.pop("fill")

    def begin(self, rows: int, empty: Allocator) -> None:
        self._rows, self._filled[0] = rows, 0
        self._finish = self._begin(rows, empty)

    def fill(
        self, first: Sample, rest: Iterator[Sample], items: Any, in_time: Callable[[], bool], row_bytes: int
    ) -> list[Sample]:
        """In runs that double. Returns the sample that differed, if one did."""
        fill, filled = self._fill, self._filled
        longest = max(1, min(_RUN_ROWS, _RUN_BYTES // row_bytes)) if self._spills else _RUN_ROWS
        stopped, wanted = fill((0 if self.indexes else first,), (first,)), 1
        while not stopped and filled[0] == wanted < self._rows and in_time():
            run = min(wanted, longest, self._rows - wanted)
            stopped, wanted = fill(islice(rest, run), items), wanted + run
            if 2 * run >= longest:
                for spill in self._spills:
                    spill()
        if stopped is None:
            return []
        (number, sample), self.suits = stopped, False
        if filled[0]:
            (self._packer.ragged if number in self._dense else self._packer.loose).add(self._paths[number])
        return [sample]

    def table(self) -> Table:
        """Lets go of the rows, too."""
        while self._spills:
            self._spills.pop()()
        finish = self._finish
        del self._finish
        return finish(self._filled[0]) if self._filled[0] else NO_ROWS

    def _field(self, n: int, value: Sample) -> _Begin:
        path, kind, cls = self._paths[n], kind_of(value), type(value)
        self._names[f"type{n}"], self._names[f"path{n}"] = cls, path
        if path not in self._packer.loose and len(path) < MAX_NESTING:
            if kind in ("tuple", "named") or cls in (dict, OrderedDict):
                return self._container(n, value)
            if kind in ("tensor", "image") or (cls is np.ndarray and travels(value.dtype)):
                return self._array(n, value)
        immutable = cls in ATOMS or isinstance(value, np.integer | np.float32 | np.float64 | np.bool_)
        if immutable:
            self._checks += [
                f"if type(v{n}) is not type{n}:",
                f"    if v{n} is not None: v{n} = canonical(v{n}, path{n})",
                f"    odd{n}(type(v{n}))",
            ]
        else:
            self._checks.append(f"v{n} = canonical(v{n}, path{n})")
        self._adds[f"add{n}"] = f"v{n}"

        def begin(rows: int, empty: Allocator) -> _Finish:
            values: list[Sample] = []
            odd: set[type] = set()
            self._names.update({f"add{n}": values.append, f"odd{n}": odd.add})

            def finish(rows: int) -> Table:
                self._names[f"add{n}"] = None
                del values[rows:]
                self.suits &= odd <= {type(None)}
                table = listed(values, {cls, *odd}) if immutable and self._packer.local else None
                return table or tabulate(values, one_type=immutable and not odd)

            return finish

        return begin

    def _container(self, n: int, value: Sample) -> _Begin:
        form = container_form(value, self._paths[n])
        numbers = range(len(self._paths), len(self._paths) + len(value))
        self._paths += [(*self._paths[n], key) for key in form.keys or range(len(value))]
        if form.kind == "dict":
            self._checks.append(f"if type(v{n}) is not type{n} or len(v{n}) != {len(value)}: return {n}, v0")
            self._names.update({f"key{child}": key for child, key in zip(numbers, value)})
            reads = "; ".join(f"v{child} = v{n}[key{child}]" for child in numbers)
            self._checks += [f"try: {reads or 'pass'}", f"except KeyError: return {n}, v0"]
        else:
            self._checks.append(f"if type(v{n}) is not type{n}: return {n}, v0")
            reads = f"[{', '.join(f'v{child}' for child in numbers)}] = v{n}"
            self._checks += [f"try: {reads}", f"except ValueError: return {n}, v0"]
        fields = list(map(self._field, numbers, value.values() if form.kind == "dict" else value))

        def begin(rows: int, empty: Allocator) -> _Finish:
            finishes = [field(rows, empty) for field in fields]
            return lambda rows: Table.nest(form, [finish(rows) for finish in finishes], rows)

        return begin

    def _array(self, n: int, value: Sample) -> _Begin:
        path, form = self._paths[n], Form("tensor" if kind_of(value) == "tensor" else "array")
        array = as_array(value, path)
        dtype, shape, ragged = array.dtype, array.shape, path in self._packer.ragged
        if ragged and not shape:
            self._packer.loose.add(path)
            return self._field(n, value)
        self._checks.append(f"if type(v{n}) is not type{n}: return {n}, v0")
        if form.kind == "tensor" and not shape and dtype.kind in "bi":
            return self._tensor_label(n, value, dtype)
        self._names.update({f"dtype{n}": dtype, f"shape{n}": shape})
        a = f"v{n}" if type(value) is np.ndarray else f"a{n}"
        if a != f"v{n}":
            converts = f"{a} = convert{n}(v{n})"
            quick = form.kind == "tensor" and value.is_cpu and not value.requires_grad and dtype.isbuiltin == 1
            self._checks += (
                [f"try: {a} = v{n}.numpy()", f"except (TypeError, RuntimeError): {converts}"] if quick else [converts]
            )
            self._names[f"convert{n}"] = from_torch if form.kind == "tensor" else np.asarray
        same = f"{a}.ndim != {len(shape)}" if ragged else f"{a}.shape != shape{n}"
        self._checks.append(f"if {same} or {a}.dtype is not dtype{n} and {a}.dtype != dtype{n}: return {n}, v0")
        return (self._ragged_array if ragged else self._dense_array)(n, a, array, form)

    def _tensor_label(self, n: int, value: Sample, dtype: Dtype) -> _Begin:
        """Its number costs a fifth of what its array does."""
        self._names[f"dtype{n}"] = value.dtype
        self._checks.append(f"if v{n}.ndim or v{n}.dtype is not dtype{n}: return {n}, v0")
        self._checks.append(f"a{n} = v{n}.item()")
        self._adds[f"add{n}"] = f"a{n}"
        self._dense.add(n)

        def begin(rows: int, empty: Allocator) -> _Finish:
            numbers: list[int] = []
            self._names[f"add{n}"] = numbers.append
            return lambda rows: Table(Form("tensor"), [np.fromiter(numbers, dtype, rows)], rows)

        return begin

    def _dense_array(self, n: int, a: str, first: Array, form: Form) -> _Begin:
        dtype, shape, name = first.dtype, first.shape, f"column{n}"
        self._dense.add(n)
        self.dense_bytes += first.nbytes
        stage = self._stage(n, a, first, "{}") if first.nbytes < _IN_PLACE_BYTES else None
        if stage is None:
            self._stores.append(f"{name}[row] = {a}")
            self._in_place = True

        def begin(rows: int, empty: Allocator) -> _Finish:
            column = self._names[name] = empty((rows, *shape), dtype)
            if stage:
                self._names[f"write{n}"] = stage.emptied()
                self._spills.append(stage.spiller(column))

            def finish(rows: int) -> Table:
                self._names[name] = None
                return Table(form, [column[:rows]], rows)

            return finish

        return begin

    def _ragged_array(self, n: int, a: str, first: Array, form: Form) -> _Begin:
        dtype, axes, flat = first.dtype, first.ndim, first.ndim == 1
        stage = self._stage(n, a, first, f"measure{n}({{}})" if flat else f"{{}}; measure{n}({a}.shape)")

        def begin(rows: int, empty: Allocator) -> _Finish:
            sizes: list[int] = []
            self._names.update({f"write{n}": stage.emptied(), f"measure{n}": sizes.append if flat else sizes.extend})

            def finish(rows: int) -> Table:
                shapes = np.fromiter(sizes, np.int64, rows * axes).reshape(rows, axes)
                if flat:
                    shapes //= dtype.itemsize
                data = stage.lent(dtype) if self._packer.local else stage.copied(dtype, empty)
                column = Ragged(shapes, data).select(range(rows)).dense()  # A signal may have cut the next row short.
                if rows > 8 and not isinstance(column, Ragged):
                    self._packer.ragged.discard(self._paths[n])
                    self.suits = False
                return Table(form, [column], rows)

            return finish

        return begin

    def _stage(self, n: int, a: str, first: Array, store: str) -> Stage:
        """`store` is the statement around the write, which gives the number of bytes."""
        stages, self._stages = self._packer.stages, self._stages + 1
        if len(stages) < self._stages:
            stages.append(Stage())
        copied = store.format(f"write{n}({a}.tobytes())")
        if first.flags.c_contiguous:
            self._stores += [f"try: {store.format(f'write{n}({a})')}", f"except ValueError: {copied}"]
        else:
            self._stores.append(copied)
        return stages[self._stages - 1]


@lru_cache(maxsize=64)
def _compiled(body: str, rows: str) -> CodeType:
    return compile(_FUNCTION.format(body=body, rows=rows), __file__, "exec")
