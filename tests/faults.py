"""Processes of a real cluster that can be killed, frozen and started again, and pipelines that show any slip."""

import json
import os
import random
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest
from cluster import Daemon, wait_until
from trainer import read_journal

import feedline as fl

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def augment(number):
    return np.array([number, fl.context().rng.integers(2**40), random.getrandbits(40)])


def read_shard(shard):
    yield from range(1000 * shard, 1000 * shard + 37 * shard)


def indexed_rows(rows=1500):
    return fl.indexed(range(rows)).shuffle(seed=1).map(augment).batch(16)


def generated_rows():
    shards = fl.sharded(read_shard, 10, parallel=3, interleave=2).shuffle(seed=2, buffer=30)
    return shards.filter(lambda number: number % 7).map(augment).batch(16)


def oracle(pipeline, steps, **options):
    with fl.load(pipeline, workers=0, **options) as loader:
        return [batch.tolist() for batch in loader.steps(steps)]


def take(loader, steps):
    return [batch.tolist() for batch in loader.steps(steps)]


def descendants(pid, depth):
    """A producer's zygote is at depth 1, and its workers at depth 2."""
    found = [pid]
    for _ in range(depth):
        parents, found = found, []
        for parent in parents:
            with suppress(psutil.Error):
                found += [child.pid for child in psutil.Process(parent).children()]
    return found


def whole_host(producer):
    return [pid for depth in range(3) for pid in descendants(producer.pid, depth)]


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def frozen(*pids):
    send(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send(pids, signal.SIGCONT)


class Trainer:
    """One rank in a process of its own. `options` are those of `fl.subscribe`."""

    def __init__(self, cluster, stream, job, *, step_s=0.02, env=None, prefix=(), **options):
        self._env, self._prefix, self._options = env, prefix, options
        self.journal = cluster.folder / f"{job}-{options.get('rank', 0)}.journal"
        self.journal.touch()
        self.job = job
        subscription = {"stream": stream, "job": job, "broker": cluster.address, "prefetch": 4, **options}
        self._arguments = [self.journal, step_s, json.dumps(subscription)]
        self.start()

    def start(self):
        script = Path(__file__).with_name("trainer.py")
        command = [*self._prefix, sys.executable, script, *map(str, self._arguments)]
        self.daemon = Daemon(command, self.journal.with_suffix(".log"), env={**os.environ, **(self._env or {})})

    @property
    def steps(self):
        return self.journal.read_bytes().count(b"\n")

    def journalled(self):
        return read_journal(self.journal)

    def wait_for_step(self, step):
        def reached():
            assert self.daemon.process.poll() is None, self.daemon.log
            return self.steps >= step

        wait_until(reached, f"step {step} in {self.journal}")

    def assert_equals_the_oracle(self, pipeline):
        batches = [step["batch"] for step in self.journalled()]
        assert batches
        assert batches == oracle(pipeline, len(batches), **self._options)


@pytest.fixture
def train(cluster):
    """Starts trainers, and ends them after the test."""
    trainers = []

    def start(*arguments, **options):
        trainers.append(Trainer(cluster, *arguments, **options))
        return trainers[-1]

    yield start
    for trainer in trainers:
        trainer.daemon.kill()
        print(f"--- {trainer.journal.name}: {trainer.steps} steps\n{trainer.daemon.log[-2000:]}")


def all_advance(trainers, steps):
    for trainer, goal in [(trainer, trainer.steps + steps) for trainer in trainers]:
        trainer.wait_for_step(goal)
