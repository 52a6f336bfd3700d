"""A Writer's work by a bounded multiprocessing queue, whose reader stacks single rows into batches."""

from itertools import islice
from typing import Any

import torch

from benchmarks.online.work import EPISODE_ROWS, FORK, HELD_ROWS, batch_of, in_background, rate, stacked
from benchmarks.plan import Settings
from benchmarks.replay_steps import BATCH, steps


def writer(settings: Settings, call: str, kind: str) -> float:
    if call == "push_batch":
        return max(whole_batches(settings, kind, as_tensors=choice) for choice in (False, True))
    queue: Any = (FORK.JoinableQueue if call == "flush" else FORK.Queue)(HELD_ROWS[kind])

    def actor() -> None:
        source = steps(kind)
        while True:
            for step in islice(source, EPISODE_ROWS):
                queue.put(step)
            if call == "flush":
                queue.join()
            elif call == "end_epoch":
                queue.put(None)

    def get_and_confirm() -> Any:
        step = queue.get()
        queue.task_done()
        return step

    def read() -> int:
        rows = iter(get_and_confirm if call == "flush" else queue.get, None)
        return len(stacked(list(islice(rows, BATCH)))["done"])

    with in_background(actor):
        return rate(settings, read)


def whole_batches(settings: Settings, kind: str, *, as_tensors: bool) -> float:
    """Arrays go through a pipe, and tensors through shared memory, since importing torch arranges that."""
    queue, batch = FORK.Queue(HELD_ROWS[kind] // BATCH), batch_of(kind, BATCH)

    def actor() -> None:
        torch.set_num_threads(1)
        while True:
            queue.put({name: torch.from_numpy(column) for name, column in batch.items()} if as_tensors else batch)

    with in_background(actor):
        return rate(settings, lambda: len(queue.get()["done"]))
