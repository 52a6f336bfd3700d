"""The one way that a loader is timed: a trainer that reads every byte of every batch."""

import multiprocessing
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from benchmarks.plan import Settings


def read_batch(batch: Any) -> int:
    """Read an array, or each of a sequence of arrays, as an upload would. Return the number of rows."""
    for leaf in batch if isinstance(batch, (tuple, list)) else (batch,):
        array = np.asarray(leaf)
        np.bitwise_xor.reduce(array.reshape(-1).view(np.uint8 if array.nbytes % 8 else np.uint64))
    return len(array)


def rate(batches: Iterable[Any], settings: Settings) -> float:
    """Samples a second, once the first batch and a warm-up have passed."""
    stream = iter(batches)
    read_batch(next(stream))
    read_for(stream, settings.warm_up_s)
    return read_for(stream, settings.seconds)


def read_for(stream: Iterator[Any], seconds: float) -> float:
    rows, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        rows += read_batch(next(stream))
    return rows / elapsed


def paced(work: str, settings: Settings) -> Settings:
    """Photographs come in a few bursts a second, so a steady figure takes longer."""
    return settings.longer(2) if work == "photos" else settings


def summed_rate(open_job: Callable[[], AbstractContextManager[Iterator[Any]]], jobs: int, settings: Settings) -> float:
    """The sum of the rates of several trainers that start together, each in a process of its own."""
    fork = multiprocessing.get_context("fork")
    start, all_timed = fork.Barrier(jobs), fork.Event()

    def train(result: Any) -> None:
        start.wait()
        with open_job() as batches:
            result.send(rate(batches, settings))
            while not all_timed.is_set():  # Stopping would leave its share of the cores to those still being timed.
                read_batch(next(batches))

    trainers, results = [], []
    for _ in range(jobs):
        receiver, sender = fork.Pipe(duplex=False)
        trainers.append(fork.Process(target=train, args=(sender,)))
        trainers[-1].start()
        sender.close()
        results.append(receiver)
    try:
        return sum(result.recv() for result in results)
    finally:
        all_timed.set()
        for trainer in trainers:
            trainer.join()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
