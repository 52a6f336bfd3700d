from collections import Counter

import pytest

from feedline.broker.online.live import GRACE_S
from feedline.protocol import calls as c
from feedline.protocol.cut import Cut

from .online import Rank, Writer, online_world, simulate_online


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.soak)])
def test_live_streams_keep_their_promises_through_faults(seeds):
    seen = sum(map(simulate_online, seeds), Counter())
    assert all(seen[what] for what in ("declared", "open", "endless", "wait", "kill", "the disk is full"))


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.soak)])
def test_ranks_lose_the_same_counted_steps_though_brokers_are_killed(seeds):
    seen = sum((simulate_online(seed, lagging=True) for seed in seeds), Counter())
    assert seen["ranks lose rows and a broker"] > len(seeds) / 3


@pytest.mark.parametrize("on_full", ["wait", "drop"])
@pytest.mark.parametrize("survives", [True, False])
def test_after_a_restart_a_full_stream_waits_for_the_readers_that_it_had_and_no_longer(on_full, survives):
    world = online_world(0)
    readers = [Rank(world, job, Cut(2), 0.02, -1, None, False) for job in "ab"]
    writer = Writer(world, 0, c.StreamSettings(1, 5, on_full=on_full), epochs=20)
    world.run_until(lambda: readers[0].epochs.get(1))
    (broker := world.broker).kill()
    if not survives:
        readers[1].kill()
    broker.successor()
    killed_at, calls = world.now, len(writer.calls)
    world.run_until(lambda: len(writer.calls) < calls - 10)
    pause_s = world.now - killed_at
    assert pause_s < 2 if survives else GRACE_S < pause_s < GRACE_S + 2
