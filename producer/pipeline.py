"""The immutable Pipeline and its chainable methods."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import msgspec

from feedline.producer import checks, rewrite, stacking, steps
from feedline.producer.column_steps import MapColumns
from feedline.producer.describe import Description, describe
from feedline.producer.fingerprint import fingerprint
from feedline.producer.grouped import Grouped
from feedline.producer.live import is_endless
from feedline.producer.plain import first_epoch
from feedline.producer.rows import ColumnMapped, Items, Mapped, Rows, Sliced
from feedline.producer.tasks import Guard, Tasks
from feedline.protocol.batch import RowsDisagree
from feedline.protocol.cut import Cut
from feedline.protocol.errors import UsageError, whole_number
from feedline.protocol.limits import TURN_ROWS
from feedline.protocol.order import Order, Phase
from feedline.protocol.stream import Part, StreamInfo
from feedline.protocol.text import a_type
from feedline.protocol.unpack import Unpacker


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """A source and its steps. Iterating it runs epoch 0 in this process, and gives what the service gives."""

    node: Rows | Tasks
    batch_size: int | None = None  # Of a closing `batch`, which loaders carry out.
    pad: Any = None
    whole: bool = False  # Whether each row is a batch.
    limit: int | None = None  # Of a `take` over tasks, which loaders carry out.

    def shuffle(self, seed: int = 0, *, buffer: int | None = None) -> Pipeline:
        """Shuffle anew each epoch: all indexed rows, or else the shards' order and then within `buffer` rows in all."""
        seed = whole_number("seed", seed, 0, 2**64 - 1)
        rows = None if buffer is None else whole_number("buffer", buffer)
        return self.opened("shuffle").then(lambda node: rewrite.shuffled(node, seed, rows))

    def map(self, fn: Callable[[Any], Any], *, field: Any = None) -> Pipeline:
        """Replace each sample, or one field of it, by `fn` of it. After `batch`, `fn` gets whole batches."""
        checks.function("map", fn)
        opened = self.opened(None)
        if isinstance(opened.node, Rows):
            return opened.then(lambda node: Mapped(fn, field, inputs=(rewrite.feeding(node, fn, field),)))
        return opened.then(lambda node: steps.Map(fn, field, inputs=(node,)))

    def map_batches(self, fn: Callable[[Any], Any], *, size: int = 256) -> Pipeline:
        """A vectorised map: `fn` takes up to `size` rows as columns, and returns as many."""
        arguments = checks.function("map_batches", fn), whole_number("size", size)
        opened = self._rows_only("map_batches").opened(None)
        step = ColumnMapped if isinstance(opened.node, Rows) else MapColumns
        return opened.then(lambda node: step(*arguments, inputs=(node,)))

    def filter(self, fn: Callable[[Any], Any]) -> Pipeline:
        """Keep the samples for which `fn` is true."""
        checks.function("filter", fn)
        return self.opened("filter").then(lambda node: steps.Filter(fn, inputs=(rewrite.in_tasks(node),)))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> Pipeline:
        """Replace each sample by those that `fn` yields for it."""
        checks.function("flat_map", fn)
        return self.opened("flat_map").then(lambda node: steps.FlatMap(fn, inputs=(rewrite.in_tasks(node),)))

    def apply(self, fn: Callable[[Iterator[Any]], Iterable[Any]]) -> Pipeline:
        """Run `fn`, from iterator to iterator, over each task's samples: for packing, or any other state."""
        checks.function("apply", fn)
        return self.opened("apply").then(lambda node: steps.Apply(fn, inputs=(rewrite.in_long_tasks(node),)))

    def window(self, size: int, shift: int = 1) -> Pipeline:
        """Stack runs of `size` consecutive samples, one starting every `shift`, never across shards."""
        size, shift = whole_number("size", size), whole_number("shift", shift)
        opened = self._rows_only("window").opened("window")
        if isinstance(opened.node, Rows):
            return opened.then(lambda node: Grouped(size, shift, inputs=(node,)))
        return opened.then(lambda node: stacking.Window(size, shift, inputs=(rewrite.consecutive(node),)))

    def take(self, n: int) -> Pipeline:
        """End each epoch after `n` samples, or after `n` batches if this follows `batch`."""
        rows = whole_number("n", n, 0) * (self.batch_size or 1)
        if isinstance(self.node, Rows):
            return self.then(lambda node: Sliced(0, min(rows, node.length), inputs=(node,)))
        return replace(self, limit=rows if self.limit is None else min(rows, self.limit))

    def skip_errors(self, limit: int) -> Pipeline:
        """Log and leave out samples whose reading or steps so far raise, up to `limit` in an epoch."""
        guard = Guard(whole_number("limit", limit, 0))
        return self.then(lambda node: rewrite.guarded(node, guard))

    def split(self, *fractions: float, seed: int = 0) -> tuple[Pipeline, ...]:
        """Disjoint parts, the same in every epoch. Indexed data is split by row, and sharded data by shard."""
        seed = whole_number("seed", seed, 0, 2**64 - 1)
        if not fractions or not all(isinstance(f, Real) and f > 0 for f in fractions) or sum(fractions) > 1 + 1e-9:
            raise UsageError(
                f"split needs fractions above 0 that add up to 1 or less, such as (0.9, 0.1), not {fractions}"
            )
        edges = [0.0, *(1.0 if math.isclose(edge, 1) else edge for edge in accumulate(map(float, fractions)))]
        node = self._in_one_task().node
        parts = [rewrite.part(node, *between, seed) for between in pairwise(edges)]
        if isinstance(node, Rows) and not all(isinstance(part, Rows) and part.length for part in parts):
            raise UsageError(f"split{fractions} of {node.length} rows leaves a part empty. Give it a larger fraction.")
        return tuple(replace(self, node=part) for part in parts)

    def batch(self, size: int, *, pad: Any = None, collate_fn: Callable[[list[Any]], Any] | None = None) -> Pipeline:
        """Stack `size` samples. As the last step this is only a default, which each job may change."""
        size = whole_number("size", size)
        batched = replace(self._rows_only("batch"), batch_size=size, pad=checks.padding(pad))
        if collate_fn is None:
            return batched
        if pad is not None:
            raise UsageError("batch takes pad or collate_fn, not both: a collate_fn does its own padding")
        return batched._made_whole(checks.function("collate_fn", collate_fn))

    def bucket(
        self,
        length: Callable[[Any], int],
        boundaries: Sequence[int],
        *,
        size: int | None = None,
        tokens: int | None = None,
        pad: Any = 0,
    ) -> Pipeline:
        """Padded batches of like lengths, each of at most `size` rows and `tokens` rows × length.

        A sample goes to the first bucket whose boundary is at least `length(sample)`, or to one for all longer ones.
        """
        if size is None and tokens is None:
            raise UsageError("bucket needs size= (rows in a batch), tokens= (rows × padded length), or both")
        edges = (
            tuple(whole_number("each boundary", edge, 0) for edge in boundaries)
            if isinstance(boundaries, Iterable)
            else None
        )
        if edges is None or any(a >= b for a, b in pairwise(edges)):
            raise UsageError(f"boundaries must be a list of rising lengths, such as [32, 64, 128], not {boundaries!r}")
        size = None if size is None else whole_number("size", size)
        tokens = None if tokens is None else whole_number("tokens", tokens)
        source = rewrite.for_whole_batches(self._rows_only("bucket").opened("bucket").node, size or 1)
        node = stacking.Bucket(
            checks.function("bucket", length), edges, size, tokens, checks.padding(pad), inputs=(source,)
        )
        return Pipeline(node, whole=True)

    def describe(self, rows: int = 1000) -> Description:
        """The fields, dtypes, shapes and statistics of the first `rows` samples."""
        some = replace(self, batch_size=None).take(whole_number("rows", rows))
        return describe((block.table for block in first_epoch(some.node, some.order, Cut())), self.order.length)

    @property
    def classes(self) -> Any:
        """The class names of the image folder that this reads."""
        for node in self.node.walk():
            if isinstance(node, Items) and hasattr(node.items, "classes"):
                return node.items.classes
        raise AttributeError("this pipeline's source has no classes")

    def __iter__(self) -> Iterator[Any]:
        unpacker = Unpacker("the pipeline", self.batch_size is not None, self.pad)
        for block in first_epoch(self.node, self.order, Cut(self.batch_size or 1)):
            unpacker.report_losses(block)
            try:
                yield from unpacker.items(block)
            except RowsDisagree as error:
                raise unpacker.explain(error, block) from None
            del block  # So that its memory can hold the next.

    def __len__(self) -> int:
        if self.order.length is None:
            raise TypeError("this pipeline's length isn't known until it has run")
        return -(-self.order.length // (self.batch_size or 1))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        labels = [node.traits().label for node in self.node.walk()]
        labels += [f"take({self.limit})"] * (self.limit is not None)
        labels += [f"batch({self.batch_size})"] * bool(self.batch_size)
        return f"<Pipeline {' -> '.join(labels)}>"

    # The rest is for Feedline's own use.

    @cached_property
    def order(self) -> Order:
        node = self.node
        if isinstance(node, Rows):
            return Order((Phase(1, 1),), plain=True, length=node.length, limit=node.length, grain=node.grain)
        length = rewrite.known_length(node)
        if length is not None and self.limit is not None:
            length = min(length, self.limit)
        limit = self.limit if length is None else length
        if is_endless(node):  # Any worker can make its next rows.
            return Order((Phase(1, 1),), plain=True, length=limit, limit=limit)
        return Order(node.phases, length=length, limit=limit, turn=1 if self.whole else TURN_ROWS)

    @cached_property
    def _parts(self) -> tuple[Part, ...]:
        return fingerprint(self.node) + (Part(f"take({self.limit})", "", {}),) * (self.limit is not None)

    def info(self, name: str) -> StreamInfo:
        python = "{}.{}".format(*sys.version_info)
        info = StreamInfo(name, self.order, self.batch_size, self.pad, self.whole, self._parts, python)
        return msgspec.structs.replace(info, live="endless") if is_endless(self.node) else info

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self.node, self.batch_size, self.pad, self.whole, self.limit)

    def then(self, change: Callable[[Any], Rows | Tasks]) -> Pipeline:
        return replace(self, node=change(self.node))

    def opened(self, step: str | None) -> Pipeline:
        """Ready for another step. A `step` that is named moves rows or changes their number."""
        opened = self._made_whole(None) if self.batch_size else self
        return opened._in_one_task() if step else opened

    def _made_whole(self, collate_fn: Callable[[list[Any]], Any] | None) -> Pipeline:
        size = self.batch_size or 1
        if isinstance(self.node, Rows):
            return Pipeline(Grouped(size, size, True, self.pad, collate_fn, inputs=(self.node,)), whole=True)
        source = rewrite.for_whole_batches(self._in_one_task().node, size)
        return Pipeline(stacking.Batch(size, self.pad, collate_fn, inputs=(source,)), whole=True)

    def _in_one_task(self) -> Pipeline:
        """If it ends in a `take`, which counts over the whole epoch."""
        if self.limit is None:
            return self
        return replace(self, node=steps.Taken(self.limit, self.order.turn, inputs=(self.node,)), limit=None)

    def _rows_only(self, step: str) -> Pipeline:
        if self.batch_size or self.whole:
            raise UsageError(f"{step} works on samples, and this pipeline is already in batches. Put it first.")
        return self


def checked_pipeline(what: str, value: object) -> Pipeline:
    if not isinstance(value, Pipeline):
        raise UsageError(f"{what} is {a_type(value)}, not a pipeline. {checks.source_for(value)}")
    return value
