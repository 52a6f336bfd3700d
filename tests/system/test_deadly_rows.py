"""Samples that crash or hang their worker."""

import ctypes
import os
import time

import pytest
from cluster import wait_until
from faults import generated_rows, indexed_rows, oracle, take

import feedline as fl

DEATHS = {
    "abort": (os.abort, "SIGABRT"),
    "exit": (lambda: os._exit(0), "exited with code 0"),
    "segfault": (lambda: ctypes.string_at(0), "SIGSEGV"),
    "hang": (lambda: time.sleep(1000), "--sample-timeout"),
}
SOURCES = {
    "indexed": (fl.indexed(range(200)), "70"),
    "generated": (fl.sharded(lambda shard: iter(range(200)), ["part-3"]), "part-3"),
}


def deadly(source, die):
    def deadly_step(row):
        if row == 70:
            die()
        return row

    return source.map(deadly_step).batch(5)


def test_a_row_that_always_kills_is_an_error_at_its_step_and_other_streams_go_on(cluster):
    cases = {f"{how}_{kind}": (how, kind) for how in DEATHS for kind in SOURCES}
    streams = {name: deadly(SOURCES[kind][0], DEATHS[how][0]) for name, (how, kind) in cases.items()}
    cluster.produce("--sample-timeout", 0.7, workers=2, healthy=indexed_rows(), **streams)
    healthy, its_batches = cluster.subscribe("healthy"), []
    for name, (how, kind) in cases.items():
        with cluster.subscribe(name) as loader, pytest.raises(fl.RemoteError, match=DEATHS[how][1]) as caught:
            rows = []
            for batch in loader:
                rows += batch.tolist()
        assert rows == list(range(70)), name
        assert SOURCES[kind][1] in caught.value.origin, name
        assert "deadly_step" in caught.value.traceback or how == "exit", name  # _exit leaves no time for a stack.
        its_batches += take(healthy, 30)
    assert its_batches == oracle(indexed_rows(), len(its_batches))


def test_every_rank_gets_the_error_at_the_same_step(cluster):
    cluster.produce(train=deadly(SOURCES["indexed"][0], os.abort))
    for rank in range(3):
        with cluster.subscribe("train", rank=rank, world_size=3) as loader:
            assert len(take(loader, 4)) == 4
            with pytest.raises(fl.RemoteError, match="SIGABRT"):
                take(loader, 1)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_row_that_kills_or_hangs_once_costs_only_a_pause(cluster, tmp_path, kind):
    def once(how):
        def die():
            if not (tmp_path / how).exists():
                (tmp_path / how).touch()
                DEATHS[how][0]()

        return deadly(SOURCES[kind][0], die)

    cluster.produce("--sample-timeout", 0.7, abort=once("abort"), hang=once("hang"))
    for how in ("abort", "hang"):
        assert [row for batch in cluster.subscribe(how) for row in batch.tolist()] == list(range(200))
        assert (tmp_path / how).exists()


def test_slow_samples_are_timed_one_by_one(cluster):
    """A chunk, a filter's search or a shuffle's filling may take longer than the timeout."""

    def slowly(shard):
        for row in range(12):
            time.sleep(0.1)
            yield row

    pipeline = fl.sharded(slowly, 1).filter(lambda row: row == 11).batch(1)
    producer = cluster.produce("--sample-timeout", 0.6, train=pipeline)
    assert take(cluster.subscribe("train"), 1) == [[11]]
    assert "hung" not in producer.log


@pytest.mark.parametrize("pipeline", [indexed_rows(), generated_rows()], ids=["indexed", "generated"])
def test_other_streams_go_on_while_one_hangs_every_worker(cluster, tmp_path, pipeline):
    def hang(row):
        (tmp_path / "hung").touch()
        time.sleep(1000)

    cluster.produce("--memory", "64KiB", stuck=fl.indexed(range(1000)).map(hang), healthy=pipeline)
    healthy = cluster.subscribe("healthy", prefetch=2, timeout=20)
    before = take(healthy, 1)  # Its generators are now in the worker that will hang.
    with pytest.raises(fl.Timeout):
        take(cluster.subscribe("stuck", timeout=0.5), 1)
    wait_until((tmp_path / "hung").exists)
    assert before + take(healthy, 400) == oracle(pipeline, 401)
