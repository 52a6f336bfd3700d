import os
import random
from itertools import count, islice

import numpy as np
import pytest
from cluster import PATIENCE_S

import feedline as fl


def episodes():
    for _ in range(50):
        yield {"id": random.getrandbits(62), "noise": np.random.rand(), "pid": os.getpid()}


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


def test_every_worker_runs_it_every_job_gets_it_and_ranks_split_it(broker, way):
    pipeline = fl.live(episodes).filter(lambda row: row["id"] % 2).shuffle(buffer=8).batch(16)
    broker.produce(sim=pipeline, workers=2)
    broker.produce(sim=pipeline)
    whole = broker.subscribe("sim", batch_size=32).steps()
    ranks = [broker.subscribe("sim", job="two", rank=rank, world_size=2).steps() for rank in range(2)]
    steps = [(next(whole), *map(next, ranks)) for _ in range(100)]
    alone, split = ids(step[0] for step in steps), ids(batch for step in steps for batch in step[1:])
    assert len(set(alone)) == len(set(split)) == 3200 and all(row % 2 for row in alone)
    assert split[:3000] == alone[alone.index(split[0]) :][:3000]
    assert len({row for step in steps for row in step[0]["noise"].tolist()}) == 3200
    assert len({pid for step in steps for pid in step[0]["pid"].tolist()}) == 3


def test_a_variable_steers_it_and_set_params_is_refused(broker, monkeypatch):
    level = fl.Variable("level", timeout=PATIENCE_S)
    level.set(1)

    def simulate():
        while True:
            yield level.get()[1]

    monkeypatch.delenv("FEEDLINE_BROKER")
    broker.produce(sim=fl.live(simulate).batch(4))
    loader = broker.subscribe("sim")
    assert next(iter(loader)).tolist() == [1] * 4
    level.set(2)
    assert any((batch == 2).all() for batch in loader.steps(100))
    with pytest.raises(fl.UsageError, match="Variable"):
        loader.set_params(level=3)


def test_an_error_reaches_every_rank_at_one_step_and_the_stream_goes_on(broker, tmp_path):
    def fails_once():
        yield from range(21)
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise KeyError("the simulator broke")

    broker.produce(sim=fl.live(fails_once).batch(2))
    ranks = [broker.subscribe("sim", job="two", rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        with pytest.raises(fl.RemoteError, match="the simulator broke") as caught:
            list(rank)
        assert (rank.step, caught.value.origin[:18]) == (5, "sample 21 of run 0")
        assert "fails_once" in caught.value.traceback
    assert [next(rank.steps()).tolist() for rank in ranks] == [[2, 3], [4, 5]]


def test_it_outlives_its_producers_and_its_broker_and_a_break_loses_nothing(broker):
    pipeline = fl.live(lambda: ({"id": (os.getpid() << 32) + row} for row in count())).batch(8)
    first, loader = broker.produce(sim=pipeline), broker.subscribe("sim")
    seen = ids(islice(loader, 5)) + ids(islice(loader, 5))
    assert np.diff(seen).tolist() == [1] * 79
    broker.produce(sim=pipeline)
    first.kill()
    seen += ids(loader.steps(3000))
    broker.broker.kill()
    broker.start_broker()
    seen += ids(loader.steps(20_000))
    state = loader.state_dict()
    loader.close()
    resumed = broker.subscribe("sim")
    resumed.load_state_dict(state)
    seen += ids(resumed.steps(10))
    assert len(set(seen)) == len(seen) == 8 * resumed.step


def test_a_lagging_job_loses_rows_and_holds_up_no_other(broker):
    broker.produce("--memory", "4MiB", sim=fl.live(lambda: (np.full(1000, row) for row in count())).batch(8))
    slow, fast = broker.subscribe("sim"), broker.subscribe("sim")
    first = next(slow.steps())[0, 0]
    assert (np.diff([batch[0, 0] for batch in fast.steps(500)]) == 8).all()
    last = list(slow.steps(50))[-1][0, 0]
    assert slow.stats()["rows_dropped"] == last - first - 8 * 50 > 0


@pytest.mark.parametrize("workers", [0, 1])
def test_load_and_plain_iteration_run_it(workers):
    pipeline = fl.live(lambda: range(3)).map(lambda row: 2 * row).take(5).batch(2)
    assert [batch.tolist() for batch in pipeline] == [[0, 2], [4, 0], [2]]
    with fl.load(pipeline, workers=workers, timeout=PATIENCE_S) as loader:
        assert [list(map(len, loader)) for _ in range(2)] == [[2, 2, 1]] * 2
    with pytest.raises(fl.RemoteError, match="without yielding"):
        next(iter(fl.live(list)))
    with pytest.raises(fl.UsageError, match="never ends"):
        next(iter(fl.concat(fl.live(episodes), fl.arrays(np.arange(3)))))


def test_a_generator_that_keeps_crashing_is_an_error():
    loader = fl.load(fl.live(lambda: iter(lambda: os._exit(3), None)), workers=1, timeout=PATIENCE_S)
    with loader, pytest.raises(fl.RemoteError, match="exited with code 3"):
        next(iter(loader))
