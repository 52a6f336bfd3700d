"""Each case is one piece of work, written once as a pipeline and once as a DataLoader's user would write it."""

import random
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import feedline as fl

SHARDS = 256
PACKED_TOKENS, WINDOW_ROWS = 1024, 32
BOUNDARIES, BUCKET_ROWS = [64, 128, 256, 384], 32


@cache
def pool(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


@dataclass
class Rows(data.Dataset):
    row: Callable[[int], Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.row(index)


@dataclass
class Shard:
    row: Callable[[int], Any]
    length: int

    def __call__(self, shard: int) -> Iterator[Any]:
        return map(self.row, range(shard, self.length, SHARDS))


@dataclass
class Generated(data.IterableDataset):
    shard: Shard
    step: Callable[[Iterator[Any]], Iterator[Any]] = iter

    def __iter__(self) -> Iterator[Any]:
        worker = data.get_worker_info()
        shards = range(worker.id, SHARDS, worker.num_workers) if worker else range(SHARDS)
        return self.step(row for shard in shards for row in self.shard(shard))


@dataclass
class Case:
    pipeline: Any
    dataset: Any
    batch_size: int | None
    pad: Any = None
    peer_options: dict[str, Any] = field(default_factory=dict)
    collate_fn: Any = None
    sizes_vary: bool = False  # Both sides make their own batches, so each one's rows are counted.

    @property
    def step_rows(self) -> int | None:
        return None if self.sizes_vary else self.batch_size or 1

    def batched(self) -> Any:
        if not self.batch_size:
            return self.pipeline
        return self.pipeline.batch(self.batch_size, pad=self.pad, collate_fn=self.collate_fn)

    def dataloader(self, workers: int) -> Any:
        shuffle = not isinstance(self.dataset, data.IterableDataset) and "sampler" not in self.peer_options
        options = {"batch_size": self.batch_size, "collate_fn": self.collate_fn, **self.peer_options}
        return data.DataLoader(self.dataset, shuffle=shuffle, num_workers=workers, **options)


def tiny(index: int) -> Any:
    return pool(512, 16)[index % 512], index


def picture(index: int) -> Any:
    return pool(512, 3, 64, 64)[index % 512], index


def fifty_fields(index: int) -> Any:
    values = pool(512, 25, 4)[index % 512]
    return {**dict(zip(ARRAY_KEYS, values)), **dict.fromkeys(NUMBER_KEYS, index)}


ARRAY_KEYS, NUMBER_KEYS = [f"a{n}" for n in range(25)], [f"n{n}" for n in range(25)]


def text(index: int) -> Any:
    return {"id": index, "text": "naïve words " * (1 + index % 40)}


def token_list(index: int) -> Any:
    return list(range(index % 200 + 10))


def ragged(index: int) -> Any:
    return pool(512, 80)[: index % 300 + 10]


def tensors(index: int) -> Any:
    return torch.from_numpy(pool(512, 3, 32, 32)[index % 512]), torch.tensor(index)


def sometimes_none(index: int) -> Any:
    return {"x": pool(512, 16)[index % 512], "label": index if index % 7 else None}


def huge(index: int) -> Any:
    return pool(2, 12_500_000)[index % 2]


def features(index: int) -> Any:
    return pool(512, 16)[index % 512]


@cache
def corpus() -> np.ndarray:
    return np.random.default_rng(0).integers(1, 50_000, 1024, np.int32)


def tokens(index: int) -> Any:
    return corpus()[: 16 + index * 37 % 497]


def centred(values: Any) -> Any:
    return values - 0.5


def tiny_centred(index: int) -> Any:
    values, label = tiny(index)
    return centred(values), label


def noisy(row: Any) -> Any:
    return row[0] + random.random(), row[1]


def is_even(row: Any) -> bool:
    return row[1] // SHARDS % 2 == 0


def four_of(row: Any) -> Any:
    return [row] * 4


def doubled(row: Any) -> Any:
    return 2 * row[0], row[1]


def buffered(rows: Iterator[Any]) -> Iterator[Any]:
    held: list[Any] = []
    for row in rows:
        if len(held) < 5000:
            held.append(row)
        else:
            slot = random.randrange(len(held))
            yield held[slot]
            held[slot] = row
    yield from held


def padded(rows: list[Any]) -> Any:
    return pad_sequence(list(map(torch.as_tensor, rows)), batch_first=True)


def packed(documents: Iterator[Any]) -> Iterator[Any]:
    held, count = [], 0
    for document in documents:
        held.append(document)
        count += len(document)
        if count >= PACKED_TOKENS:
            joined = np.concatenate(held)
            yield joined[:PACKED_TOKENS]
            held, count = [joined[PACKED_TOKENS:]], count - PACKED_TOKENS


def zero_padded(rows: list[Any]) -> Any:
    batch = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for at, row in enumerate(rows):
        batch[at, : len(row)] = row
    return batch


def bucketed(rows: Iterator[Any]) -> Iterator[Any]:
    buckets: list[list[Any]] = [[] for _ in range(len(BOUNDARIES) + 1)]
    for row in rows:
        bucket = buckets[bisect_left(BOUNDARIES, len(row))]
        bucket.append(row)
        if len(bucket) == BUCKET_ROWS:
            yield zero_padded(bucket)
            bucket.clear()
    yield from map(zero_padded, filter(None, buckets))


def sliding(rows: Iterator[Any]) -> Iterator[Any]:
    run: deque[Any] = deque(maxlen=WINDOW_ROWS)
    for row in rows:
        run.append(row)
        if len(run) == WINDOW_ROWS:
            yield np.array(run)


def simulate(steps: int) -> Iterator[Any]:
    return map(tiny, range(steps))


def with_none(rows: list[Any]) -> Any:
    return {"x": torch.from_numpy(np.stack([row["x"] for row in rows])), "label": [row["label"] for row in rows]}


def cases(length: int) -> dict[str, Callable[[], Case]]:
    """Each over `length` rows."""

    def indexed(row: Any, size: int | None, pad: Any = None, **options: Any) -> Callable[[], Case]:
        return lambda: Case(fl.indexed(Rows(row, length)).shuffle(), Rows(row, length), size, pad, options)

    def stepped(row: Any, step: Any, by_hand: Any, size: int) -> Callable[[], Case]:
        return lambda: Case(step(fl.indexed(Rows(row, length)).shuffle()), by_hand, size)

    def generated(row: Any, step: Any, by_hand: Any, size: int) -> Callable[[], Case]:
        shard = Shard(row, length)
        return lambda: Case(step(fl.sharded(shard, SHARDS).shuffle()), Generated(shard, by_hand), size)

    def windows() -> Case:
        series = np.zeros((length, 8), np.float32)
        return Case(fl.arrays(series).window(32).shuffle(), Rows(lambda at: series[at : at + 32], length - 31), 256)

    def mixed() -> Case:
        halves, rows = [fl.indexed(Rows(tiny, length // 2)).shuffle(seed) for seed in (0, 1)], Rows(tiny, length)
        weights = data.WeightedRandomSampler(np.repeat([3, 1], length // 2), length)
        return Case(fl.mix(halves, [3, 1], size=length), rows, 256, peer_options={"sampler": weights})

    def in_memory() -> Case:
        columns = np.arange(8 * length, dtype=np.float32).reshape(length, 8), np.arange(length)
        dataset = data.TensorDataset(*map(torch.from_numpy, columns))
        # The peer, too, gathers a batch in one call.
        gather = {"batch_size": None, "sampler": data.BatchSampler(data.RandomSampler(dataset), 256, drop_last=False)}
        return Case(fl.arrays(columns).shuffle(), dataset, 256, peer_options=gather)

    def sampled() -> Case:
        rows, sampler = Rows(tiny, length), data.WeightedRandomSampler(1 + np.arange(length) % 3, length)
        return Case(fl.indexed(rows, sampler=sampler), rows, 256, peer_options={"sampler": sampler})

    def zipped() -> Case:
        sides = Rows(features, length), Rows(int, length)
        return Case(fl.zip(*map(fl.indexed, sides)).shuffle(), data.StackDataset(*sides), 256)

    def joined() -> Case:
        parts = [Rows(tiny, length // 4) for _ in range(4)]
        return Case(fl.concat(*map(fl.indexed, parts)).shuffle(), data.ConcatDataset(parts), 256)

    def part() -> Case:
        rows, kept = Rows(tiny, length), length // 2
        by_hand = data.Subset(rows, torch.randperm(length)[:kept].tolist())
        return Case(fl.indexed(rows).split(0.9, 0.1)[0].take(kept).shuffle(), by_hand, 256)

    def buckets() -> Case:
        shard = Shard(tokens, length)
        pipeline = fl.sharded(shard, SHARDS).shuffle().bucket(len, BOUNDARIES, size=BUCKET_ROWS)
        return Case(pipeline, Generated(shard, bucketed), None, sizes_vary=True)

    def collated() -> Case:
        rows = Rows(tokens, length)
        return Case(fl.indexed(rows).shuffle(), rows, 32, collate_fn=zero_padded)

    iterable = Generated(Shard(tiny, length))
    even = Generated(Shard(tiny, length), lambda rows: filter(is_even, rows))
    return {
        "dict of 50 fields": indexed(fifty_fields, 64),
        "strings": indexed(text, 256),
        "lists of tokens, padded": indexed(token_list, 32, 0, collate_fn=padded),
        "ragged frames, padded": indexed(ragged, 32, 0, collate_fn=padded),
        "tensors": indexed(tensors, 128),
        "a field that may be None": indexed(sometimes_none, 256, collate_fn=with_none),
        "batch size 1": indexed(tiny, 1),
        "single samples": indexed(tiny, None),
        "rows of 50 MB": indexed(huge, 2),
        "map that draws": stepped(tiny, lambda p: p.map(noisy), Rows(lambda at: noisy(tiny(at)), length), 256),
        "map_batches": stepped(tiny, lambda p: p.map_batches(doubled), Rows(lambda at: doubled(tiny(at)), length), 256),
        "filter, indexed": stepped(tiny, lambda p: p.filter(is_even), even, 256),
        "skip_errors, 48 kB rows": stepped(picture, lambda p: p.skip_errors(9), Rows(picture, length), 64),
        "window": windows,
        "mix": mixed,
        "generator, tiny rows": generated(tiny, lambda p: p, iter, 256),
        "generator, 50 fields": generated(fifty_fields, lambda p: p, iter, 64),
        "generator, 48 kB rows": generated(picture, lambda p: p, iter, 64),
        "generator, map": generated(tiny, lambda p: p.map(noisy), lambda rows: map(noisy, rows), 256),
        "generator, flat_map": generated(
            tiny, lambda p: p.flat_map(four_of), lambda rows: (one for row in rows for one in four_of(row)), 256
        ),
        "generator, shuffle buffer": generated(tiny, lambda p: p.shuffle(buffer=10_000), buffered, 256),
        "arrays": in_memory,
        "a weighted sampler": sampled,
        "zip": zipped,
        "concat": joined,
        "split, take": part,
        "map of a field": stepped(tiny, lambda p: p.map(centred, field=0), Rows(tiny_centred, length), 256),
        "batch with a collate_fn": collated,
        "generator, apply that packs": generated(tokens, lambda p: p.apply(packed), packed, 32),
        "generator, bucket": buckets,
        "generator, window": generated(features, lambda p: p.window(WINDOW_ROWS), sliding, 256),
        "IterableDataset": lambda: Case(fl.sharded(iterable, SHARDS).shuffle(), iterable, 256),
        "live": lambda: Case(fl.live(partial(simulate, length)), iterable, 256),
    }
