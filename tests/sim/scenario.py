"""One seed's story: a small cluster, faults, calm, and then everyone leaves."""

import logging
from contextlib import contextmanager, suppress

import msgspec

from feedline.protocol import plan
from feedline.protocol.limits import GIB, MIB, SILENCE_S, SPARE_S

from . import invariants
from .faults import FAULTS
from .jobs import Job, Rank
from .network import Broker, Network, Peer
from .producers import CHUNK_OVERHEAD_BYTES, Producer
from .streams import random_stream
from .world import World

PATIENCE_S = 20  # Of calm, with no batch, end or error for a trainer that waits.


class SeedFailed(AssertionError):
    pass


def simulate(seed, scale=1, story=None):
    """Returns the world as it ended, or raises SeedFailed. `scale` multiplies the rows."""
    world = World(seed)
    try:
        with _small_limits(world):
            (story or random_story)(world, scale)
    except Exception as error:
        events = "\n".join(" ".join(map(_shown, event)) for event in world.history)
        raise SeedFailed(
            f"seed {seed}: {error!r}\nTo see it again: python -m tests.sim {seed} --scale {scale}\n{events}"
        ) from error
    return world


def _shown(part):
    with suppress(TypeError, ValueError, RecursionError):
        part = msgspec.msgpack.decode(part)
    return str(part)[:600]


@contextmanager
def _small_limits(world):
    """Small worlds should reach the code that trims marks."""
    mark_rows, plan.MARK_ROWS = plan.MARK_ROWS, world.pick(1, plan.MARK_ROWS)
    logging.disable()
    try:
        yield
    finally:
        plan.MARK_ROWS = mark_rows
        logging.disable(logging.NOTSET)


def random_story(world, scale):
    pick = world.pick
    world.network = Network(world, pick((0.001,), (0.001,), (0.001, 0.002, 0.01)))
    Broker(world)
    streams = [random_stream(world, name, scale) for name in "ab"[: pick(1, 1, 1, 2)]]
    one_row = max(max(stream.row_bytes) for stream in streams) + 2 * CHUNK_OVERHEAD_BYTES
    arena_bytes = pick(GIB, GIB, one_row, one_row, 2 * one_row, 5 * one_row + 8192)
    for number in range(pick(1, 1, 2, 2, 3)):
        world.after(pick(0, 0, 0.02), Producer, world, f"producer{number}", streams, pick(1, 1, 2, 3), arena_bytes)
    count = pick(1, 1, 1, 2, 2, 3)
    jobs = [Job(world, f"job{number}", pick(*streams), 4 // count + (count > 2)) for number in range(count)]
    for job in jobs:
        world.after(pick(0, 0, 0.01, 0.1), job.start)
    faults = pick(0, 1, 1, 2, 3, 5) * scale
    inject(world, [pick(*FAULTS) for _ in range(faults)], jobs, scale)
    if count > 1 and world.chance(0.3):
        _outlast_a_stuck_job(world, jobs)
    finish(world, jobs)
    # Cheap big rows aren't kept for a job that is yet to come, and nor are failures.
    kept = not any(stream.poison or stream.fickle or max(stream.row_bytes) >= MIB for stream in streams)
    if kept and not faults and arena_bytes == GIB:
        assert max(world.made.values(), default=1) == 1, "a row was made twice with room to spare and no fault"
    wind_down(world)


def inject(world, faults, jobs, scale=1):
    """Each fault comes after a number of frames and batches, so that it finds work under way."""
    unhealed = []

    def heal(undo):
        unhealed.remove(undo)
        undo()

    for fault in faults:
        _run_a_little(world, world.rng.randrange(1, 12 * scale * len(jobs)), jobs)
        world.seen[fault.__name__] += 1
        world.faults.append(fault.__name__)
        world.note("fault", fault.__name__)
        if undo := fault(world):
            unhealed.append(undo)
            world.after(world.pick(0.001, 0.001, 0.01, 0.01, 0.05, 0.05, 0.3, SILENCE_S + 1.5), heal, undo)
    world.run_until(lambda: not unhealed)


def _run_a_little(world, rounds, jobs):
    left = iter(range(rounds))
    world.run_until(lambda: next(left, None) is None or all(job.done for job in jobs))


def _outlast_a_stuck_job(world, jobs):
    stuck, *others = jobs
    frozen = [rank for rank in stuck.ranks if world.chance(0.5)]
    for rank in frozen:
        rank.freeze()
    stuck.paused = not frozen
    world.seen["a stuck job"] += 1
    finish(world, others)
    stuck.paused = False
    for rank in frozen:
        rank.thaw()


def finish(world, jobs):
    """With no more faults, every trainer must keep getting batches."""
    calm_at = world.now

    def watch():
        if not all(job.done for job in jobs):
            for rank in world.living(Rank):
                waited_s = world.now - max(rank.served_at, calm_at)
                assert rank.job not in jobs or rank.done or waited_s < PATIENCE_S, (
                    f"{rank.name} hangs: {rank.window.waiting}"
                )
            assert world.now - calm_at < 100 * PATIENCE_S, "a job never ends"
            world.after(PATIENCE_S / 4, watch)

    world.after(PATIENCE_S / 4, watch)
    world.run_until(lambda: all(job.done for job in jobs))


def wind_down(world):
    """Nothing may be left once the jobs have gone, and the broker is empty once its peers have."""
    stormy = world.seen["storm"]
    world.run_for(2 * SILENCE_S + 2 if stormy else 0.1)  # A late copy of a hello looks like a peer until it is silent.
    broker, failure = world.broker, None
    for attempt in range(1, 9):
        # The broker's tables see a later time than its sessions do, which saves many heartbeats.
        for age in (2 * attempt, 2 * attempt + 1):
            broker.after(0, broker.state.tick, broker.now + age * (SPARE_S + 1))
        world.run_for(0.05)
        try:
            for process in world.processes:
                process.check_idle()
            break
        except AssertionError as error:
            failure = error
        world.run_for(world.tick_s)
    else:
        raise failure
    for peer in world.living(Peer):
        peer.leave()
    world.run_for(0.05)
    broker.switchboard.tick(broker.now + SILENCE_S + 1)
    invariants.broker_is_empty(broker.switchboard)
