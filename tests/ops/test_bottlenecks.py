"""Staged bottlenecks, each of which `status` must name. Steps sleep, so that other load matters little."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from cluster import wait_until
from namespaces import network, require  # noqa: F401

import feedline as fl
from feedline.broker.bottleneck import Appetite, Supply, judge


def decode(row):
    time.sleep(0.002)
    return row


def augment(row):
    time.sleep(0.018)
    return row


SLOW = fl.indexed(range(10**6)).map(decode).map(augment).batch(4)  # 50 rows a second from each worker.


@contextmanager
def training(loader, step_s):
    stop = threading.Event()

    def train():
        for _ in loader.steps():
            if stop.wait(step_s):
                return

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def job_once(cluster, cause, also=lambda job: True):
    seen = []

    def found():
        time.sleep(0.2)
        jobs = cluster.status()["jobs"]
        seen.extend(job["cause"] for job in jobs)
        return next((job for job in jobs if job["cause"] == cause and also(job)), None)

    try:
        return wait_until(found, f"the verdict {cause!r}", 30)
    finally:
        print(seen, cluster.status())


def test_slow_code_is_named_and_the_suggested_workers_end_the_wait(cluster):
    cluster.produce(train=SLOW)
    loader = cluster.subscribe("train", job="hungry")
    with training(loader, 0.03):
        job = job_once(cluster, "producers", lambda job: job["step"] > 40)
        (stream,) = cluster.status()["streams"]
        assert "of their time in `augment`" in job["bottleneck"]
        assert next(iter(stream["steps"])) == "`augment`" and 0.55 < stream["steps"]["`augment`"] <= 1
        assert 2 <= job["more_workers"] <= 3 and stream["workers_wanted"] in (3, 4)
        wait_until(lambda: loader.stats()["cause"] == "producers")
        assert "`augment`" in loader.stats()["bottleneck"]

        cluster.produce(workers=job["more_workers"], train=SLOW)
        job_once(cluster, "trainer", lambda job: job["waiting"] < 0.05)


def test_a_slow_trainer_is_named_with_its_own_place_and_workers_to_spare(cluster):
    cluster.produce(workers=2, train=fl.arrays(np.arange(10**6)).batch(10))
    loader = cluster.subscribe("train")
    with training(loader, 0.05):
        job = job_once(cluster, "trainer")
        assert job["row"] == 10 * job["step"] <= loader.samples and 0 < job["rows_per_s"] <= 205
        assert job["more_workers"] == 0 and job["batches_ready"] > 0
        wait_until(lambda: cluster.status()["streams"][0]["workers_wanted"] == 1)
        assert cluster.status()["streams"][0]["workers"] == 2


def test_too_few_open_shards_are_named_and_opening_more_ends_the_wait(cluster):
    def read(shard):
        return map(augment, range(10**6))

    def opened(parallel):
        return fl.sharded(read, 16, interleave=1, parallel=parallel).batch(4)

    cluster.produce(workers=4, few=opened(1))
    with cluster.subscribe("few") as loader, training(loader, 0.04):
        line = job_once(cluster, "shards")["bottleneck"]
    assert "1 at a time, for 4 workers" in line and "parallel=" in line
    suggested = int(line.partition("about ")[2].split()[0])
    assert 2 <= suggested <= 4

    cluster.produce(workers=suggested, enough=opened(suggested))
    with training(cluster.subscribe("enough"), 0.04):
        job_once(cluster, "trainer")


def test_a_throttled_link_is_named_with_its_rate(network, processes):  # noqa: F811
    require("tc")
    head, trainer = network.add_host(), network.add_host()
    processes.address = f"{head.ip}:7700"
    head.run(
        *["tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "80mbit", "burst", "64kb", "latency", "50ms"]
    )
    with head.entered():
        processes.start_broker()
        processes.produce(
            train=fl.indexed(range(10**6)).map(lambda row: np.full(100_000, row % 256, np.uint8)).batch(8)
        )
    with trainer.entered(), training(processes.subscribe("train"), 0.02):
        assert "MiB/s" in job_once(processes, "network")["bottleneck"]
        assert 4e6 < processes.status()["readers"][0]["network_bytes_per_s"] < 13e6


def test_a_stream_that_nothing_serves_and_a_row_that_hangs_are_named(cluster):
    loader = cluster.subscribe("train", timeout=0.1)

    def verdict():
        try:
            next(iter(loader))
        except fl.Timeout:
            return loader.stats()["bottleneck"]

    wait_until(lambda: "no producer serves" in verdict())
    cluster.produce(train=fl.indexed(range(4)).map(lambda row: time.sleep(100)))
    wait_until(lambda: "to make row 0 of epoch 0" in verdict())


def test_too_little_memory_is_named(cluster):
    pipeline = fl.indexed(range(10**6)).map(augment).map(lambda row: np.zeros(2**20, np.uint8)).batch(1)
    cluster.produce("--memory", "2MiB", workers=4, train=pipeline)
    with training(cluster.subscribe("train"), 0):
        assert "raise --memory" in job_once(cluster, "memory")["bottleneck"]


def test_slow_writers_are_named(cluster):
    with fl.Writer("pushed", durable=False, broker=cluster.address) as writer:
        batches = cluster.subscribe("pushed", batch_size=1).steps()

        def named():
            threading.Timer(0.2, writer.push, [1]).start()
            next(batches)
            return [job["cause"] for job in cluster.status()["jobs"]] == ["writers"]

        wait_until(named)


@pytest.mark.parametrize(
    ("fetching", "supply", "shards", "cause", "words"),
    [
        (0, Supply(4, busy=4, queued=0.5), None, "producers", "6 more workers would do, on other cores"),
        (0, Supply(4, busy=1, busy_elsewhere=3), None, "producers", "about 3 more workers"),
        (0, Supply(4, busy=4), 6, "producers", "2 more workers would help, and after that more open shards"),
        (0, Supply(4, busy=4), 4, "shards", "about 10 would do"),
        (0, Supply(4, busy=1, cramped=True), None, "memory", "--memory"),
        (0.4, Supply(4, busy=1), None, "loader", "75% idle"),
        (0, Supply(4, 600, 100, busy=4), None, "bursts", "workers make enough"),
        (0, Supply(4, busy=1), 64, "bursts", "prefetch="),
    ],
)
def test_the_cure_for_a_job_that_waits_half_the_time(fetching, supply, shards, cause, words):
    verdict = judge(Appetite(100, 0.5, fetching, 0), supply, shards)
    assert verdict.cause == cause and words in verdict.line
