"""Ranks that a launcher started: through a broker, and sharing what is behind `fl.load`."""

import os
import sys

import numpy as np
import pytest
from cluster import wait_until, wait_until_gone

import feedline as fl

NUMBERS = fl.arrays(np.arange(8)).batch(2)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="ranks share a cluster only on Linux")


def launcher(rank, size=2):
    return {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "MASTER_PORT": str(os.getpid())}


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank):
        for name, value in launcher(rank).items():
            monkeypatch.setenv(name, value)

    return become


def read(batches):
    return [batch.tolist() for batch in batches]


def test_two_readers_of_one_rank_get_the_same_rows(cluster):
    cluster.produce(train=NUMBERS)
    readers = [cluster.subscribe("train", job="a", rank=rank, world_size=2) for rank in (0, 1, 1)]
    assert list(map(read, readers)) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]], [[2, 3], [6, 7]]]


def test_a_detected_rank_that_reads_alone_waits_and_says_for_whom(cluster, as_rank):
    cluster.produce(train=NUMBERS)
    as_rank(0)
    assert len(read(cluster.subscribe("train", world_size=1))) == 4
    first = cluster.subscribe("train", timeout=1.5)
    assert read(first.steps(2)) == [[0, 1], [4, 5]]
    with pytest.raises(fl.Timeout, match=r"rank 1 to begin epoch 0.*world_size=1"):
        read(first)
    as_rank(1)
    assert read(cluster.subscribe("train")) == [[2, 3], [6, 7]]
    assert (read(first), first.epoch) == ([], 1)


def test_a_rank_that_has_begun_is_not_waited_for_after_it_goes_back_or_leaves(cluster, as_rank):
    cluster.produce(train=NUMBERS)
    loaders = []
    for rank in (0, 1):
        as_rank(rank)
        loaders.append(cluster.subscribe("train", start=5, timeout=10))
        read(loaders[rank].steps(1))
    fast, slow = loaders
    read(fast)
    fast.set_epoch(0)
    read(fast.steps(1))
    fast.close()
    cluster.broker.kill()
    cluster.start_broker()
    wait_until(lambda: cluster.status()["readers"], "the slow rank to come back")
    assert read(slow) == [[6, 7]]


def test_one_rank_may_peek_and_ranks_in_different_epochs_are_told(cluster, caplog):
    cluster.produce(train=fl.arrays(np.arange(12)).batch(2))
    first, second = (cluster.subscribe("train", job="a", rank=rank, world_size=2) for rank in (0, 1))
    next(iter(first))
    assert np.concatenate([*map(np.concatenate, zip(first, second, strict=True))]).tolist() == list(range(12))
    read(first)
    read(second.steps(2))
    assert "different epochs" not in caplog.text
    second.set_epoch(2)
    read(first), read(second)
    wait_until(lambda: "have been in different epochs" in caplog.text, "the warning")


RANK_SCRIPT = """
    import json, os, time
    import feedline as fl

    def made(row):
        return row + {offset}

    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.01)

    rank = int(os.environ["RANK"])
    with fl.load(fl.indexed(range(60)).shuffle(seed=3).map(made).batch(4), workers={workers}) as loader:
        print("epoch 0:", json.dumps([row for batch in loader for row in batch.tolist()]))
        wait_for(f"go-{{rank}}")
        if rank:
            loader.set_epoch(9)
            print("epoch 9:", json.dumps([row for batch in loader for row in batch.tolist()]))
        else:
            loader.set_epoch(9)
            list(loader.steps(1))
"""


def rows_of(rank, epoch):
    return list(map(int, rank.wait_for_log(rf"epoch {epoch}: \[(.*)\]")[1].split(",")))


@linux_only
def test_ranks_of_a_host_share_one_cluster_which_outlasts_any_of_them(processes):
    script = RANK_SCRIPT.format(workers=2, offset=0)
    ranks = [processes.python(script, env=launcher(0, 3))]
    workers = wait_until(lambda: len(found := ranks[0].descendants()) == 4 and found, "a supervisor, zygote, workers")
    ranks += [processes.python(script, env=launcher(rank, 3)) for rank in (1, 2)]
    assert sorted(row for rank in ranks for row in rows_of(rank, 0)) == list(range(60))
    assert [len(rank.descendants()) for rank in ranks] == [4, 0, 0]
    (processes.folder / "go-0").touch()
    assert ranks[0].wait() == 0
    wait_until_gone(workers)
    for rank in (1, 2):
        (processes.folder / f"go-{rank}").touch()
    oracle = fl.indexed(range(60)).shuffle(seed=3).batch(4)
    for rank in (1, 2):
        expected = fl.load(oracle, workers=0, rank=rank, world_size=3, start=9)
        assert rows_of(ranks[rank], 9) == np.concatenate(list(expected)).tolist()
        assert ranks[rank].wait() == 0


@linux_only
def test_ranks_whose_pipelines_differ_get_their_own_rows_and_a_warning(processes):
    ranks = [processes.python(RANK_SCRIPT.format(workers=1, offset=100 * rank), env=launcher(rank)) for rank in (0, 1)]
    assert [{row // 100 for row in rows_of(rank, 0)} for rank in ranks] == [{0}, {1}]
    assert sum("can't share workers" in rank.log for rank in ranks) == 1


@linux_only
@pytest.mark.parametrize("workers", [0, 1])
def test_validating_on_rank_0_alone_with_load_never_scores_a_fraction(as_rank, workers):
    def waits_for_rank_1():
        try:
            for batch in loader:
                seen.append(batch.tolist())
        except fl.Timeout as timeout:
            return "rank 1 to begin epoch 0" in str(timeout)
        raise AssertionError("the epoch ended")

    as_rank(0)
    seen = []
    with fl.load(NUMBERS, workers=workers, timeout=0.2) as loader:
        wait_until(waits_for_rank_1)
    assert seen == [[0, 1], [4, 5]]


@linux_only
def test_a_load_that_one_rank_only_peeks_at_does_not_part_the_ranks(processes):
    script = """
        import os, numpy as np, feedline as fl
        train, val = fl.arrays(np.arange(8)).batch(2), fl.arrays(np.arange(8) + 100).batch(2)
        if os.environ["RANK"] == "0":
            next(iter(fl.load(train, workers=0)))
        loader = fl.load(train, workers=0)
        print([batch.tolist() for _ in range(2) for each in (loader, fl.load(val, workers=0)) for batch in each])
    """
    ranks = [processes.python(script, env=launcher(rank)) for rank in (0, 1)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert ranks[1].log == f"{[[2, 3], [6, 7], [102, 103], [106, 107]] * 2}\n"


@linux_only
def test_a_pipeline_that_cannot_be_sent_is_an_error_on_every_rank(processes):
    script = """
        import socket, feedline as fl
        sock = socket.socket()
        list(fl.load(fl.indexed(range(8)).map(lambda row: sock and row).batch(2), workers=1))
    """
    for rank in [processes.python(script, env=launcher(rank)) for rank in (0, 1)]:
        assert rank.wait() == 1 and "can't be sent to worker processes" in rank.log
