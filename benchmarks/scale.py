"""Drives one real broker with light stand-ins for many workers and ranks, and measures its CPU time and memory."""

import heapq
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import count, product
from pathlib import Path

import click
import numpy as np
import psutil

from benchmarks.timing import free_port
from feedline.consumer.window import Window
from feedline.protocol import messages as m
from feedline.protocol.address import Address
from feedline.protocol.cut import Cut
from feedline.protocol.keys import create_key, random_id, read_key
from feedline.protocol.limits import GIB
from feedline.protocol.link import ControlClient, Loop
from feedline.protocol.memory import allow_many_descriptors
from feedline.protocol.order import MARK_BYTES, NO_PARAMS, Cursor, Extent, Order, Phase
from feedline.protocol.session import Caller
from feedline.protocol.stream import StreamInfo
from feedline.protocol.table import Form, Table

BATCH, ROW_BYTES, STEP_S, EPOCH_ROWS = 64, 150_528, 0.1, 10**12
STREAMS = {
    "indexed": StreamInfo("train", Order((Phase(1, 1),), plain=True, length=EPOCH_ROWS, limit=EPOCH_ROWS)),
    "generators": StreamInfo("train", Order((Phase(tasks=1024, parallel=64),))),  # None of them ends.
}
SPARE_CAPACITY = 1.25  # Of the workers, over what the jobs read.


class Clock:
    """Calls back at set times, from a loop that is woken every few milliseconds."""

    def __init__(self):
        self._due, self._ties = [], count()

    def at(self, when, callback):
        heapq.heappush(self._due, (when, next(self._ties), callback))

    def run(self):
        while self._due and self._due[0][0] <= time.monotonic():
            heapq.heappop(self._due)[2]()


class Host:
    """Answers each lease when its workers would have finished it. It makes no rows."""

    decode = m.Decoder(m.ProducerWelcome | m.Lease | m.Drop)

    def __init__(self, clock, stream, workers, row_s):
        self.outbox, self._clock, self._row_s = [], clock, row_s
        self._hello = m.ProducerHello(random_id(), "host", workers, 4 * GIB, [stream])
        self._free_at, self._plain = [0.0] * workers, stream.order.plain
        self._lane_free_at = {}  # A generator is on one worker, so its leases follow each other.

    def greet(self):
        self.outbox.append(self._hello)

    def handle(self, message):
        if isinstance(message, m.ProducerWelcome):
            self.outbox.append(m.Serving("", 1))
        elif isinstance(message, m.Lease):
            seconds = message.rows * self._row_s
            lane_free_at = 0.0 if self._plain else self._lane_free_at.get(message.lane, 0.0)
            done_at = max(time.monotonic(), heapq.heappop(self._free_at), lane_free_at) + seconds
            self._lane_free_at[message.lane] = done_at
            heapq.heappush(self._free_at, done_at)
            place = m.Place(self._hello.holder, 0, message.rows * ROW_BYTES, message.id)
            marks = b"" if self._plain else bytes(MARK_BYTES * (message.rows + 1))
            chunk = m.Chunk(message.lane, Extent(message.start, message.start + message.rows, marks=marks), place)
            self._clock.at(done_at, lambda: self.outbox.append(m.Made(message.id, message.stream, chunk, seconds)))


class Job:
    """Ranks that step together. Rank 0 plans as a loader does, and the others want what it wants."""

    def __init__(self, clock, number, ranks):
        hellos = [m.ReaderHello(random_id(), "rank", "train", f"job {number}", rank, ranks) for rank in range(ranks)]
        self._clock, self._window, self.steps = clock, Window(hellos[0]), 0
        self._start = Cursor(epoch=number), Cut(BATCH, ranks), NO_PARAMS  # So that no two jobs share rows.
        self.ranks = [Rank(hello, None if hello.rank else self) for hello in hellos]
        self._news = False
        clock.at(time.monotonic() + STEP_S * (number * 0.618 % 1), self._step)

    def handle(self, message):
        self._window.handle(message)
        if isinstance(message, m.ReaderWelcome):
            self._window.seek(*self._start)
        if not self._news:
            self._news = True
            self._clock.at(0, self._work)

    def _work(self):
        window, self._news = self._window, False
        while pieces := window.pieces():
            for piece in pieces:
                rows = piece.chunk.extent.stop - piece.chunk.extent.start
                window.fetched(piece, piece.copy_from(Table(Form("array"), [np.empty(rows, bool)], rows)))
        window.tell()
        for rank in self.ranks:
            rank.outbox += [message for message in window.outbox if isinstance(message, m.Want)]
        window.outbox.clear()
        if window.error:
            raise window.error

    def _step(self):
        block = next((block for block in self._window.ready if not block.used), None)
        self._clock.at(time.monotonic() + (STEP_S if block else STEP_S / 10) - 0.003, self._step)
        if block:
            block.begun, block.handed, self.steps = True, block.handed + 1, self.steps + 1
            block.used = block.handed == block.steps
            self._work()


