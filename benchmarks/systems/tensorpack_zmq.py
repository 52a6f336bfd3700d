"""tensorpack's senders and receiver: ZeroMQ over loopback TCP, unencrypted."""

import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator

from benchmarks import data
from benchmarks.delay import delayed
from benchmarks.plan import Settings
from benchmarks.timing import free_port, rate

# tensorpack spends seconds importing TensorFlow if it can, and its data flows don't use it.
sys.modules["tensorflow"] = None

from tensorpack.dataflow import BatchData, DataFlow, RemoteDataZMQ, send_dataflow_zmq  # noqa: E402

QUEUED_BATCHES = 8


class Rows(DataFlow):
    def __init__(self, size: str) -> None:
        self.dataset = data.ReadyRows(size)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[list[object]]:
        dataset = self.dataset
        return (list(dataset[index]) for index in itertools.count())


class Gathered(DataFlow):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __iter__(self) -> Iterator[object]:
        return data.gathered_batches(self.seed)


def timed(settings: Settings, make_flow: Callable[[int], DataFlow], senders: int, *, far: bool = False) -> float:
    port = free_port()
    address = f"tcp://127.0.0.1:{delayed(port) if far else port}"

    def send(sender: int) -> None:
        send_dataflow_zmq(make_flow(sender), address, hwm=QUEUED_BATCHES)

    # Forked before this process has a socket. They send until the runner ends them.
    for sender in range(senders):
        multiprocessing.get_context("fork").Process(target=send, args=(sender,), daemon=True).start()
    receiver = RemoteDataZMQ(f"tcp://127.0.0.1:{port}", hwm=QUEUED_BATCHES)
    receiver.reset_state()
    return rate(receiver, settings)


def indexed(settings: Settings, size: str, senders: int) -> float:
    return timed(settings, lambda _: BatchData(Rows(size), data.BATCH_SIZES[size]), senders)


def far(settings: Settings, size: str, senders: int) -> float:
    return timed(settings, lambda _: BatchData(Rows(size), data.BATCH_SIZES[size]), senders, far=True)


def gathered(settings: Settings) -> float:
    return timed(settings, Gathered, data.WORKERS)
