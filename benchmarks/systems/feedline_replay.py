"""Feedline's Replay, on a broker of its own. Run as a script, it times a pushed row's way to a waiting trainer."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.plan import Settings
from benchmarks.replay_steps import ALPHA, BATCH, CAPACITY, FILLED, OBSERVATIONS, fill_rate, rate, steps
from benchmarks.timing import free_port

PUSHER = """
import time, feedline as fl
with fl.Writer("times", writers=1, durable={durable}) as writer:
    for _ in range(500):
        time.sleep(0.005)
        writer.push(time.monotonic())
"""


@contextmanager
def broker() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        address = f"127.0.0.1:{free_port()}"
        os.environ.update(FEEDLINE_KEY_FILE=str(Path(folder, "key")), FEEDLINE_BROKER=address)
        with subprocess.Popen(
            [sys.executable, "-m", "feedline", "broker", "--bind", address, "--state", folder]
        ) as server:
            try:
                yield
            finally:
                server.terminate()


@contextmanager
def table(how: str) -> Iterator[Any]:
    os.environ["FEEDLINE_SHARED_MEMORY"] = str(int(how != "network"))
    with broker(), fl.Replay("steps", capacity=CAPACITY, alpha=ALPHA, durable=how == "durable", timeout=20) as replay:
        yield replay


def write(replay: Any, some: Iterator[dict[str, Any]]) -> None:
    for step in some:
        replay.push(step, 1.0)


def insert(settings: Settings, kind: str, how: str) -> float:
    source = steps(kind)
    with table(how) as replay:
        write(replay, islice(source, CAPACITY))
        return rate(lambda: write(replay, islice(source, BATCH)), settings, replay.flush)


def fill(settings: Settings, kind: str, pages: str) -> float:
    source = steps(kind)
    with table("memory") as replay:

        def push_all() -> None:
            write(replay, islice(source, CAPACITY))
            replay.flush()

        return fill_rate(push_all, recycled=pages == "recycled")


def touch(settings: Settings, kind: str) -> float:
    """No table can fill faster than an array of its size."""
    shape, dtype = OBSERVATIONS[kind]
    return fill_rate(lambda: np.ones((CAPACITY, *shape), dtype))


def sample(settings: Settings, kind: str, how: str) -> float:
    priorities = np.full(BATCH, 2.0)
    with table(how) as replay:
        write(replay, islice(steps(kind), FILLED))
        replay.flush()
        return rate(lambda: replay.update(replay.sample(BATCH)[1], priorities), settings, replay.flush)


def latencies_ms(*, durable: bool) -> list[float]:
    pusher = [sys.executable, "-c", PUSHER.format(durable=durable)]
    with broker(), subprocess.Popen(pusher), fl.subscribe("times", timeout=20) as loader:
        return [1000 * (time.monotonic() - pushed_at) for pushed_at in loader]


if __name__ == "__main__":
    for durable in (False, True):
        median, high = np.percentile(latencies_ms(durable=durable), [50, 90])
        print(f"durable={durable}: {median:.2f} ms at the median, {high:.2f} ms at the 90th percentile")
