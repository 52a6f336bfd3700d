"""Replay's and Variable's work by Reverb. Run as a script, it is the process that serves the tables."""

import subprocess
import sys
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import reverb
import tensorflow as tf

from benchmarks.online.work import HELD_ROWS, LAYERS, rate, weights
from benchmarks.plan import Settings
from benchmarks.replay_steps import ALPHA, BATCH, steps
from benchmarks.systems.reverb_replay import write
from benchmarks.timing import free_port

NAME = "steps"
QUEUES = {f"queue of {kind}": rows for kind, rows in HELD_ROWS.items()}
USES = (*HELD_ROWS, *QUEUES, "variable")


def table_for(use: str) -> Any:
    if use in QUEUES:
        return reverb.Table.queue(NAME, QUEUES[use])
    sampler = reverb.selectors.Uniform() if use == "variable" else reverb.selectors.Prioritized(ALPHA)
    return reverb.Table(NAME, sampler, reverb.selectors.Fifo(), HELD_ROWS.get(use, 1), reverb.rate_limiters.MinSize(1))


@cache
def ports() -> dict[str, int]:
    """One process serves all the calls, since it takes seconds to start."""
    chosen = {use: free_port() for use in USES}
    subprocess.Popen([sys.executable, "-m", __name__, *map(str, chosen.values())])  # The runner ends it.
    return chosen


def emptied(use: str) -> Any:
    client = reverb.Client(f"127.0.0.1:{ports()[use]}")
    client.server_info()
    client.reset(NAME)
    return client


def batches_of(client: Any, kind: str) -> Any:
    first = {name: np.asarray(value) for name, value in next(steps(kind)).items()}
    signature = {name: tf.as_dtype(value.dtype) for name, value in first.items()}
    shapes = {name: tf.TensorShape(value.shape) for name, value in first.items()}
    rows = reverb.TrajectoryDataset(client.server_address, NAME, signature, shapes, 3 * BATCH)
    return rows.batch(BATCH).prefetch(2).as_numpy_iterator()


def replay(settings: Settings, call: str, kind: str) -> float:
    client, source = emptied(f"queue of {kind}" if call == "pop" else kind), steps(kind)
    batches_held = HELD_ROWS[kind] // BATCH
    with client.trajectory_writer(num_keep_alive_refs=1) as writer:

        def push() -> int:
            write(writer, islice(source, BATCH))
            return BATCH

        def fill(batches: int) -> None:
            for _ in range(batches):
                push()
            writer.flush()

        def some_keys() -> list[int]:
            return list({int(row.info.key) for row in client.sample(NAME, BATCH, emit_timesteps=False)})

        def mutate(**change: Any) -> int:
            client.mutate_priorities(NAME, **change)
            return sum(map(len, change.values()))

        if call == "pop":
            return pop(settings, client, kind, lambda: fill(batches_held))
        fill(batches_held)
        if call == "push":
            return rate(settings, push, finish=writer.flush)
        if call == "sample":
            batches = batches_of(client, kind)
            return rate(settings, lambda: len(next(batches).info.key))
        if call == "update":
            updates = dict.fromkeys(some_keys(), 2.0)
            return rate(settings, lambda: mutate(updates=updates))
        chosen: list[list[int]] = []
        return rate(
            settings, lambda: mutate(deletes=chosen.pop()), before_each=lambda: (fill(1), chosen.append(some_keys()))
        )


def pop(settings: Settings, client: Any, kind: str, fill: Any) -> float:
    """What the data set fetches ahead while the queue is being filled isn't timed, which favours Reverb."""
    count = HELD_ROWS[kind] // BATCH
    batches = batches_of(client, kind)
    return rate(settings, lambda: sum(len(batch.info.key) for batch in islice(batches, count)), before_each=fill)


def variable(settings: Settings, call: str, kind: str) -> float:
    """A table of one item, as TF-Agents keeps a policy's weights. Each read sends the value, changed or not."""
    client, value = emptied("variable"), weights(kind, LAYERS)

    def publish() -> int:
        client.insert(value, {NAME: 1.0})
        return len(value)

    def read() -> int:
        return len(next(client.sample(NAME, emit_timesteps=False)).data)

    if call == "set":
        return rate(settings, publish)
    publish()
    return rate(settings, read, before_each=publish if call == "get" else lambda: None)


if __name__ == "__main__":
    servers = [reverb.Server([table_for(use)], int(port)) for use, port in zip(USES, sys.argv[1:])]
    servers[0].wait()
