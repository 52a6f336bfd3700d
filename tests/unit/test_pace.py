"""Blocks grow only for a trainer that is busy and kept waiting by the copy."""

import time

import numpy as np
import pytest

import feedline as fl
from feedline.consumer.pace import Pace


@pytest.mark.parametrize(
    ("blocks", "least_steps"),
    [
        ([(0.0045, True)], 5),
        ([(0.0045, True), (0.0045, False), (0.3, True)], 5),
        ([(0.0045, False)], 1),
        ([(0.0005, True)], 1),
        ([(0.1, True)], 1),
        ([(0.0045, True), (0.0005, True)], 1),
    ],
)
def test_a_block_lasts_four_switch_intervals(blocks, least_steps, monkeypatch):
    pace, now = Pace(), [0.0]
    monkeypatch.setattr(time, "thread_time", lambda: now[0])
    for step_s, starved in blocks:
        pace.took(2)
        now[0] += 2 * step_s
        pace.finished(starved=starved)
    assert pace.least_steps == least_steps


@pytest.mark.parametrize(("prefetch", "most_mib"), [(None, 48), (2, 8)])
def test_longer_blocks_hold_the_same_rows_within_a_bound(prefetch, most_mib, monkeypatch):
    monkeypatch.setattr(Pace, "finished", lambda pace, starved: setattr(pace, "least_steps", 1000))
    rows = fl.indexed(range(240)).map(lambda row: np.full(2**20, row, np.uint8)).batch(8)
    with fl.load(rows, workers=1, prefetch=prefetch) as loader:
        seen = [(batch[:, -1].tolist(), batch.base.nbytes / 2**20) for batch in loader.steps(60)]
    assert [row for batch, _ in seen for row in batch] == [*range(240)] * 2
    longest = max(block_mib for _, block_mib in seen[30:])
    assert longest <= most_mib and (prefetch or longest > 8)
