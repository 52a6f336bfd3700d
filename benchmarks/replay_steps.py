"""The steps that replay tables are timed on, and the one way to time them."""

import time
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np

from benchmarks.plan import Settings

CAPACITY, ALPHA, BATCH, FILLED = 50_000, 0.6, 256, 10_000
OBSERVATIONS = {"floats": ((4,), np.float32), "frames": ((4, 84, 84), np.uint8)}


def steps(kind: str) -> Iterator[dict[str, Any]]:
    shape, dtype = OBSERVATIONS[kind]
    pool = np.random.default_rng(0).integers(0, 255, (512, *shape)).astype(dtype)
    return ({"obs": obs, "action": np.int64(1), "reward": np.float32(1), "done": False} for obs in cycle(pool))


def fill_rate(fill: Callable[[], object], *, recycled: bool = False) -> float:
    """Rows a second, of CAPACITY. A VM may give free pages back to its host, and then gets each again very slowly.

    So it gets time for that. The pages that it still has are then taken, and are `recycled` or else kept.
    """
    time.sleep(0 if recycled else 4)
    ballast = np.ones(3 * 2**29, np.uint8)
    if recycled:
        del ballast
    start = time.perf_counter()
    fill()
    return CAPACITY / (time.perf_counter() - start)


def rate(do_batch: Callable[[], object], settings: Settings, finish: Callable[[], object] = lambda: None) -> float:
    """Rows a second. `finish` waits for what is still on its way, and is timed too."""
    for seconds in (settings.warm_up_s, settings.seconds):
        rows, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            do_batch()
            rows += BATCH
        finish()
    return rows / (time.perf_counter() - start)
