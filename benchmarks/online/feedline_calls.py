"""Feedline's online calls, on one broker. `scale` multiplies the rows in a call, and those held."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.online.work import EPISODE_ROWS, HELD_ROWS, LAYERS, batch_of, in_background, rate, weights
from benchmarks.plan import Settings
from benchmarks.replay_steps import ALPHA, BATCH, steps
from benchmarks.systems.feedline_replay import broker, write
from feedline.protocol.endpoint import Remover

NAME = "timed"
TIMEOUT_S = 20  # It turns a process that failed to start into an error.


@cache
def start_broker() -> None:
    stack = ExitStack()
    stack.enter_context(broker())
    atexit.register(stack.close)


@contextmanager
def reached(how: str) -> Iterator[None]:
    start_broker()
    os.environ["FEEDLINE_SHARED_MEMORY"] = str(int(how != "network"))
    try:
        yield
    finally:
        Remover(NAME, None, TIMEOUT_S).close()


def writer(settings: Settings, call: str, kind: str, how: str, scale: int) -> float:
    """Counted where the rows arrive: in a subscriber's batches, in another process than the writer's."""

    def actor() -> None:
        source, batch = steps(kind), batch_of(kind, scale * BATCH)
        stream = fl.Writer(NAME, writers=1, capacity=scale * HELD_ROWS[kind], durable=how == "durable")
        for _ in range(HELD_ROWS[kind] // BATCH):  # Until the stream is full, it takes new memory.
            stream.push_batch(batch)
        while True:
            if call == "push_batch":
                stream.push_batch(batch)
                continue
            for step in islice(source, scale * EPISODE_ROWS):
                stream.push(step)
            if call != "push":
                getattr(stream, call)()

    with reached(how), in_background(actor), fl.subscribe(NAME, batch_size=BATCH, timeout=TIMEOUT_S) as loader:
        batches = chain.from_iterable(repeat(loader))
        for _ in range(scale * HELD_ROWS[kind] // BATCH):
            next(batches)
        return rate(settings, lambda: len(next(batches)["done"]))


class Table:
    """A full table, with a method for each call that times it."""

    def __init__(self, settings: Settings, replay: Any, kind: str, scale: int) -> None:
        self._settings, self._replay, self._kind, self._rows = settings, replay, kind, scale * BATCH
        self._batch, self._batches_held = batch_of(kind, self._rows), HELD_ROWS[kind] // BATCH
        self._fill()

    def _fill(self) -> None:
        for _ in range(self._batches_held):
            self._replay.push_batch(self._batch)
        self._replay.flush()

    def _some_keys(self) -> np.ndarray:
        return np.random.default_rng(0).choice(len(self._replay), self._rows, replace=False)

    def _rate(self, call: Any) -> float:
        def counted() -> int:
            call()
            return self._rows

        return rate(self._settings, counted, finish=self._replay.flush)

    def push(self) -> float:
        source = steps(self._kind)
        return self._rate(lambda: write(self._replay, islice(source, self._rows)))

    def push_batch(self) -> float:
        return self._rate(lambda: self._replay.push_batch(self._batch))

    def sample(self) -> float:
        return self._rate(lambda: self._replay.sample(self._rows))

    def update(self) -> float:
        keys, priorities = self._some_keys(), np.full(self._rows, 2.0)
        return self._rate(lambda: self._replay.update(keys, priorities))

    def replace(self) -> float:
        keys = self._some_keys()
        return rate(self._settings, lambda: self._replay.replace(keys, self._batch))

    def remove(self) -> float:
        chosen = []

        def refill_and_choose() -> None:
            self._replay.push_batch(self._batch)
            self._replay.flush()
            chosen.append(np.unique(self._replay.sample(self._rows)[1]))
            len(self._replay)  # It waits until the broker has made the draws that go ahead.

        return rate(self._settings, lambda: self._replay.remove(chosen.pop()), before_each=refill_and_choose)

    def pop(self) -> float:
        def empty() -> int:
            return sum(len(self._replay.pop(self._rows)["done"]) for _ in range(self._batches_held))

        return rate(self._settings, empty, before_each=lambda: len(self._replay) or self._fill())


def replay(settings: Settings, call: str, kind: str, how: str, scale: int) -> float:
    options = {"capacity": scale * HELD_ROWS[kind], "alpha": ALPHA, "durable": how == "durable", "timeout": TIMEOUT_S}
    with reached(how), fl.Replay(NAME, **options) as table:
        return getattr(Table(settings, table, kind, scale), call)()


def variable(settings: Settings, call: str, kind: str, how: str, scale: int) -> float:
    """Arrays a second."""
    value = weights(kind, scale * LAYERS)
    with (
        reached(how),
        fl.Variable(NAME, timeout=TIMEOUT_S) as learner,
        fl.Variable(NAME, timeout=TIMEOUT_S) as actor,
    ):

        def publish() -> int:
            learner.set(value)
            return len(value)

        if call == "set":
            return rate(settings, publish)
        publish()
        return rate(settings, lambda: len(actor.get()[1]), before_each=publish if call == "get" else lambda: None)
