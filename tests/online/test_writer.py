import json
import signal
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cluster import PATIENCE_S, wait_until

import feedline as fl
from feedline.protocol.values import canonical


def writer(name="rows", **options):
    return fl.Writer(name, **{"timeout": PATIENCE_S, **options})


def rows_of(batches):
    return [batch.tolist() for batch in batches]


def push_epoch(into, rows):
    into.push_batch(np.array(rows, np.int64))
    into.end_epoch()


def test_rows_arrive_as_they_were_when_pushed_and_the_stream_then_finishes(broker, way):
    buffer = np.zeros((200, 300), np.float32)
    with writer(writers=1) as into:
        for number in range(10):
            buffer[:] = number
            into.push({"frame": buffer, "name": f"row {number}", "tokens": [7] * (number % 3 + 1)})
        into.end_epoch()
        assert (into.epoch, into.pushed) == (1, 10)
    loader = broker.subscribe("rows", batch_size=4, collate_fn=list)
    batches = list(loader)
    assert list(map(len, batches)) == [4, 4, 2]
    for number, row in enumerate(row for batch in batches for row in batch):
        assert (row["frame"] == number).all()
        assert (row["name"], row["tokens"]) == (f"row {number}", [7] * (number % 3 + 1))
    for _ in range(2):
        with pytest.raises(fl.Finished):
            next(iter(loader))
    assert (loader.stats()["network_bytes"] > 0) == (way == "network")
    with pytest.raises(fl.Finished, match="feedline remove"):
        writer(writers=1)


def test_a_row_leaves_by_itself_and_a_full_step_waits_for_no_later_row(broker):
    ranks = [broker.subscribe("rows", batch_size=1, rank=rank, world_size=2).steps() for rank in range(2)]
    with writer() as into:
        for step in range(3):
            into.push(2 * step)
            into.push(2 * step + 1)
            assert [next(rank).tolist() for rank in ranks] == [[2 * step], [2 * step + 1]]


def test_an_epoch_ends_when_every_index_has_ended_it_and_a_dead_one_is_waited_for_by_name(broker):
    first, second = writer(writers=2), writer(writers=2, index=1)
    push_epoch(first, [0, 1])
    push_epoch(first, [10])
    first.close()
    with pytest.raises(KeyError), second:
        second.push(2)
        raise KeyError
    impatient = iter(broker.subscribe("rows", batch_size=10, timeout=0.8))
    with pytest.raises(fl.Timeout, match=r"writer 1 \(of 2\) to push rows or to end epoch 0"):
        next(impatient)
    with writer(writers=2, index=1) as again:
        assert again.epoch == 0
        push_epoch(again, [3])
        again.push(11)
    loader = broker.subscribe("rows", batch_size=10)
    assert [rows_of(loader), rows_of(loader)] == [[[0, 1, 2, 3]], [[10, 11]]]
    with pytest.raises(fl.Finished):
        list(loader)


def test_ranks_share_a_tail_with_declared_writers_and_carry_it_over_without(broker):
    with writer("declared", writers=1) as declared, writer("open") as undeclared:
        for into in (declared, undeclared):
            push_epoch(into, range(7))
            push_epoch(into, range(7, 12))
    ranks = [broker.subscribe("declared", batch_size=2, rank=rank, world_size=3) for rank in range(3)]
    assert list(map(rows_of, ranks)) == [[[0, 1], [4]], [[2], [5]], [[3], [6]]]

    ranks = [broker.subscribe("open", batch_size=2, rank=rank, world_size=3) for rank in range(3)]
    assert list(map(rows_of, ranks)) == [[[0, 1]], [[2, 3]], [[4, 5]]]
    state = json.loads(json.dumps(ranks[0].state_dict()))
    assert all(rank.state_dict() == state for rank in ranks)
    assert list(map(rows_of, ranks)) == [[[6, 7]], [[8, 9]], [[10, 11]]]
    assert ranks[0].stats()["rows_carried_over"] == 1
    alone = broker.subscribe("open", batch_size=4)
    alone.load_state_dict(state)
    assert (alone.epoch, rows_of(alone)) == (1, [[6, 7, 8, 9], [10, 11]])


def test_a_break_goes_on_to_the_next_epoch_and_current_joins_where_others_are(broker):
    with writer() as into:
        into.push_batch(np.arange(6))
        loader = broker.subscribe("rows", batch_size=1)
        for batch in loader:
            if batch[0] == 2:
                break
        wait_until(lambda: broker.status()["readers"][0]["row"] == 3)
        late = broker.subscribe("rows", batch_size=1, start="current")
        assert late.epoch == 0
        into.end_epoch()
        push_epoch(into, [6, 7])
    assert (rows_of(loader), rows_of(late)) == ([[6], [7]], [[3], [4], [5]])


