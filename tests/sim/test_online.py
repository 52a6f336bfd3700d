from collections import Counter

import pytest

from feedline.broker.online.live import GRACE_S
from feedline.protocol import calls as c
from feedline.protocol.cut import Cut
from feedline.protocol.limits import SILENCE_S

from .online import NAME, Rank, Writer, check_job, online_world, simulate_online


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.soak)])
def test_live_streams_keep_their_promises_through_faults(seeds):
    seen = sum(map(simulate_online, seeds), Counter())
    assert all(seen[what] for what in ("declared", "open", "endless", "wait", "kill", "the disk is full"))


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.soak)])
def test_ranks_lose_the_same_counted_steps_though_brokers_are_killed(seeds):
    seen = sum((simulate_online(seed, lagging=True) for seed in seeds), Counter())
    assert seen["ranks lose rows and a broker"] > len(seeds) / 3


def two_ranks_behind_a_leader(seed, capacity, leader_steps, rank_steps):
    world = online_world(seed)
    leader = Rank(world, "a", Cut(2), 0.001, leader_steps)
    ranks = [Rank(world, "b", Cut(2, 2, rank), 0.001, n) for rank, n in enumerate(rank_steps)]
    writer = Writer(world, 0, c.StreamSettings(1, capacity, on_full="drop"), epochs=6)
    world.run_until(lambda: all(rank.finished for rank in ranks))
    return world, leader, ranks, writer


def restart_the_broker(world):
    world.broker.kill()
    world.broker.successor()
    world.run_for(2)


def finish_alike(world, ranks, writer):
    for rank in ranks:
        if rank.finished:
            rank.read_on()
    world.run_until(lambda: all(rank.finished for rank in ranks))
    check_job(world, ranks, "declared", True, writer.epoch_of)


@pytest.mark.parametrize("seed", range(4))
def test_no_rank_hears_of_a_loss_that_is_not_on_disk(seed):
    world, _, ranks, writer = two_ranks_behind_a_leader(seed, 12, -1, (1, 1))
    stream = world.broker.state.online.streams[NAME]
    world.run_until(lambda: stream.first >= stream.jobs["b", 2, 0].frontier)
    world.disk_full, saved = True, dict(world.disk)
    world.run_for(1)
    writer.freeze()
    ranks[0].read_on()
    world.run_for(1)
    world.disk_full, world.disk = False, saved
    restart_the_broker(world)
    ranks[1].read_on()
    world.run_for(1)
    writer.thaw()
    finish_alike(world, ranks, writer)


@pytest.mark.parametrize("seed", range(16))
def test_what_one_rank_was_offered_before_a_restart_is_spared_for_the_other(seed):
    world, leader, ranks, writer = two_ranks_behind_a_leader(seed, 24, 1, (2, 1))
    world.run_for(1)
    restart_the_broker(world)
    leader.read_on()
    world.run_until(lambda: leader.finished)
    finish_alike(world, ranks, writer)


@pytest.mark.parametrize("on_full", ["wait", "drop"])
@pytest.mark.parametrize("survives", [True, False])
def test_after_a_restart_a_full_stream_waits_for_the_readers_that_it_had_and_no_longer(on_full, survives):
    world = online_world(0)
    readers = [Rank(world, job, Cut(2), 0.02) for job in "ab"]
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


@pytest.mark.parametrize("late_s", [0.5, 2 * GRACE_S])
def test_a_job_that_is_started_again_waits_for_its_late_rank_and_not_for_its_dead_ones(late_s):
    world, leader, dead, writer = two_ranks_behind_a_leader(0, 12, 2, (1, 1))
    for rank in dead:
        rank.kill()
    world.run_for(SILENCE_S + 1)
    ranks = [Rank(world, "b", Cut(2, 2, 0), 0.001)]
    world.run_for(0.5)
    leader.read_on()
    world.run_for(late_s)
    ranks.append(Rank(world, "b", Cut(2, 2, 1), 0.001))
    world.run_for(0.5)
    assert len(world.broker.state.online.streams[NAME].jobs["b", 2, 0].followers) == 2
    finish_alike(world, ranks, writer)


def test_a_reader_whose_rank_is_out_of_range_does_not_stop_the_broker():
    world, leader, ranks, writer = two_ranks_behind_a_leader(0, 12, 2, (1, 1))
    stray = Rank(world, "b", Cut(2, 2, 0), 0.001, 1)
    stray.window._hello.rank = 5
    world.run_for(1)
    assert world.broker.state.online.streams[NAME].jobs["b", 2, 0].seen == {0, 1, 5}
    leader.read_on()
    world.run_for(1)
    stray.leave()
    finish_alike(world, ranks, writer)
