"""Reading a shard's next blocks on another thread."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline.producer.formats import ahead as module
from feedline.producer.formats.ahead import ahead


@pytest.fixture
def threads(monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        monkeypatch.setattr(module, "_threads", lambda: pool)
        yield pool


def test_blocks_keep_their_order_and_an_error_comes_after_them(threads):
    def blocks():
        yield from range(5000)
        raise OSError("damaged")

    seen = []
    with pytest.raises(OSError, match="damaged"):
        seen.extend(ahead(blocks()))
    assert seen == list(range(5000))


def test_only_two_blocks_are_read_ahead_and_a_reader_that_is_left_is_closed(threads):
    made, third, closed = [], threading.Event(), threading.Event()

    def blocks():
        try:
            for number in range(100):
                made.append(number)
                if number == 2:
                    third.set()
                yield number
        finally:
            closed.set()

    reader = ahead(blocks())
    assert next(reader) == 0 and third.wait(30)
    threads.shutdown()
    assert made == [0, 1, 2] and next(reader) == 1
    del reader
    assert closed.wait(30)


@pytest.mark.parametrize(("setting", "started"), [("1", 0), ("2", 1)])
def test_threads_start_only_with_a_core_to_spare_and_end_with_the_last_shard(monkeypatch, setting, started):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(module, "usable_cores", lambda: 2)
    monkeypatch.setattr(module, "_pools", WeakValueDictionary())
    before, reader = set(threading.enumerate()), ahead(iter(range(9)))
    next(reader)
    new = set(threading.enumerate()) - before
    assert len(new) == started and list(reader) == list(range(1, 9))
    for thread in new:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_script_may_end_in_the_middle_of_a_stream(tmp_path, kind):
    pq.write_table(pa.table({"n": range(400_000)}), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text(f'{{"s": "{"x" * 1000}"}}\n' * 6000)
    script = f"import feedline as fl; rows = iter(fl.read_{kind}({str(tmp_path)!r}, stream=True)); next(rows)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (0, "")