def test_a_full_stream_blocks_its_writer_and_names_the_job_until_that_reads(broker):
    loader = broker.subscribe("rows", job="slow", batch_size=2)
    into = writer(capacity=8, timeout=0.8)
    into.push_batch(np.arange(2))
    assert rows_of(loader.steps(1)) == [[0, 1]]
    state = loader.state_dict()
    with pytest.raises(fl.Timeout, match="job slow to read on"):
        for row in range(2, 100):
            into.push(row)
    assert 10 <= into.pushed <= 14
    with ThreadPoolExecutor() as pool, writer(capacity=8) as patient:
        read = pool.submit(lambda: np.concatenate(list(loader)).tolist())
        wait_until(lambda: broker.status()["stored"][0]["pushed"] == into.pushed)
        for row in range(into.pushed, 300):
            patient.push(row)
        patient.end_epoch()
        assert read.result() == list(range(2, 300))
    resumed = broker.subscribe("rows", batch_size=2)
    resumed.load_state_dict(state)
    with pytest.raises(fl.DataLost, match="no longer has row 2 of epoch 0"):
        next(iter(resumed))
    assert np.concatenate(list(broker.subscribe("rows", batch_size=2))).tolist()[-6:] == list(range(294, 300))


def test_a_step_larger_than_the_stream_goes_through(broker):
    with ThreadPoolExecutor() as pool, writer(capacity=4) as into:
        read = pool.submit(lambda: rows_of(broker.subscribe("rows", batch_size=30)))
        push_epoch(into, range(50))
        assert read.result() == [list(range(30)), list(range(30, 50))]


@pytest.mark.soak
def test_no_writer_waits_for_ever_on_a_dead_job(broker):
    code = "import feedline as fl; l = fl.subscribe('rows', job='doomed'); next(l.steps()); print(flush=True); input()"
    with writer(capacity=8) as into, ThreadPoolExecutor() as pool:
        into.push(0)
        with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as doomed:
            doomed.stdout.readline()
            doomed.send_signal(signal.SIGKILL)
        loader = broker.subscribe("rows")
        read = pool.submit(list, loader)
        push_epoch(into, range(1, 100))
        assert read.result() == list(range(100))


def test_with_drop_rows_are_kept_until_some_job_has_read_them(broker):
    into = writer(capacity=8, on_full="drop", timeout=0.8)
    with pytest.raises(fl.Timeout, match="a job, since none is subscribed, to read on"):
        for row in range(100):
            into.push(row)
    loader = broker.subscribe("rows", job="only", batch_size=2)
    assert rows_of(loader.steps(3)) == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(fl.Timeout, match="job only to read on"):
        for row in range(into.pushed, 100):
            into.push(row)
    assert np.concatenate(list(loader.steps(4))).tolist() == list(range(6, 14))
    assert loader.stats()["rows_dropped"] == 0
    into.close()


def test_with_drop_a_job_that_lags_loses_the_same_counted_steps_on_every_rank_across_a_restart(broker):
    ranks = [broker.subscribe("rows", job="slow", batch_size=3, rank=rank, world_size=2) for rank in range(2)]
    idle, fast = broker.subscribe("rows", batch_size=10), broker.subscribe("rows", batch_size=10)
    with writer(capacity=40, on_full="drop") as into, ThreadPoolExecutor() as pool:
        into.push_batch(np.arange(36))
        read = [rows_of(ranks[0].steps(6)), rows_of(ranks[1].steps(1))]
        idle.state_dict()  # It has joined, and is slow to begin.
        leading = pool.submit(rows_of, fast)
        push_epoch(into, range(36, 1000))
        assert len(leading.result()) == 100
    alone = np.concatenate(list(idle)).tolist()
    assert alone == list(range(idle.stats()["rows_dropped"], 1000)) and alone[0] > 900
    broker.broker.kill()
    broker.start_broker()
    for got, rank in zip(read, ranks):
        got += rows_of(rank)
    rows = [row for step in zip(*read, strict=True) for batch in step for row in batch]
    assert rows == sorted(set(rows))
    assert rows[:36] + rows[-30:] == [*range(36), *range(970, 1000)]
    assert ranks[0].stats()["rows_dropped"] == ranks[1].stats()["rows_dropped"] == 1000 - len(rows) > 800


@pytest.mark.parametrize("rows", [3, 100], ids=["closing", "pushing"])
def test_a_with_block_that_times_out_does_not_wait_a_second_time(broker, rows, caplog):
    with pytest.raises(fl.Timeout, match="none is subscribed") as caught, writer(capacity=2, timeout=0.8) as into:
        for row in range(rows):
            into.push(row)
    with pytest.raises(fl.UsageError, match="closed"):
        into.flush()
    (warning,) = [record for record in caplog.records if caught.value in record.args]  # And no later Timeout.
    assert "writes that the broker hasn't confirmed" in warning.message


