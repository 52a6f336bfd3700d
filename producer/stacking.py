"""The steps within a task whose rows are stacks of other rows: windows, whole batches and buckets."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import index
from typing import Any
from zlib import crc32

import numpy as np
from numpy import ndarray

from feedline.producer.calls import name_of
from feedline.producer.node import Blamed, Traits
from feedline.producer.steps import Step
from feedline.producer.tasks import Shards, Trail
from feedline.protocol.alike import likeness, stack_alike
from feedline.protocol.batch import RowsDisagree, are_tokens, collate, padded_bytes
from feedline.protocol.errors import UsageError
from feedline.protocol.values import Sample, snapshot


@dataclass(eq=False)
class Stacking(Step):
    """A step whose rows are stacks of its input's rows."""

    @cached_property
    def fresh(self) -> bool:
        return True

    @staticmethod
    def stack(rows: Sequence[Sample], places: Sequence[Any], pad: Any) -> Sample:
        try:
            return collate(list(rows), pad)
        except RowsDisagree as error:
            describe, number = places[error.row]
            raise Blamed(describe(number)) from error


@dataclass(slots=True)
class _Latest:
    """A shard's latest rows."""

    rows: deque[Sample]
    places: deque[Any]
    lacking: int  # Until its next window.
    like: Any = None
    alike: int = 0  # How many of the latest have that likeness.


@dataclass(eq=False)
class Window(Stacking):
    size: int
    shift: int

    def traits(self) -> Traits:
        return Traits(f"window({self.size}, shift={self.shift})")

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        size, shift = self.size, self.shift
        # Shards take turns, so each has its own window. The first item of a place stands for its shard.
        windows: dict[Any, _Latest] = defaultdict(lambda: _Latest(deque(maxlen=size), deque(maxlen=size), size))
        interleaved = any(isinstance(part, Shards) and part.interleave > 1 for part in self.walk())
        for sample, place in self.placed(task, epoch, trail):
            window, like = windows[interleaved and place[0]], likeness(sample)
            window.rows.append(sample)
            window.places.append(place)
            window.alike = 0 if like is None else window.alike + 1 if like == window.like else 1
            window.like, window.lacking = like, window.lacking - 1
            if not window.lacking:
                window.lacking = shift
                yield stack_alike(window.rows) if window.alike >= size else self.stack(window.rows, window.places, None)


@dataclass(eq=False)
class Batch(Stacking):
    size: int
    pad: Any = None
    collate_fn: Callable[[list[Sample]], Any] | None = None

    def traits(self) -> Traits:
        return Traits(f"batch({self.size})", code=(self.pad, self.collate_fn))

    @cached_property
    def fresh(self) -> bool:
        return self.collate_fn is None

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        rows = self.placed(task, epoch, trail)
        while group := list(islice(rows, self.size)):
            values, places = zip(*group)
            yield self.collate_fn(list(values)) if self.collate_fn else self.stack(values, places, self.pad)


@dataclass(eq=False)
class Bucket(Stacking):
    length: Callable[[Sample], int]
    boundaries: tuple[int, ...]
    size: int | None
    tokens: int | None
    pad: Any

    def traits(self) -> Traits:
        label = f"bucket({name_of(self.length)}, {list(self.boundaries)}, size={self.size}, tokens={self.tokens})"
        return Traits(label, self.length, self.pad)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        buckets: list[list[Any]] = [[] for _ in range(len(self.boundaries) + 1)]  # A row, its place, a row, ...
        longest, crc, chosen = [0] * len(buckets), 0, list[int]()
        length_of, boundaries, tokens, full = self.length, self.boundaries, self.tokens, 2 * (self.size or 0)
        copy, dtype = not self.source.gives_copies(trail), None

        def flush(number: int) -> Sample:
            nonlocal crc
            held, buckets[number], longest[number] = buckets[number], [], 0
            crc = crc32(array("I", chosen), crc)
            trail.digest += crc
            chosen.clear()
            rows = held[::2]
            if dtype is not None and set(map(type, rows)) == {bytes}:
                return padded_bytes(rows, dtype, self.pad)
            rows = [row[0] if type(row) is tuple else np.frombuffer(row, dtype) for row in rows]
            return self.stack(rows, held[1::2], self.pad)

        for sample in self.source.samples(task, epoch, trail):
            place = trail.place
            # Tokens wait as bytes, which cost half as much to copy and to join. Any other sample waits in a tuple.
            if type(sample) is ndarray and sample.dtype is dtype and sample.ndim == 1:
                row: Any = sample.tobytes()
            else:
                if dtype is None and are_tokens([sample], self.pad):
                    dtype = sample.dtype
                row = (sample := snapshot(sample) if copy else sample,)
            length = length_of(sample)
            if type(length) is not int:
                length = _whole_length(length)
            number = bisect_left(boundaries, length)
            chosen.append(number)
            bucket = buckets[number]
            if tokens is not None:
                most = longest[number]
                if (len(bucket) // 2 + 1) * (length if length > most else most) > tokens:
                    if length > tokens:
                        raise UsageError(
                            f"bucket: a sample of length {length} exceeds tokens={tokens}. Filter or cut it."
                        )
                    yield flush(number)
                    bucket, most, trail.place = buckets[number], 0, place
                if length > most:
                    longest[number] = length
            bucket.append(row)
            bucket.append(place)
            if len(bucket) == full:
                yield flush(number)
                trail.place = place  # Later steps move it, and the next sample may be of the same block.
        yield from (flush(number) for number, rows in enumerate(buckets) if rows)


def _whole_length(length: Any) -> int:
    try:
        return index(length)
    except TypeError:
        raise UsageError(f"bucket's length function must return a whole number, not {repr(length)[:80]}") from None