class Rank:
    def __init__(self, hello, leads):
        self.outbox, self._hello = [], hello
        self.decode, self.handle = (Window.decode, leads.handle) if leads else (len, id)  # Others only take their mail.

    def greet(self):
        self.outbox.append(self._hello)


def measure(stream, hosts, workers, jobs, ranks, seconds):
    """Steps a second for each rank, the broker's share of a core, and its memory in bytes."""
    allow_many_descriptors()
    with tempfile.TemporaryDirectory() as folder, closing(Loop()) as loop:
        key_file, address = Path(folder, "key"), Address("127.0.0.1", free_port())
        create_key(key_file)
        command = [sys.executable, "-m", "feedline", "broker", "--bind", str(address), "--state", f"{folder}/state"]
        environment = {**os.environ, "FEEDLINE_KEY_FILE": str(key_file)}
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as broker:
            try:
                while not any(open.laddr.port == address.port for open in psutil.Process(broker.pid).net_connections()):
                    time.sleep(0.05)
                clock, row_s = Clock(), hosts * workers * STEP_S / (jobs * ranks * BATCH * SPARE_CAPACITY)
                fleet = [Job(clock, number, ranks) for number in range(jobs)]
                machines = [Host(clock, stream, workers, row_s) for _ in range(hosts)]
                machines += [rank for job in fleet for rank in job.ranks]
                peers = [connect(loop, address, read_key(key_file), machine) for machine in machines]
                process, marks = psutil.Process(broker.pid), []

                def mark():
                    marks.append((time.monotonic(), sum(process.cpu_times()[:2]), sum(job.steps for job in fleet)))

                def after_round():
                    time.sleep(0.005)
                    clock.run()
                    for caller, link in peers:
                        for frame in caller.frames(loop.now):
                            link.send(frame)
                    loop.wake()

                clock.at(time.monotonic() + seconds, mark)
                clock.at(time.monotonic() + 2 * seconds, lambda: (mark(), loop.stop()))
                loop.after_round.append(after_round)
                loop.run()
                elapsed, cpu_s, steps = (after - before for before, after in zip(*marks))
                return steps / jobs / elapsed, cpu_s / elapsed, process.memory_info().rss
            finally:
                broker.terminate()


def connect(loop, address, key, machine):
    def on_readable():
        for frames in link.received():
            caller.receive(frames[-1].bytes, loop.now)

    caller, link = Caller(machine, random_id, loop.now), ControlClient(loop, address, key, on_readable)
    return caller, link


@click.command()
@click.option(
    "--seconds", type=click.FloatRange(min=1), default=8.0, show_default=True, help="Of warm-up, and measured."
)
@click.option("--jobs", "sizes", type=click.IntRange(1, 64), multiple=True, default=(2, 4, 8, 16), show_default=True)
@click.option("--stream", "kinds", type=click.Choice(list(STREAMS)), multiple=True, help="Both by default.")
def main(seconds, sizes, kinds):
    """Each job has 32 ranks that want 10 steps a second, and brings 4 hosts of 16 workers. No two jobs share rows."""
    click.echo(
        "| Stream | Workers | Ranks | Steps/s for each rank | Broker's share of a core | µs a rank's step | MiB |"
    )
    click.echo("|---" * 7 + "|")
    for kind, jobs in product(kinds or STREAMS, sizes):
        rate, share, memory = measure(STREAMS[kind], 4 * jobs, 16, jobs, 32, seconds)
        each_us = 1e6 * share / (rate * jobs * 32) if rate else float("inf")
        figures = f"{rate:.1f} | {share:.2f} | {each_us:.0f} | {memory / 2**20:.0f}"
        click.echo(f"| {kind} | {64 * jobs} | {32 * jobs} | {figures} |")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.scale")
