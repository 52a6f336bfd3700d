"""Each system beside a trainer that spins in Python. A peer is imported only when it is timed."""

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from benchmarks import data
from benchmarks.plan import Settings

STEP_S = 0.004


def steps_a_second(batches: Iterator[Any], seconds: float) -> float:
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        batch = next(batches)
        until = time.perf_counter() + STEP_S
        while time.perf_counter() < until:
            pass
        steps += len(batch[1]) / data.BATCH_SIZES["large"]
    return steps / elapsed


def percent_of_full_speed(batches: Iterable[Any], settings: Settings) -> float:
    """Full speed is a step every 4 ms. `in_hand` shows how near the loop itself comes."""
    stream = iter(batches)
    next(stream)
    steps_a_second(stream, settings.warm_up_s)
    return 100 * STEP_S * steps_a_second(stream, settings.seconds)


def in_hand(settings: Settings) -> float:
    return percent_of_full_speed(itertools.repeat((None, range(data.BATCH_SIZES["large"]))), settings)


def load(settings: Settings) -> float:
    from benchmarks.systems.feedline_loader import fl, pipeline

    with fl.load(pipeline("large", settings), workers=data.WORKERS) as loader:
        return percent_of_full_speed(loader.steps(), settings)


def subscribe(settings: Settings) -> float:
    from benchmarks.systems.feedline_loader import served, subscribed

    with served("large", settings) as address, subscribed(address) as batches:
        return percent_of_full_speed(batches, settings)


def dataloader(settings: Settings, collate: str) -> float:
    from benchmarks.systems.torch_loader import STACK, epochs

    rows = data.ReadyRows("large")
    with closing(epochs(rows, batch_size=data.BATCH_SIZES["large"], collate_fn=STACK[collate])) as batches:
        return percent_of_full_speed(batches, settings)


def tensorpack(settings: Settings, senders: int) -> float:
    from benchmarks.systems import tensorpack_zmq

    tensorpack_zmq.rate = percent_of_full_speed  # The same senders and receiver, with this trainer.
    return tensorpack_zmq.indexed(settings, "large", senders)
