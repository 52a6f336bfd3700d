"""Feedline with its default settings, shuffled."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import feedline as fl
from benchmarks import data
from benchmarks.delay import delayed
from benchmarks.plan import Settings
from benchmarks.timing import free_port, paced, rate, summed_rate


def pipeline(work: str, settings: Settings) -> Any:
    size = data.BATCH_SIZES[work]
    if work == "arrays":
        source = fl.arrays(data.tiny_arrays())
    elif work in ("generators", "padded", "bucketed"):
        source = fl.sharded(data.shard_reader(work), list(range(data.SHARDS)))
    else:
        source = fl.indexed(data.indexed_data(work, settings))
    shuffled = source.shuffle(seed=0)
    if work == "bucketed":
        return shuffled.bucket(len, data.BUCKET_BOUNDARIES, size=size)
    return shuffled.batch(size, pad=0 if work == "padded" else None)


@contextmanager
def served(work: str, settings: Settings, *options: str, port: int | None = None) -> Iterator[str]:
    """Run `feedline serve` with a throwaway key and a stream named "train". Yield its address."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "served.py")
        script.write_text(
            f"from {__name__} import Settings, pipeline\ntrain = pipeline({work!r}, {settings!r})\n", encoding="utf-8"
        )
        os.environ["FEEDLINE_KEY_FILE"] = str(Path(folder, "key"))
        address = f"127.0.0.1:{port or free_port()}"
        feedline = [sys.executable, "-c", "from feedline.cli import main; main()"]
        arguments = ["serve", f"{script}:train", "--bind", address, "--workers", str(data.WORKERS), *options]
        with subprocess.Popen([*feedline, *arguments]) as server:
            try:
                yield address
            finally:
                server.terminate()


@contextmanager
def subscribed(address: str) -> Iterator[Iterator[Any]]:
    # The timeout turns a server that failed to start into an error.
    with fl.subscribe("train", broker=address, job=f"trainer-{os.getpid()}", timeout=20) as loader:
        yield iter(loader.steps())


def load(settings: Settings, work: str) -> float:
    with fl.load(pipeline(work, settings), workers=data.WORKERS) as loader:
        return rate(loader.steps(), paced(work, settings))


def subscribe(settings: Settings, work: str) -> float:
    with served(work, settings) as address, subscribed(address) as batches:
        return rate(batches, paced(work, settings))


def sealed(settings: Settings, work: str) -> float:
    os.environ["FEEDLINE_SHARED_MEMORY"] = "0"
    return subscribe(settings, work)


def far(settings: Settings, work: str) -> float:
    """The trainer is far from both the broker and the producer."""
    os.environ["FEEDLINE_SHARED_MEMORY"] = "0"
    control, rows = free_port(), free_port()
    broker, options = delayed(control), ("--data-port", str(rows), "--advertise", f"127.0.0.1:{delayed(rows)}")
    with served(work, settings, *options, port=control), subscribed(f"127.0.0.1:{broker}") as batches:
        return rate(batches, settings)


def jobs(settings: Settings, work: str, count: int) -> float:
    with served(work, settings) as address:
        return summed_rate(lambda: subscribed(address), count, paced(work, settings))