@pytest.mark.parametrize("declared", [True, False])
def test_on_policy_training_on_two_ranks_does_not_deadlock(broker, declared):
    """Actors push nothing more until they have the weights that the last step makes."""
    settings = {"writers": 2} if declared else {}

    def act(index):
        with writer(index=index, capacity=16, **settings) as into, fl.Variable("policy", timeout=PATIENCE_S) as policy:
            for version in range(1, 6):
                policy.get(at_least=version)
                into.push_batch(np.full(13 if declared else 12, version))
                if declared:
                    into.end_epoch()

    ranks = [broker.subscribe("rows", job="ppo", batch_size=3, rank=rank, world_size=2) for rank in range(2)]
    with ThreadPoolExecutor() as pool, fl.Variable("policy") as policy:
        actors = [pool.submit(act, index) for index in range(2)]
        for version in range(1, 6):
            assert policy.set(np.ones(3)) == version
            steps = list(zip(*(rank if declared else rank.steps(4) for rank in ranks), strict=True))
            assert np.concatenate([batch for step in steps for batch in step]).tolist() == [version] * (
                24 + 2 * declared
            )
        for actor in actors:
            actor.result()


def test_bad_use_is_refused_in_the_caller(broker):
    with writer(max_bytes=2**16) as into:
        with pytest.raises(fl.ShapeError, match=r"field \['file'\]"):
            into.push({"file": sys.stdin})
        with pytest.raises(fl.UsageError, match="max_bytes"):
            into.push(np.zeros(2**16))
        with pytest.raises(fl.Mismatch, match="max_bytes=65536"):
            writer()
        with pytest.raises(fl.FeedlineError, match="is a stream, not a table"):
            fl.Replay("rows", capacity=4)
        push_epoch(into, [1])
    with pytest.raises(fl.UsageError, match="closed"):
        into.push(1)
    loader = broker.subscribe("rows")
    assert list(loader) == [1]
    with pytest.raises(fl.UsageError, match="Variable"):
        loader.set_params(size=1)
    producer = broker.produce(rows=fl.arrays(np.arange(3)), wait=False)
    assert producer.wait() == 1 and "writers push a stream" in producer.log


def test_rows_that_are_left_unflushed_at_exit_arrive(broker):
    subprocess.run([sys.executable, "-c", "import feedline as fl; w = fl.Writer('rows'); w.push(5)"], check=True)
    assert list(broker.subscribe("rows").steps(1)) == [5]


@pytest.mark.parametrize("sample", [(np.zeros(2), np.ones(2)), {"x": np.arange(2)}, {"x": 1}])
def test_a_list_of_samples_is_refused_and_not_transposed(broker, sample):
    with writer() as into, fl.Replay("table", capacity=9, timeout=PATIENCE_S) as table:
        for endpoint in (into, table):
            with pytest.raises(fl.UsageError, match="rows or fields"):
                endpoint.push_batch([sample] * 2)
        table.push(sample)
        with pytest.raises(fl.FeedlineError, match=r"rows or fields|in the table it is a dict"):
            table.push_batch([sample] * 2)
        table.flush()
        assert (into.pushed, len(table)) == (0, 1)


Pair = namedtuple("Pair", "left right")
ALMOST_ALIKE = [
    *(1, True, 1.0, 2**63, np.int64(1), np.int32(1), np.float64(0.5), None, "1"),
    *(np.datetime64(1, unit) for unit in ("s", "ms")),
    *(np.ones(shape, dtype) for shape in (1, 2, (1, 2)) for dtype in ("f4", "f8")),
    np.array([1.5, 2.5], object),
    *([1.0, 2.0], (1.0, 2.0), (1.0, 2.0, 3.0), Pair(1.0, 2.0), {0: 1.0, 1: 2.0}, {0: 1.0}, {0: 1.0, 2: 2.0}),
]


def test_a_row_keeps_its_types_and_shapes_whatever_was_pushed_before_it(broker):
    loader = broker.subscribe("rows").steps()
    for first in ALMOST_ALIKE:
        rows = [{"value": value} for other in ALMOST_ALIKE for value in (first, first, other)]
        for start in range(0, len(rows), 9):  # A writer stops looking for likeness after a few changes.
            with writer(durable=False) as into:
                for row in rows[start : start + 9]:
                    into.push(row)
        assert [repr(next(loader)) for _ in rows] == [repr(canonical(row)) for row in rows]


def test_small_batches_that_travel_together_keep_their_order_and_what_they_held(broker):
    buffer, expected = np.zeros((7, 3), np.int32), []
    with writer(writers=1, capacity=4000) as into:
        for number in range(600):
            buffer[:] = number
            rows = buffer[: number % 8, : 2 if number % 200 == 199 else 3]
            into.push_batch((rows, np.arange(len(rows))))
            expected += [(row, at) for at, row in enumerate(rows.tolist())]
            if number % 50 == 0:
                into.push((buffer[0], np.int64(-1)))
                expected.append(([number] * 3, -1))
        with pytest.raises(fl.ShapeError, match="same number of rows"):
            into.push_batch((buffer, np.arange(1)))
    assert into.pushed == len(expected)
    assert [(row.tolist(), at) for row, at in broker.subscribe("rows")] == expected
