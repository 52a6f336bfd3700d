"""Each case is one piece of work, written once as a pipeline and once as a DataLoader's user would write it."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import feedline as fl

SHARDS = 256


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

    def batched(self) -> Any:
        return self.pipeline.batch(self.batch_size, pad=self.pad) if self.batch_size else self.pipeline

    def dataloader(self, workers: int) -> Any:
        shuffle = not isinstance(self.dataset, data.IterableDataset) and "sampler" not in self.peer_options
        return data.DataLoader(self.dataset, self.batch_size, shuffle, num_workers=workers, **self.peer_options)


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
    }
