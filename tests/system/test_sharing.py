"""When producers are the limit, groups of jobs share them by weight."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults import take

import feedline as fl

ROWS = fl.indexed(range(100_000))


def slowly(row):
    time.sleep(0.001)
    return row


def state_at(epoch, steps):
    with fl.load(ROWS.map(int).batch(10), workers=0, start=epoch) as loader:
        take(loader, steps)
        return loader.state_dict()


def steps_side_by_side(loaders, steps):
    """How far each has come when the first has taken `steps`, after a start that doesn't count."""
    counts, done = [0] * len(loaders), threading.Event()

    def read(number):
        for _ in loaders[number].steps():
            counts[number] += 1
            if done.is_set():
                return

    with ThreadPoolExecutor(len(loaders) - 1) as pool:
        others = [pool.submit(read, number) for number in range(1, len(loaders))]
        try:
            take(loaders[0], 60)
            before = list(counts)
            take(loaders[0], steps)
            return [now - then for now, then in zip(counts, before)][1:]
        finally:
            done.set()
            for other in others:
                other.result()


def test_jobs_that_read_together_count_as_one(cluster):
    cluster.produce(train=ROWS.map(slowly).batch(10))
    alone, group = cluster.subscribe("train", start=50), [cluster.subscribe("train") for _ in range(3)]
    assert steps_side_by_side([alone, *group], 150) == pytest.approx([150] * 3, rel=0.3)


def test_a_job_a_little_behind_another_gets_twice_the_share(cluster):
    cluster.produce(train=ROWS.map(slowly).batch(10))
    leader, follower = cluster.subscribe("train"), cluster.subscribe("train")
    leader.load_state_dict(state_at(0, 2000))
    assert steps_side_by_side([leader, follower], 100) == pytest.approx([200], rel=0.3)
