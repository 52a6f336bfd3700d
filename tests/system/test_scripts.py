"""What existing scripts do with a loader: asyncio, tqdm, a DataLoader's attributes, and ranks that start late."""

import asyncio
import io
import os
import time

import numpy as np
import pytest
from tqdm import tqdm

import feedline as fl

NUMBERS = fl.arrays(np.arange(10)).batch(4)


def gated(gate):
    """Rows from 4 on come only once the file is there."""

    def make(row):
        while row >= 4 and not gate.exists():
            time.sleep(0.005)
        return row

    return fl.indexed(range(12)).map(make).batch(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_event_loop_runs_during_a_wait_and_cancelling_loses_no_batch(workers, tmp_path):
    rows = []

    async def read(loader):
        async for batch in loader:
            rows.append(batch.item())

    async def main(loader):
        task = asyncio.create_task(read(loader))
        while not rows:
            await asyncio.sleep(0.001)
        await asyncio.wait([task], timeout=0.1)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and loader.state_dict()["samples"] == len(rows) <= 4
        (tmp_path / "gate").touch()
        await read(loader)

    with fl.load(gated(tmp_path / "gate"), workers=workers) as loader:
        asyncio.run(main(loader))
    assert rows == list(range(12))


def test_cancelling_between_ready_batches_goes_on_in_the_same_epoch():
    async def main(loader):
        rows = []

        async def read():
            async for batch in loader:
                rows.append(batch.item())
                asyncio.current_task().cancel()

        while loader.epoch == 0:
            await asyncio.wait([asyncio.create_task(read())])
        return rows

    assert asyncio.run(main(fl.load(NUMBERS, batch_size=1, workers=0))) == list(range(10))


def test_an_error_in_a_pipeline_is_raised_by_async_for():
    async def read(loader):
        return [batch async for batch in loader]

    with pytest.raises(fl.FeedlineError, match="StopIteration"):
        asyncio.run(read(fl.load(fl.indexed([[1], []]).map(lambda row: next(iter(row))), workers=0)))


def test_tqdm_shows_a_total_if_there_is_one():
    known, unknown = (fl.load(rows.batch(4), workers=0) for rows in (fl.indexed(range(9)), fl.sharded(range, [9])))
    for loader, shown in ((known, "3/3"), (unknown, "3it")):
        screen = io.StringIO()
        assert loader and len(list(iter(tqdm(loader, file=screen)))) == 3
        assert shown in screen.getvalue()


def test_a_dataloaders_attributes():
    loader = fl.load(NUMBERS, workers=0, rank=1, world_size=2)
    loader.sampler.set_epoch(7)
    assert (loader.epoch, len(loader.dataset), loader.batch_sampler) == (7, 10, None)
    with pytest.raises(TypeError, match="whole batches"):
        len(fl.load(NUMBERS.map(abs), workers=0).dataset)


@pytest.mark.parametrize("served", [False, True])
def test_ranks_that_start_after_a_len_or_a_peek_are_noticed(served, request, monkeypatch):
    if served:
        cluster = request.getfixturevalue("cluster")
        cluster.produce(train=NUMBERS)
    with cluster.subscribe("train", start=3) if served else fl.load(NUMBERS, workers=0, start=3) as loader:
        peek = iter(loader)
        assert (len(loader), next(peek).tolist()) == (3, [0, 1, 2, 3])
        for name, value in {"RANK": 1, "WORLD_SIZE": 2, "MASTER_PORT": os.getpid()}.items():
            monkeypatch.setenv(name, str(value))
        assert [batch.tolist() for batch in loader.steps(2)] == [[4, 5, 6, 7], [9]]
        assert (len(loader), loader.epoch) == (2, 3)
