"""What the machine allows: workers stack rows into shared memory, and the trainer copies each batch out.

It has no broker, shuffle, recovery or sharing, so it is a limit and not a peer.
"""

import itertools
import mmap
import multiprocessing
from collections.abc import Iterator

import numpy as np

from benchmarks import data
from benchmarks.plan import Settings
from benchmarks.timing import rate

SLOTS = 2
fork = multiprocessing.get_context("fork")


class Ring:
    """Batches on their way from one worker to the trainer."""

    def __init__(self, dataset: data.ReadyRows, batch_size: int) -> None:
        self.dataset, self.batch_size = dataset, batch_size
        row = dataset.pool[0]
        memory = mmap.mmap(-1, SLOTS * batch_size * row.nbytes)
        self.slots = np.frombuffer(memory, row.dtype).reshape(SLOTS, batch_size, *row.shape)
        self.empty, self.full = fork.Semaphore(SLOTS), fork.Semaphore(0)

    def fill(self) -> None:
        for start, slot in zip(itertools.count(0, self.batch_size), itertools.cycle(self.slots)):
            self.empty.acquire()
            np.stack([self.dataset[index][0] for index in range(start, start + self.batch_size)], out=slot)
            self.full.release()

    def __iter__(self) -> Iterator[np.ndarray]:
        for slot in itertools.cycle(self.slots):
            self.full.acquire()
            batch = slot.copy()
            self.empty.release()
            yield batch


def ring(settings: Settings, size: str) -> float:
    dataset = data.ReadyRows(size)
    rings = [Ring(dataset, data.BATCH_SIZES[size]) for _ in range(data.WORKERS)]
    for each in rings:
        fork.Process(target=each.fill, daemon=True).start()
    return rate(map(next, itertools.cycle(map(iter, rings))), settings)
