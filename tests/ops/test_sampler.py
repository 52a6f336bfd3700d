"""The sampler blames the right step, whatever kind of callable it is."""

import functools
import sys
import time

import numpy as np
import pytest

import feedline as fl
from feedline.inspection import timing
from feedline.producer.sampler import OURS


def nap(row, seconds=0.002):
    time.sleep(seconds)
    return row


def quick(row):
    return row


def read(shard):
    yield from map(nap, range(100))


def pack(rows):
    yield from rows


class Napper:
    def __init__(self, name, seconds):
        self.__name__, self.seconds = name, seconds

    def __call__(self, row):
        time.sleep(self.seconds)
        return row


class Photos:
    def __len__(self):
        return 100

    def __getitem__(self, row):
        return nap(row)


ROWS = fl.indexed(range(100))


@pytest.mark.parametrize(
    ("pipeline", "step"),
    [
        (ROWS.map(quick).map(nap).map(quick), "`nap`"),
        (ROWS.map(functools.partial(nap, seconds=0.003)), "`nap`"),
        (ROWS.map(lambda row: nap(row)), "`lambda` at test_sampler.py:"),
        (ROWS.map(Napper("first", 0)).map(Napper("second", 0.003)).map(Napper("third", 0)), "`second`"),
        (fl.indexed([0.002] * 100).map(time.sleep), "`sleep`"),
        (fl.indexed(Photos()).map(quick), "reading `Photos`"),
        (fl.sharded(read, 4).apply(pack).filter(quick), "`read`"),
        (ROWS.batch(2, collate_fn=nap), "`nap`"),
        (fl.arrays(np.zeros((1000, 1000))).shuffle(), OURS),
    ],
)
def test_the_slow_step_comes_first(pipeline, step):
    assert next(iter(timing(pipeline, 0.25)[1])).startswith(step)


def test_a_step_that_holds_the_gil_is_not_hidden_by_one_that_lets_it_go():
    def spin(row):
        until = time.thread_time() + 0.003
        while time.thread_time() < until:
            pass
        return row

    def let_go(row):
        return nap(row, 0.0001)

    before = sys.getswitchinterval()
    assert next(iter(timing(ROWS.map(spin).map(let_go), 1.0)[1])) == "`spin`"
    assert sys.getswitchinterval() == pytest.approx(before)
