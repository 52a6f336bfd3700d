"""What every system is given to do, and how it is timed. A `kind` of value is "floats" or "frames"."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.plan import Settings
from benchmarks.replay_steps import BATCH, steps

HELD_ROWS = {"floats": 200 * BATCH, "frames": 20 * BATCH}  # By a table, a stream or a queue.
EPISODE_ROWS = 32  # Between flushes, or in an epoch.
LAYERS, LAYER_FLOATS = 10, {"floats": 1000, "frames": 250_000}
FORK = multiprocessing.get_context("fork")


def stacked(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def batch_of(kind: str, rows: int) -> dict[str, np.ndarray]:
    return stacked(list(islice(steps(kind), rows)))


def weights(kind: str, layers: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {f"layer {number}": rng.random(LAYER_FLOATS[kind], np.float32) for number in range(layers)}


@contextmanager
def in_background(actor: Callable[[], object]) -> Iterator[None]:
    process = FORK.Process(target=actor)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def rate(
    settings: Settings,
    call: Callable[[], int],
    *,
    before_each: Callable[[], object] = lambda: None,
    finish: Callable[[], object] = lambda: None,
) -> float:
    """Rows a second, which `call` counts. `finish` waits for what is on its way and is timed; `before_each` isn't."""
    before_each()
    call()
    for seconds in (settings.warm_up_s, settings.seconds):
        rows, untimed_s, start = 0, 0.0, time.perf_counter()
        while (now := time.perf_counter()) - start < seconds:
            before_each()
            untimed_s += time.perf_counter() - now
            rows += call()
        finish()
    return rows / (time.perf_counter() - start - untimed_s)
