import random
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cluster import PATIENCE_S, wait_until

import feedline as fl
from feedline.broker.online.folder import StateFolder
from feedline.broker.online.kept import Part
from feedline.broker.online.store import file_name
from feedline.protocol.stock import Parcel


def restart(cluster, *options):
    cluster.broker.kill()
    cluster.start_broker(*options)


def log_of(cluster, name):
    (path,) = (cluster.folder / "state").rglob(file_name(name))
    return path


@pytest.mark.parametrize(
    ("kills", "capacity"),
    [(3, 1000), pytest.param(50, None, marks=pytest.mark.soak), pytest.param(50, 1000, marks=pytest.mark.soak)],
)
def test_every_row_of_eight_writers_reaches_two_jobs_once_and_in_order_while_the_broker_is_killed(
    broker, kills, capacity
):
    stop, flushed = threading.Event(), [0] * 8

    def write(index):
        rng = random.Random(index)
        with fl.Writer("rows", writers=8, index=index, capacity=capacity, timeout=PATIENCE_S) as writer:
            while not stop.is_set():
                for _ in range(rng.randrange(30)):
                    writer.push((index, writer.pushed, np.full(rng.choice([1, 1, 1, 10_000]), index, np.uint8)))
                if rng.random() < 0.5:
                    writer.flush()
                    flushed[index] = writer.pushed
            return writer.pushed

    def read(loader, counts):
        for batch in loader:
            for index, number, filler in batch:
                assert number == counts[index] and (filler == index).all()
                counts[index] += 1

    loaders = [broker.subscribe("rows", job=job, batch_size=7, collate_fn=list) for job in "ab"]
    counts, rng = [[0] * 8, [0] * 8], random.Random(0)
    with ThreadPoolExecutor(10) as pool:
        try:
            work = [*map(pool.submit, [read] * 2, loaders, counts), *(pool.submit(write, index) for index in range(8))]
            wait_until(lambda: all(map(sum, counts)))
            for _ in range(kills):
                target = sum(flushed) + rng.randrange(1, 1500)
                wait_until(lambda target=target: sum(flushed) >= target or any(one.done() for one in work))
                restart(broker)
        finally:
            stop.set()
        pushed = [one.result() for one in work[2:]]
        for reading in work[:2]:
            reading.result()
    assert counts == [pushed, pushed]


def records_in(folder, name):
    room = lambda size: Parcel(np.zeros(size, np.uint8))  # noqa: E731
    return [(record.numbers[0], bytes(parcel.memory[8:])) for record, parcel in folder.read(name, room)]


def test_a_tail_cut_at_any_byte_loses_nothing_acknowledged_and_any_other_harm_is_reported(tmp_path):
    folder, name = StateFolder(tmp_path / "state"), file_name("rows")
    records = [(Part("rows", (n,)), Parcel(np.full(64, n, np.uint8))) for n in range(4)]
    expected = [(n, bytes([n]) * 56) for n in range(4)]
    path = folder.path / name
    size = folder.save(name, records[1:2], folder.save(name, records[:1], 0))
    acknowledged = path.read_bytes()
    folder.save(name, records[2:], size)
    dying = acknowledged + path.read_bytes()[size:]  # As it is while the last two records are being written.

    for cut in range(len(dying) + 1):
        path.write_bytes(dying[:cut])
        if cut < size:
            with pytest.raises(fl.DataLost):
                records_in(folder, name)
        else:
            found = records_in(folder, name)
            assert len(found) >= 2 and found == expected[: len(found)]
    for at in range(size):
        path.write_bytes(acknowledged[:at] + bytes([acknowledged[at] ^ 0x10]) + acknowledged[at + 1 :])
        with pytest.raises(fl.DataLost, match="damaged"):
            records_in(folder, name)
    folder.close()


def test_a_damaged_log_is_an_error_for_its_users_until_it_is_removed(broker):
    with fl.Writer("rows") as writer, fl.Variable("policy") as policy:
        writer.push(np.arange(100))
        policy.set(1)
    path = log_of(broker, "rows")
    data = bytearray(path.read_bytes())
    data[-300] ^= 1
    path.write_bytes(data)
    restart(broker)
    for use in (lambda: fl.Writer("rows"), lambda: next(iter(broker.subscribe("rows")))):
        with pytest.raises(fl.DataLost, match=f"{path.name} is damaged.*feedline remove"):
            use()
    assert path.read_bytes() == data
    with fl.Variable("policy") as policy:
        assert policy.get() == (1, 1)
    assert broker.run("remove", "rows", "--broker", broker.address).wait() == 0
    assert not path.exists()
    fl.Writer("rows").close()


