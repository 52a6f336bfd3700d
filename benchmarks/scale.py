"""Drives one real broker with light stand-ins for many workers and ranks, and measures its CPU time and memory."""

import heapq
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import click
import psutil

from benchmarks.timing import free_port
from feedline.consumer.window import Window
from feedline.protocol import messages as m
from feedline.protocol.address import Address
from feedline.protocol.keys import create_key, random_id, read_key
from feedline.protocol.limits import GIB, WANTS_IN_A_WINDOW
from feedline.protocol.link import ControlClient, Loop
from feedline.protocol.memory import allow_many_descriptors
from feedline.protocol.order import NO_PARAMS, Cursor, Extent, LaneId, Order, Phase
from feedline.protocol.session import Caller
from feedline.protocol.stream import StreamInfo

BATCH, ROW_BYTES, STEP_S, EPOCH_ROWS = 64, 150_528, 0.1, 10**12
STREAM = StreamInfo("train", Order((Phase(1, 1),), plain=True, length=EPOCH_ROWS, limit=EPOCH_ROWS))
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

    def __init__(self, clock, workers, row_s):
        self.outbox, self._clock, self._row_s = [], clock, row_s
        self._hello = m.ProducerHello(random_id(), "host", workers, 4 * GIB, [STREAM])
        self._free_at = [0.0] * workers

    def greet(self):
        self.outbox.append(self._hello)

    def handle(self, message):
        if isinstance(message, m.ProducerWelcome):
            self.outbox.append(m.Serving("", 1))
        elif isinstance(message, m.Lease):
            seconds = message.rows * self._row_s
            done_at = max(time.monotonic(), heapq.heappop(self._free_at)) + seconds
            heapq.heappush(self._free_at, done_at)
            place = m.Place(self._hello.holder, 0, message.rows * ROW_BYTES, message.id)
            chunk = m.Chunk(message.lane, Extent(message.start, message.start + message.rows), place)
            self._clock.at(done_at, lambda: self.outbox.append(m.Made(message.id, STREAM.name, chunk, seconds)))


class Job:
    """Ranks that step together, once rank 0 has been offered the rows. Each job is in an epoch of its own."""

    def __init__(self, clock, number, ranks):
        self._clock, self._lane, self._step_rows = clock, LaneId(0, number, 0), ranks * BATCH
        self.ranks = [Rank(self, number, rank, ranks) for rank in range(ranks)]
        self.steps = self._row = self._known = 0
        self._offered, self._ahead, self._told = {}, None, None
        clock.at(time.monotonic() + STEP_S * (number * 0.618 % 1), self._step)

    def handle(self, message):
        if isinstance(message, m.Offer):
            self._offered[message.chunk.extent.start] = message.chunk.extent.stop
            while self._known in self._offered:
                self._known = self._offered.pop(self._known)
        elif isinstance(message, m.Advice):
            self._ahead, self._told = message.ahead, None

    def _step(self):
        ready = self._known >= self._row + self._step_rows
        self._clock.at(time.monotonic() + (STEP_S if ready else STEP_S / 10) - 0.003, self._step)
        self._row, self.steps = self._row + ready * self._step_rows, self.steps + ready
        need = None if ready else (self._lane, self._known)
        if self._ahead is None:
            return
        # As a loader does: when it has read a part of its window, or waits for another row.
        if (
            not self._told
            or need != self._told.need
            or self._row - self._told.cursor.row > self._ahead / WANTS_IN_A_WINDOW
        ):
            ranges = [(self._lane, self._row, self._row + 3 * self._step_rows + self._ahead)]
            self._told = m.Want(Cursor(self._lane.epoch, NO_PARAMS, self._row), ranges, need, NO_PARAMS)
            for rank in self.ranks:
                rank.outbox.append(self._told)


class Rank:
    def __init__(self, job, number, rank, ranks):
        self.outbox, self.handle = [], job.handle if rank == 0 else id
        self.decode = Window.decode if rank == 0 else len  # The others only take their mail.
        self._hello = m.ReaderHello(random_id(), "rank", STREAM.name, f"job {number}", rank, ranks)

    def greet(self):
        self.outbox.append(self._hello)


def measure(hosts, workers, jobs, ranks, seconds):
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
                machines = [*(Host(clock, workers, row_s) for _ in range(hosts)), *(r for j in fleet for r in j.ranks)]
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
def main(seconds, sizes):
    """Each job has 32 ranks that want 10 steps a second, and brings 4 hosts of 16 workers. No two jobs share rows."""
    click.echo("| Workers | Ranks | Steps/s for each rank | Broker's share of a core | µs a rank's step | MiB |")
    click.echo("|---" * 6 + "|")
    for jobs in sizes:
        rate, share, memory = measure(4 * jobs, 16, jobs, 32, seconds)
        each_us = 1e6 * share / (rate * jobs * 32) if rate else float("inf")
        click.echo(f"| {64 * jobs} | {32 * jobs} | {rate:.1f} | {share:.2f} | {each_us:.0f} | {memory / 2**20:.0f} |")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.scale")
