from collections import Counter

import pytest

from .online import simulate_online


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 1500), marks=pytest.mark.soak)])
def test_live_streams_keep_their_promises_through_faults(seeds):
    seen = sum(map(simulate_online, seeds), Counter())
    assert all(seen[what] for what in ("declared", "open", "endless", "kill", "the disk is full", "rows are dropped"))