def test_remove_ends_a_stream_for_all_who_use_it(broker):
    writer, loader = fl.Writer("rows", timeout=PATIENCE_S), broker.subscribe("rows")
    writer.push(1)
    assert list(loader.steps(1)) == [1]
    assert broker.run("remove", "rows", "--broker", broker.address).wait() == 0
    for use in (lambda: list(loader), lambda: (writer.push(2), writer.flush())):
        with pytest.raises(fl.DataLost, match="removed"):
            use()
    again = broker.run("remove", "rows", "--broker", broker.address)
    assert again.wait() == 1 and "no pushed stream, table or variable 'rows'" in again.log


def test_a_full_disk_is_an_error_and_loses_nothing(broker):
    _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    with fl.Writer("rows", timeout=PATIENCE_S) as writer:
        resource.prlimit(broker.broker.pid, resource.RLIMIT_FSIZE, (20_000, unlimited))
        writer.push(np.arange(10_000))
        with pytest.raises(fl.FeedlineError, match=r"can't save the stream 'rows': File too large"):
            writer.flush()
        with pytest.raises(fl.Timeout):
            next(iter(broker.subscribe("rows", timeout=0.5)))
        resource.prlimit(broker.broker.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        wait_until(lambda: not broker.status()["stored"][0]["trouble"])
    restart(broker)
    np.testing.assert_array_equal(next(iter(broker.subscribe("rows"))), np.arange(10_000))


def test_logs_stay_near_the_size_of_what_they_hold_and_come_back_the_same(broker):
    frames = np.zeros((4, 2**18), np.uint8)
    with (
        fl.Writer("rows", capacity=8) as writer,
        broker.subscribe("rows", batch_size=4) as reader,
        fl.Replay("steps", capacity=10, alpha=1) as replay,
        fl.Variable("policy") as policy,
    ):
        for number in range(50):
            frames[:] = number
            writer.push_batch(frames)
            writer.end_epoch()
            list(reader)
            replay.push_batch(frames, [0, 1, 1, 1])
            replay.remove([4 * number + 1])
            policy.set(frames)
        restart(broker)
        assert all(log_of(broker, name).stat().st_size < 25 * 2**20 for name in ("rows", "steps", "policy"))
        assert (policy.get()[0], policy.get()[1].min(), len(replay)) == (50, 49, 8)
        rows, keys, _ = replay.sample(100)
        assert set(keys.tolist()) == {190, 191, 194, 195, 198, 199} and (rows[:, -1] == keys // 4).all()
    loader = broker.subscribe("rows", batch_size=4)
    assert [(batch.shape, batch.min(), loader.epoch) for batch in loader.steps(2)] == [
        (frames.shape, n, n) for n in (48, 49)
    ]


def test_a_state_folder_has_one_broker_and_a_format(cluster, tmp_path):
    state = tmp_path / "kept"
    restart(cluster, "--state", state)
    second = cluster.run("broker", "--bind", "127.0.0.1:0", "--state", state)
    assert second.wait() == 1 and "another broker is using" in second.log
    cluster.broker.kill()
    (state / "FORMAT").write_text("feedline-state 3\n")
    newer = cluster.run("broker", "--bind", "127.0.0.1:0", "--state", state)
    assert newer.wait() == 1 and "reads 1 to 2" in newer.log


def test_a_state_folder_of_format_1_opens_whole_and_can_be_added_to(broker, tmp_path):
    state = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "kept")
    restart(broker, "--state", state)
    with fl.Replay("steps") as replay, fl.Variable("policy") as policy:
        assert (policy.get()[0], policy.get()[1]["w"].tolist(), replay.pop(3).tolist()) == (7, [0, 1, 2], [2, 4, 5])
    loader = broker.subscribe("rows", batch_size=4)
    assert [(batch.tolist(), loader.epoch) for batch in loader.steps(2)] == [([4, 5, 6, 7], 1), ([8, 9, 10, 11], 2)]
    with fl.Writer("rows", capacity=8, on_full="drop") as writer:
        writer.end_epoch()
    restart(broker, "--state", state)
    stored = {entry["name"]: entry for entry in wait_until(lambda: broker.status()["stored"])}
    assert (stored["rows"]["rows"], stored["rows"]["epoch"], stored["steps"]["rows"]) == (8, 4, 0)
    assert (state / "FORMAT").read_text() == "feedline-state 2\n"
