"""Random pipelines of integers, each step checked against a model made of plain lists.

The model uses Feedline only to build pipelines. Where an order is random it asks only for the right rows,
and the order that it saw is then the input of the next step's model.
"""

import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

import feedline as fl
from feedline.producer.sources import sharded_columns

# A step may be refused only after one of these.
REFUSED_AFTER = {
    "shuffle": {"take", "window", "apply"},
    "split": {"shuffle", "sampler", "mix", "take", "window", "apply", "few rows"},
    "skip_errors": {"zip", "apply", "window", "map_batches", "whole"},
}


@dataclass
class Case:
    pipeline: fl.Pipeline
    rows: list  # In the pipeline's order.
    indexed: bool
    shards: list | None  # Each shard's rows in order, while a window can tell them.
    history: frozenset = frozenset()

    def then(self, step, pipeline, rows, *, in_order=True, **changes):
        got = [int(row) for row in pipeline]
        assert (got == rows) if in_order else (Counter(got) == Counter(rows)), pipeline
        result = replace(self, pipeline=pipeline, rows=got, history=self.history | {step}, **changes)
        if result.indexed:
            assert len(pipeline) == len(rows), pipeline
            result.shards = [got]
        return result

    def each_shard(self, change):
        return None if self.shards is None else [change(shard) for shard in self.shards]


def in_blocks(rows):
    for start in range(0, len(rows), 5):
        yield np.array(rows[start : start + 5])


def by_row(rows):
    yield from rows


def folded(numbers):
    return sum((place + 2) * int(number) for place, number in enumerate(numbers)) % 1_000_003


def reversed_in_threes(rows):
    while group := list(islice(rows, 3)):
        yield from reversed(group)


def fail_on_sevens(x):
    if x % 7 == 0:
        raise ValueError(x)
    return x


def jittered(x):
    return x, fl.context().rng.random(), random.random(), np.random.random()


