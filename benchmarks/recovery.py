"""How long a trainer pauses after each kind of fault, and what a frozen job costs another.

python -m benchmarks.recovery [--repeats N]
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil

import feedline as fl

ROW_S = 0.001  # Spent asleep, so that four workers stand for four cores.
BATCH_ROWS = 16
WATCH_S = 1.0  # After a fault. The trainer outruns the producers, so it has next to nothing fetched ahead.
READER = (
    "import sys, feedline as fl\nfor _ in fl.subscribe('train', broker=sys.argv[1]).steps(): print(end='.', flush=True)"
)


def make_row(number: int) -> np.ndarray:
    time.sleep(ROW_S)
    return np.full(1024, number, np.int32)


train = fl.indexed(range(10**8)).map(make_row).batch(BATCH_ROWS)


class Bench:
    """A broker, two producers of two workers each, and a trainer that reads as fast as it can, over TCP."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack.enter_context(ExitStack())  # Processes, which outlast the trainer.
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.address = f"127.0.0.1:{spare.getsockname()[1]}"
        self.broker = self.start_broker()
        self.producers = [self._daemon("joined", "produce", f"{__file__}:train", "--workers=2") for _ in range(2)]
        self.arrivals: list[float] = []
        self._stop = threading.Event()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        stack.callback(self._reader.join)
        stack.callback(self._stop.set)
        self.wait_for_steps(100)

    def start(self, *command: str) -> subprocess.Popen[bytes]:
        process = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _daemon(self, ready: str, role: str, *options: str) -> subprocess.Popen[bytes]:
        process = self.start(
            "-m", "feedline", role, "--bind" if role == "broker" else "--broker", self.address, *options
        )
        assert process.stdout
        next(line for line in process.stdout if ready.encode() in line)
        return process

    def start_broker(self) -> subprocess.Popen[bytes]:
        return self._daemon("listening", "broker")

    def _read(self) -> None:
        with fl.subscribe("train", broker=self.address, timeout=30) as loader:
            for step, batch in enumerate(loader.steps()):
                assert batch[0, 0] == step * BATCH_ROWS
                self.arrivals.append(time.monotonic())
                if self._stop.is_set():
                    return

    def wait_for_steps(self, steps: int) -> None:
        goal = len(self.arrivals) + steps
        while len(self.arrivals) < goal:
            assert self._reader.is_alive(), "the trainer gave up"
            time.sleep(0.01)

    def longest_pause(self) -> float:
        """From now until the trainer is under way again."""
        began = time.monotonic()
        time.sleep(WATCH_S)
        self.wait_for_steps(20)
        return float(np.diff([began, *(at for at in self.arrivals if at > began)]).max())

    def steps_per_s(self, seconds: float) -> float:
        before = len(self.arrivals)
        time.sleep(seconds)
        return (len(self.arrivals) - before) / seconds

    def host(self) -> list[psutil.Process]:
        """The first producer's supervisor, zygote and workers."""
        supervisor = psutil.Process(self.producers[0].pid)
        return [supervisor, *supervisor.children(recursive=True)]


@contextmanager
def frozen(processes: list[psutil.Process]) -> Iterator[None]:
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def killed_worker(bench: Bench) -> float:
    bench.host()[-1].kill()
    return bench.longest_pause()


def ended_producer(bench: Bench, number: int) -> float:
    bench.producers[0].send_signal(number)
    return bench.longest_pause()


def silent_host(bench: Bench) -> float:
    with frozen(bench.host()):
        return bench.longest_pause()


def restarted_broker(bench: Bench, away_s: float) -> float:
    bench.broker.kill()
    time.sleep(away_s)
    bench.start_broker()
    return bench.longest_pause()


def frozen_job(bench: Bench) -> float:
    """The speed lost, in percent, over a time that spans the broker's giving up on the other job."""
    alone = bench.steps_per_s(3)
    other = bench.start("-c", READER, bench.address)
    assert other.stdout
    other.stdout.read(len(bench.arrivals) + 50)  # One byte for each step, so it is reading near the first job.
    with frozen([psutil.Process(other.pid)]):
        return 100 * (1 - bench.steps_per_s(4) / alone)


CASES: dict[str, Callable[[Bench], float]] = {
    "killed worker, pause in s": killed_worker,
    "producer gets SIGTERM, pause in s": lambda bench: ended_producer(bench, signal.SIGTERM),
    "producer gets SIGKILL, pause in s": lambda bench: ended_producer(bench, signal.SIGKILL),
    "silent host, pause in s": silent_host,
    "broker back at once, pause in s": lambda bench: restarted_broker(bench, 0),
    "broker back after 4 s, pause in s": lambda bench: restarted_broker(bench, 4),
    "frozen job, % of speed lost": frozen_job,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FEEDLINE_KEY_FILE=str(Path(folder, "key")), FEEDLINE_SHARED_MEMORY="0", XDG_STATE_HOME=folder)
        for name, case in CASES.items():
            figures = []
            for _ in range(repeats):
                with ExitStack() as stack:
                    figures.append(case(Bench(stack)))
            print(f"{name:36}", *(f"{figure:6.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
