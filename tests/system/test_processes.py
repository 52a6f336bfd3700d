"""Errors in user code, signals, open files, and processes that must not be left behind."""

import asyncio
import os
import signal
import threading
import zipfile

import numpy as np
import pytest
from cluster import wait_until, wait_until_gone

import feedline as fl


class NeedsThree(Exception):
    def __init__(self, a, b, c):
        super().__init__(f"{a} {b} {c}")


class HoldsALock(Exception):
    def __init__(self):
        self.lock = threading.Lock()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


def fails_at_50(error, *arguments):
    def step(row):
        if row == 50:
            raise error(*arguments)
        return row

    return step


class EndsEarly:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return list(range(50))[index]


ROWS = fl.indexed(range(100))
FAILING = {
    "NeedsThree": ROWS.map(fails_at_50(NeedsThree, 1, 2, 3)),
    "HoldsALock": ROWS.map(fails_at_50(HoldsALock)),
    "Unprintable": ROWS.map(fails_at_50(Unprintable)),
    "StopIteration": ROWS.map(fails_at_50(StopIteration)),
    "IndexError": fl.indexed(EndsEarly()),
}


def test_any_exception_reaches_every_rank_at_one_step_with_its_type_and_origin(cluster):
    cluster.produce(**FAILING)
    for name, pipeline in FAILING.items():
        loaders = [cluster.subscribe(name, batch_size=8, rank=rank, world_size=2) for rank in (0, 1)]
        for loader in (*loaders, fl.load(pipeline, workers=0, batch_size=16)):
            with pytest.raises(fl.RemoteError, match=name) as caught:
                list(loader)
            assert "50" in caught.value.origin and name in caught.value.traceback.splitlines()[-1]
            assert (loader.epoch, loader.step) == (0, 3)


def test_a_traceback_from_load_has_the_file_and_the_line():
    with fl.load(FAILING["NeedsThree"], workers=1) as loader, pytest.raises(fl.RemoteError) as caught:
        list(loader)
    assert __file__ in caught.value.traceback and "raise error(*arguments)" in caught.value.traceback


def test_an_error_that_looks_like_the_end_is_an_error_in_async_for_and_after_filter(cluster):
    async def read(loader):
        return [batch async for batch in loader]

    pipeline = ROWS.filter(fails_at_50(StopIteration)).batch(8)
    cluster.produce(train=pipeline)
    for attempt in (lambda: list(pipeline), lambda: asyncio.run(read(cluster.subscribe("train")))):
        with pytest.raises(fl.RemoteError, match="StopIteration") as caught:
            attempt()
        assert "50" in caught.value.origin


def test_a_leaf_that_is_no_data_and_rows_that_do_not_stack_are_named(cluster):
    cluster.produce(
        files=ROWS.map(lambda row: {"file": open(os.devnull) if row == 50 else row}).batch(8),  # noqa: SIM115
        ragged=ROWS.map(lambda row: {"tokens": np.zeros(3 + (row == 50))}).batch(8),
    )
    with pytest.raises(fl.FeedlineError, match=r"(?s)file.*TextIOWrapper.*row 50"):
        list(cluster.subscribe("files"))
    with pytest.raises(fl.ShapeError, match=r"row 50.*tokens.*\(4,\).*\(3,\).*pad=0"):
        list(cluster.subscribe("ragged"))


OPENED_ONCE = """
import zipfile
import numpy as np
import feedline as fl

class Rows:
    def __init__(self):
        self.plain, self.zip, self.npz = open("rows.bin", "rb", 0), zipfile.ZipFile("rows.zip"), np.load("rows.npz")

    def __len__(self):
        return 300

    def __getitem__(self, row):
        self.plain.seek(8 * row)
        zipped, array = self.zip.read(str(row)), self.npz[f"arr_{row}"]
        return np.array([int.from_bytes(self.plain.read(8), "little"), int(zipped), array[-1]])

train = fl.indexed(Rows()).shuffle(seed=1).batch(10)
"""


@pytest.mark.parametrize("through", ["produce", "load"])
def test_workers_do_not_share_the_offset_of_a_file_opened_once(processes, through):
    folder = processes.folder
    np.arange(300, dtype="<i8").tofile(folder / "rows.bin")
    np.savez(folder / "rows.npz", *(np.full(2000, row) for row in range(300)))
    with zipfile.ZipFile(folder / "rows.zip", "w") as archive:
        for row in range(300):
            archive.writestr(str(row), f"{row:>3000}")
    (folder / "opened.py").write_text(OPENED_ONCE)
    if through == "produce":
        processes.start_broker()
        processes.produce("opened.py:train", workers=8)
    trainer = processes.python(f"""
        import numpy as np, feedline as fl
        from opened import train
        loader = {"fl.subscribe('train')" if through == "produce" else "fl.load(train, workers=8)"}
        rows = np.concatenate(list(loader.steps(150)))
        assert np.array_equal(rows, np.concatenate(list(fl.load(train, workers=0).steps(150))))
        assert np.array_equal(np.sort(rows, 0), np.arange(300).repeat(15).reshape(-1, 3))
    """)
    assert trainer.wait() == 0


