"""PyTorch's DataLoader."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from benchmarks import data
from benchmarks.plan import Settings
from benchmarks.timing import paced, rate, summed_rate

torch.set_num_threads(1)  # Idle intra-op threads spin, and take cores from the workers.


def stack_numpy(samples: list[data.Labelled]) -> tuple[np.ndarray, np.ndarray]:
    rows, labels = zip(*samples)
    return np.stack(rows), np.array(labels)


def pad_numpy(rows: list[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for index, row in enumerate(rows):
        batch[index, : len(row)] = row
    return batch


def pad_torch(rows: list[np.ndarray]) -> torch.Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)


STACK = {"torch": default_collate, "numpy": stack_numpy}
PAD = {"torch": pad_torch, "numpy": pad_numpy}


class PerWorker(IterableDataset):
    """Runs `generate(worker)` in each worker."""

    def __init__(self, generate: Callable[[int], Iterator[Any]]) -> None:
        self.generate = generate

    def __iter__(self) -> Iterator[Any]:
        return self.generate(get_worker_info().id)


def group_by_length(rows: Iterable[np.ndarray], size: int) -> Iterator[list[np.ndarray]]:
    buckets: dict[int, list[np.ndarray]] = defaultdict(list)
    for row in rows:
        bucket = bisect_right(data.BUCKET_BOUNDARIES, len(row))
        buckets[bucket].append(row)
        if len(buckets[bucket]) == size:
            yield buckets.pop(bucket)
    yield from buckets.values()


def epochs(dataset: Any, workers: int = data.WORKERS, **options: Any) -> Iterator[Any]:
    """Batches for ever. Closing the generator stops the workers."""
    loader = DataLoader(dataset, num_workers=workers, multiprocessing_context="fork", **options)
    while True:
        yield from loader


def timed(settings: Settings, dataset: Any, **options: Any) -> float:
    with closing(epochs(dataset, **options)) as batches:
        return rate(batches, settings)


def indexed(settings: Settings, work: str, collate: str) -> float:
    dataset = data.indexed_data(work, settings)
    return timed(paced(work, settings), dataset, batch_size=data.BATCH_SIZES[work], collate_fn=STACK[collate])


def gathered(settings: Settings) -> float:
    return timed(settings, PerWorker(data.gathered_batches), batch_size=None, collate_fn=tuple)


def sharded(settings: Settings, work: str, collate: str) -> float:
    read, size = data.shard_reader(work), data.BATCH_SIZES[work]

    def rows(worker: int) -> Iterator[Any]:
        for shard in range(worker, data.SHARDS, data.WORKERS):
            yield from read(shard)

    if work == "bucketed":
        groups = PerWorker(lambda worker: group_by_length(rows(worker), size))
        return timed(settings, groups, batch_size=None, collate_fn=PAD[collate])
    return timed(settings, PerWorker(rows), batch_size=size, collate_fn=(PAD if work == "padded" else STACK)[collate])


def jobs(settings: Settings, work: str, count: int) -> float:
    dataset = data.indexed_data(work, settings)
    return summed_rate(
        lambda: closing(epochs(dataset, workers=1, batch_size=data.BATCH_SIZES[work])), count, paced(work, settings)
    )
