"""One fault at a time, each at the moment when it hurts most."""

import os
import signal
import time

import pytest
from cluster import wait_until
from faults import (  # noqa: F401
    all_advance,
    descendants,
    frozen,
    generated_rows,
    indexed_rows,
    oracle,
    send,
    take,
    train,
)

import feedline as fl


def gated(folder, at, rows=400):
    """Row `at` leaves its worker's pid in `waiting`, and isn't made until the file `open` exists."""

    def wait_at_the_gate(row):
        if row == at:
            (folder / f"pid-{os.getpid()}").write_text(str(os.getpid()))
            (folder / f"pid-{os.getpid()}").replace(folder / "waiting")
            while not (folder / "open").exists():
                time.sleep(0.01)
        return row

    return fl.indexed(range(rows)).map(wait_at_the_gate).batch(10)


def worker_at_the_gate(folder):
    wait_until((folder / "waiting").exists, "a worker at the gate")
    return int((folder / "waiting").read_text())


def rows_of(loader):
    return [row for batch in loader for row in batch.tolist()]


def test_a_producer_that_gets_sigterm_hands_its_work_back_without_finishing_it(cluster, tmp_path):
    pipeline = gated(tmp_path, at=50)
    first, loader = cluster.produce(train=pipeline), cluster.subscribe("train")
    before = take(loader, 1)
    worker_at_the_gate(tmp_path)
    cluster.produce(train=pipeline)
    assert first.stop() == 0
    cluster.broker.wait_for_log(rf"producer \S+/{first.pid} left")  # Not "fell silent", which takes a timeout.
    (tmp_path / "open").touch()
    assert before + take(loader, 39) == oracle(pipeline, 40)


@pytest.mark.parametrize("zygote_too", [False, True])
def test_a_frozen_worker_is_replaced(cluster, tmp_path, zygote_too):
    pipeline = gated(tmp_path, at=50)
    producer, loader = cluster.produce(train=pipeline), cluster.subscribe("train", timeout=15)
    before = take(loader, 1)
    with frozen(*descendants(producer.pid, 1) * zygote_too, worker_at_the_gate(tmp_path)):
        (tmp_path / "open").touch()
        assert before + take(loader, 39) == oracle(pipeline, 40)
    assert "was frozen" in producer.log


def test_workers_that_die_together_all_come_back(cluster):
    producer = cluster.produce(train=indexed_rows(), workers=4)
    for _ in range(3):
        wait_until(lambda: len(descendants(producer.pid, 2)) == 4)
        with frozen(producer.pid):  # So that it learns of all the deaths in one round.
            send(descendants(producer.pid, 2), signal.SIGKILL)
            wait_until(lambda: not descendants(producer.pid, 2))
    assert take(cluster.subscribe("train", timeout=15), 100) == oracle(indexed_rows(), 100)


def test_work_from_before_a_brokers_restart_is_never_mistaken_for_new_leases(cluster, tmp_path, way):
    pipeline = gated(tmp_path, at=50)
    producers = [cluster.produce(train=pipeline) for _ in range(2)]
    loader = cluster.subscribe("train", prefetch=2)
    before = take(loader, 1)
    worker_at_the_gate(tmp_path)
    cluster.broker.kill()
    cluster.start_broker()
    wait_until(lambda: len(cluster.status()["producers"]) == 2)
    (tmp_path / "open").touch()
    assert before + take(loader, 39) == oracle(pipeline, 40)

    def both_work():
        assert rows_of(loader) in ([], list(range(400)))
        return [producer["rows_made"] > 0 for producer in cluster.status()["producers"]] == [True] * len(producers)

    wait_until(both_work)


def test_a_rank_that_is_back_under_its_name_is_served_while_the_old_one_is_frozen(cluster, train):  # noqa: F811
    pipeline, ranks = generated_rows(), {"rank": 1, "world_size": 2}
    cluster.produce("--memory", "16KiB", train=pipeline)
    old = train("train", "job", **ranks)
    old.wait_for_step(10)
    with frozen(old.daemon.pid):
        saved = old.journalled()[9]
        new = cluster.subscribe("train", job="job", **ranks)
        new.load_state_dict(saved["state"])
        assert take(new, 60) == oracle(pipeline, 70, **ranks)[10:]


def test_a_frozen_job_holds_no_one_up_and_misses_nothing(cluster, train, way):  # noqa: F811
    pipelines = {"indexed": indexed_rows(), "generated": generated_rows()}
    cluster.produce("--memory", "16KiB", **pipelines)  # Far less than an epoch.
    sleepers = [train(stream, stream, step_s=0.003) for stream in pipelines]
    all_advance(sleepers, 5)
    with frozen(*(sleeper.daemon.pid for sleeper in sleepers)):
        for stream, pipeline in pipelines.items():
            assert take(cluster.subscribe(stream), 200) == oracle(pipeline, 200)
        wait_until(lambda: cluster.broker.log.count("fell silent") >= 2, "the broker to give up on both")
    all_advance(sleepers, 100)
    for sleeper, pipeline in zip(sleepers, pipelines.values()):
        sleeper.assert_equals_the_oracle(pipeline)


@pytest.mark.parametrize("pipeline", [indexed_rows(), generated_rows()], ids=["indexed", "generated"])
def test_paused_and_late_jobs_are_served_again(cluster, pipeline):
    cluster.produce("--memory", "16KiB", train=pipeline)
    paused, expected = cluster.subscribe("train", prefetch=2), oracle(pipeline, 250)
    before = take(paused, 7)
    assert take(cluster.subscribe("train"), 250) == expected
    assert before + take(paused, 243) == expected
    assert take(cluster.subscribe("train"), 250) == expected


def test_a_shard_that_is_made_again_differently_is_an_error_on_both_ranks(cluster):
    def unrepeatable(shard):
        return (row for row in range(10**6) if os.urandom(1)[0] % 2)

    pipeline = fl.sharded(unrepeatable, ["part-7"]).batch(4)
    first = cluster.produce(train=pipeline)
    ranks = [cluster.subscribe("train", job="job", rank=rank, world_size=2, prefetch=2) for rank in range(2)]
    seen = [take(rank, 1) for rank in ranks]
    first.kill()
    cluster.produce(train=pipeline)
    for rank, batches in zip(ranks, seen):
        with pytest.raises(fl.Mismatch, match="part-7"):
            batches.extend(batch.tolist() for batch in rank)
    rows = [row for step in zip(*seen) for batch in step for row in batch]
    assert rows == sorted(set(rows))


def test_loading_is_tried_again_if_it_is_killed_from_outside(cluster, tmp_path):
    (tmp_path / "once.py").write_text(
        "import os, feedline as fl\n"
        "if not os.path.exists('killed'):\n"
        "    open('killed', 'w'), os.kill(os.getpid(), 9)\n"
        "train = fl.indexed(range(4)).batch(4)\n"
    )
    (tmp_path / "always.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    hopeless = cluster.produce("always.py:train", wait=False)
    cluster.produce("once.py:train")
    assert rows_of(cluster.subscribe("train")) == [0, 1, 2, 3]
    assert hopeless.wait() == 1
    assert "loading the pipelines was killed by SIGKILL" in hopeless.log