STUCK = """
import ctypes, pathlib
import feedline as fl

def stuck(row):
    pathlib.Path("stuck").touch()
    ctypes.PyDLL(None).sleep(600)  # Keeps the GIL.

train = fl.indexed(range(100)).map(stuck).batch(2)
"""


@pytest.mark.parametrize("parent", ["supervisor", "trainer"])
def test_no_process_outlives_a_killed_parent(processes, parent):
    (processes.folder / "stuck.py").write_text(STUCK)
    if parent == "supervisor":
        processes.start_broker()
        victim = processes.produce("stuck.py:train", workers=2)
        processes.python("import feedline as fl; list(fl.subscribe('train'))")
    else:
        victim = processes.python("import feedline as fl, stuck; list(fl.load(stuck.train, workers=2))")
    wait_until((processes.folder / "stuck").exists)
    children = victim.descendants()
    assert len(children) >= 3
    victim.kill()
    wait_until_gone(children)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_serve_stops_cleanly_even_with_a_stuck_worker(processes, number):
    (processes.folder / "stuck.py").write_text(STUCK)
    daemon = processes.run("serve", "stuck.py:train", "--bind", "127.0.0.1:0", "--workers", 2)
    processes.address = daemon.wait_for_log(r"listening on (\S+)")[1]
    trainer = processes.python("import feedline as fl; list(fl.subscribe('train'))")
    wait_until((processes.folder / "stuck").exists)
    children = daemon.descendants()
    os.killpg(daemon.pid, number)
    assert daemon.process.wait(10) == 0
    assert "Traceback" not in daemon.log and daemon.log.endswith("stopped\n")
    wait_until_gone(children)
    os.killpg(trainer.pid, signal.SIGINT)
    assert trainer.process.wait(10) == -signal.SIGINT and trainer.log.count("Traceback") == 1


def test_a_trainer_that_catches_ctrl_c_saves_and_goes_on_and_a_second_ends_it(processes):
    trainer = processes.python("""
        import os, time, feedline as fl

        def gated(row):
            while row >= 20 and not os.path.exists("open") or fl.context().epoch >= 50:
                time.sleep(0.01)
            return row

        loader, rows = fl.load(fl.indexed(range(40)).map(gated).batch(1), workers=1), []
        try:
            for batch in loader:
                rows += batch.tolist()
                print("has", len(rows))
        except KeyboardInterrupt:
            print("saved", loader.state_dict()["samples"] == len(rows))
            open("open", "w").close()
        print("whole", rows + [batch.item() for batch in loader] == list(range(40)))
        loader.set_epoch(50)
        list(loader)
    """)
    trainer.wait_for_log("has waited")
    children = trainer.descendants()
    os.killpg(trainer.pid, signal.SIGINT)
    trainer.wait_for_log("(?s)saved True.*whole True")
    os.killpg(trainer.pid, signal.SIGINT)
    assert trainer.process.wait(10) == -signal.SIGINT and trainer.log.count("Traceback") == 1
    wait_until_gone(children)


def test_four_loads_at_once_do_not_mix_and_leave_nothing(processes):
    trainer = processes.python("""
        import psutil, threading, numpy as np, feedline as fl
        from concurrent.futures import ThreadPoolExecutor

        def read(number):
            with fl.load(fl.arrays(np.full(100, number)).batch(7), workers=1) as loader:
                return np.concatenate(list(loader)).tolist() == [number] * 100

        me = psutil.Process()
        assert read(9)
        before = me.num_fds()
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(read, range(4)))
        assert (me.num_fds(), me.children(), threading.active_count()) == (before, [], 1)
    """)
    assert trainer.wait() == 0


def test_everything_killed_starts_again_on_the_same_port(cluster):
    pipeline = fl.arrays(np.arange(10)).batch(10)
    for _ in range(2):
        producer = cluster.produce(train=pipeline)
        assert next(iter(cluster.subscribe("train"))).tolist() == list(range(10))
        producer.kill()
        cluster.broker.kill()
        cluster.start_broker()