class Maker:
    def __init__(self, seed):
        self.rng, self.used, self._next = random.Random(seed), Counter(), 0

    def fresh(self, count):
        self._next += count
        return list(range(self._next - count, self._next))

    def source(self, kinds=("list", "arrays", "sampler", "rows", "rows", "blocks")):
        rng = self.rng
        kind = rng.choice(kinds)
        self.used[kind] += 1
        if kind in ("rows", "blocks"):
            shards = [self.fresh(rng.choice([0, 1, 7, 8, 16, 45])) for _ in range(rng.randint(1, 9))]
            return self.sharded(shards, kind, rng.randint(1, 4), rng.choice([1, 2, 3, 64]))
        rows = self.fresh(rng.choice([1, 2, 9, 60, 300, 600]))
        pipeline = fl.arrays(np.array(rows)) if kind == "arrays" else fl.indexed(rows)
        if kind == "sampler":
            picks = rng.choices(range(len(rows)), k=rng.randint(1, 50))
            pipeline, rows = fl.indexed(rows, sampler=picks), [rows[pick] for pick in picks]
        return Case(pipeline, rows, True, None).then(kind, pipeline, rows)

    def sharded(self, shards, kind, interleave, parallel):
        build, read = (fl.sharded, by_row) if kind == "rows" else (sharded_columns, in_blocks)
        pipeline = build(read, shards, interleave=interleave, parallel=parallel)
        rows = [row for shard in shards for row in shard]
        return Case(pipeline, rows, False, shards).then(kind, pipeline, rows, in_order=interleave == parallel == 1)

    def case(self, steps):
        case = self.zipped_shards() if self.rng.random() < 0.1 else self.source()
        for _ in range(steps):
            step = self.rng.choice(STEPS)
            try:
                after = getattr(self, step)(case)
            except fl.UsageError:
                few_rows = {"few rows"} if step == "split" and self.could_leave_a_part_empty(case) else set()
                assert REFUSED_AFTER.get(step, set()) & (case.history | few_rows), (step, case.pipeline)
                continue
            if after is not None:
                self.used[step, "indexed" if case.indexed else "tasks"] += 1
                case = after
                if step == "mix" and not case.indexed:
                    break  # Which rows it leaves out depends on its tasks, which later steps may regroup.
        return case

    @staticmethod
    def could_leave_a_part_empty(case):
        return len(case.rows) < 2 or (not case.indexed and (case.shards is None or len(case.shards) < 2))

    def zipped_shards(self):
        left = self.source(["rows", "blocks"])
        right = [[-row for row in shard] for shard in left.shards]
        parallel = self.rng.choice([1, 2, 64])
        a, b = (self.sharded(s, self.rng.choice(["rows", "blocks"]), 3, parallel) for s in (left.shards, right))
        shards = left.each_shard(lambda shard: [folded((row, -row)) for row in shard])
        self.used["zip", "tasks"] += 1
        pipeline = fl.zip(a.pipeline, b.pipeline).map(folded)
        return a.then("zip", pipeline, [row for shard in shards for row in shard], in_order=False, shards=shards)

    def map(self, case):
        def change(rows):
            return [3 * row + 1 for row in rows]

        return case.then(
            "map", case.pipeline.map(lambda x: 3 * x + 1), change(case.rows), shards=case.each_shard(change)
        )

    def map_batches(self, case):
        def change(rows):
            return [row + 5 for row in rows]

        pipeline = case.pipeline.map_batches(lambda column: column + 5, size=self.rng.choice([1, 4, 256]))
        return case.then("map_batches", pipeline, change(case.rows), shards=case.each_shard(change))

    def by_rows(self, case, step, pipeline, change):
        shards = case.each_shard(change)
        return case.then(step, pipeline, change(case.rows), in_order=case.indexed, indexed=False, shards=shards)

    def filter(self, case):
        pipeline = case.pipeline.filter(lambda x: x % 4 != 1)
        return self.by_rows(case, "filter", pipeline, lambda rows: [row for row in rows if row % 4 != 1])

    def flat_map(self, case):
        pipeline = case.pipeline.flat_map(lambda x: range(x, x + x % 3))
        return self.by_rows(case, "flat_map", pipeline, lambda rows: [r + n for r in rows for n in range(r % 3)])

    def skip_errors(self, case):
        if "take" in case.history and not case.indexed:
            return None  # Later rows would make up for those skipped.
        pipeline = case.pipeline.map(fail_on_sevens).skip_errors(10_000)
        return self.by_rows(case, "skip_errors", pipeline, lambda rows: [row for row in rows if row % 7])

    def apply(self, case):
        pipeline = case.pipeline.apply(reversed_in_threes)
        return case.then("apply", pipeline, case.rows, in_order=False, indexed=False, shards=None)

    def window(self, case):
        size, shift = self.rng.randint(1, 4), self.rng.randint(1, 5)
        shards = case.each_shard(
            lambda rows: [folded(rows[a : a + size]) for a in range(0, len(rows) - size + 1, shift)]
        )
        if shards is None:
            return None
        pipeline, rows = case.pipeline.window(size, shift).map(folded), [row for shard in shards for row in shard]
        return case.then("window", pipeline, rows, in_order=case.indexed, shards=shards)

    def shuffle(self, case):
        buffer = self.rng.choice([None, 1, 10, 1000])
        pipeline = case.pipeline.shuffle(self.rng.randrange(100), buffer=buffer)
        only_shards = buffer is None and not case.history & {"list", "arrays", "sampler"}
        return case.then("shuffle", pipeline, case.rows, in_order=False, shards=case.shards if only_shards else None)

    def take(self, case):
        count = self.rng.choice([0, 1, 20, 100, 10_000])
        return case.then("take", case.pipeline.take(count), case.rows[:count], shards=None)

    def split(self, case):
        first, second = case.pipeline.split(0.5, 0.5, seed=self.rng.randrange(100))
        kept, others = ([int(row) for row in part] for part in (first, second))
        assert Counter(kept + others) == Counter(case.rows), first
        assert not case.indexed or abs(len(kept) - len(others)) <= 1
        return case.then("split", first, kept, shards=None)

    def joined(self, step, case, other, pipeline, rows, **changes):
        both = replace(case, history=case.history | other.history, indexed=case.indexed and other.indexed)
        return both.then(step, pipeline, rows, **changes)

    def concat(self, case):
        other = self.take(self.source()) if self.rng.random() < 0.2 else self.source()
        shards = None if None in (case.shards, other.shards) else case.shards + other.shards
        pipeline = fl.concat(case.pipeline, other.pipeline)
        return self.joined("concat", case, other, pipeline, case.rows + other.rows, shards=shards)

    def zip(self, case):
        if not case.indexed:
            return None
        others = self.fresh(len(case.rows))
        pipeline = fl.zip(case.pipeline, fl.arrays(np.array(others, np.int64))).map(folded)
        return case.then("zip", pipeline, [folded(pair) for pair in zip(case.rows, others)])

    def mix(self, case):
        other = self.source()
        if not (case.rows and other.rows):
            return None
        size, weight = self.rng.choice([None, 50, 700]), self.rng.choice([1, 3])
        negated = other.pipeline.map(lambda x: -1 - x)
        pipeline = fl.mix([case.pipeline.map(abs), negated], [weight, 1], size=size, seed=self.rng.randrange(100))
        rows = [int(row) for row in pipeline]
        mine, theirs = [row for row in rows if row >= 0], [-1 - row for row in rows if row < 0]
        given = [(mine, [abs(row) for row in case.rows]), (theirs, other.rows)]
        if size is None:
            assert all(Counter(got) <= Counter(had) for got, had in given), pipeline
        else:
            assert len(rows) == size and abs(len(theirs) - size / (weight + 1)) <= 1, pipeline
            if not case.history & {"shuffle", "mix"}:  # Else each pass over it may have other rows.
                assert all(set(got) <= set(had) for got, had in given), pipeline
        if size is None and case.indexed and other.indexed:
            assert all(got == had[: len(got)] for got, had in given), pipeline
            assert any(got == had for got, had in given), pipeline
        return self.joined("mix", case, other, pipeline, rows, shards=None)

    def whole(self, case):
        """Whole batches, taken apart again."""
        way, size = self.rng.randrange(3), self.rng.choice([1, 3, 32])
        if way == 0:
            batches = case.pipeline.batch(size).map(np.ndarray.tolist)
        elif way == 1:
            batches = case.pipeline.batch(size, collate_fn=lambda rows: [int(row) for row in rows])
        else:
            batches = case.pipeline.bucket(lambda x: x % 10, [2, 5], size=size)
        made = [[int(row) for row in batch] for batch in batches]
        assert all(1 <= len(batch) <= size for batch in made), batches
        assert Counter(row for batch in made for row in batch) == Counter(case.rows), batches
        if way == 2:
            assert all(len({(row % 10 > 2) + (row % 10 > 5) for row in batch}) == 1 for batch in made), batches
        elif case.indexed:
            assert made == [case.rows[start : start + size] for start in range(0, len(case.rows), size)], batches
        return case


STEPS = [
    "map",
    "map_batches",
    "filter",
    "flat_map",
    "skip_errors",
    "apply",
    "window",
    "shuffle",
    "shuffle",
    "take",
    "split",
    "concat",
    "zip",
    "mix",
    "whole",
]
