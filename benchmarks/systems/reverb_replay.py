"""Reverb: a table in a server process, with a trajectory writer, or a prefetching data set and mutate_priorities."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import reverb

from benchmarks.plan import Settings
from benchmarks.replay_steps import ALPHA, BATCH, CAPACITY, FILLED, fill_rate, rate, steps
from benchmarks.timing import free_port


@contextmanager
def served() -> Iterator[Any]:
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", __name__, str(port)]) as server:
        try:
            client = reverb.Client(f"127.0.0.1:{port}")
            client.server_info()
            yield client
        finally:
            server.kill()


def write(writer: Any, some: Iterator[dict[str, Any]]) -> None:
    for step in some:
        writer.append(step)
        writer.create_item("steps", 1.0, {name: column[-1] for name, column in writer.history.items()})
    writer.flush(BATCH // 2)


def write_a_tableful(writer: Any, source: Iterator[dict[str, Any]]) -> None:
    for start in range(0, CAPACITY, BATCH):
        write(writer, islice(source, min(BATCH, CAPACITY - start)))
    writer.flush()


def insert(settings: Settings, kind: str) -> float:
    source = steps(kind)
    with served() as client, client.trajectory_writer(num_keep_alive_refs=1) as writer:
        write_a_tableful(writer, source)
        return rate(lambda: write(writer, islice(source, BATCH)), settings, writer.flush)


def fill(settings: Settings, kind: str) -> float:
    source = steps(kind)
    with served() as client, client.trajectory_writer(num_keep_alive_refs=1) as writer:
        return fill_rate(lambda: write_a_tableful(writer, source))


def sample(settings: Settings, kind: str) -> float:
    import tensorflow as tf

    first = {name: np.asarray(value) for name, value in next(steps(kind)).items()}
    with served() as client:
        with client.trajectory_writer(num_keep_alive_refs=1) as writer:
            write(writer, islice(steps(kind), FILLED))
        rows = reverb.TrajectoryDataset(
            client.server_address,
            "steps",
            dtypes={name: tf.as_dtype(value.dtype) for name, value in first.items()},
            shapes={name: tf.TensorShape(value.shape) for name, value in first.items()},
            max_in_flight_samples_per_worker=3 * BATCH,
        )
        batches = rows.batch(BATCH).prefetch(2).as_numpy_iterator()
        return rate(
            lambda: client.mutate_priorities("steps", dict.fromkeys(next(batches).info.key.tolist(), 2.0)), settings
        )


if __name__ == "__main__":
    choices = reverb.selectors.Prioritized(ALPHA), reverb.selectors.Fifo()
    reverb.Server([reverb.Table("steps", *choices, CAPACITY, reverb.rate_limiters.MinSize(1))], int(sys.argv[1])).wait()
