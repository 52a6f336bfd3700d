"""Stories without faults: what sharing costs, what a wait says, and whether tables stay level."""

import gc
import types
from dataclasses import replace

import pytest

from feedline.protocol.limits import GIB, KIB, SPARE_S
from sim.jobs import Job, Rank
from sim.network import Broker, Network
from sim.producers import HANG_S, Producer
from sim.scenario import finish, simulate, wind_down
from sim.streams import Stream

INDEXED = Stream("a", (1200,), row_bytes=(1000,))
SHARDED = Stream("a", (300,) * 4, ((4, 2, False),), plain=False, known_length=False, row_bytes=(1000,))
both_kinds = pytest.mark.parametrize("stream", [INDEXED, SHARDED], ids=["indexed", "sharded"])


def steady_job(world, name, stream, ranks=1, batch=20, **habits):
    job = Job(world, name, stream)
    plain = {"tail": "even", "prefetch": 2, "step_s": 0.02, "last_epoch": 0, "joins": False}
    vars(job).update({**plain, "new_params": None, "breaks": None, **habits})
    job.start(ranks=ranks, batch=batch)
    return job


def in_a_cluster(story, seed=0):
    def with_a_broker(world, scale):
        world.network = Network(world)
        Broker(world)
        story(world)
        wind_down(world)

    return simulate(seed, story=with_a_broker)


@both_kinds
@pytest.mark.parametrize(("arena_bytes", "most_makings"), [(GIB, 1), (400 * KIB, 3), (200 * KIB, 3.1)])
def test_three_jobs_apart_make_a_row_once_within_the_cache_and_else_once_each(stream, arena_bytes, most_makings):
    """The smallest arena can't hold what the three are fetching, so a few chunks are dropped and made again."""

    def story(world):
        Producer(world, "producer", [stream], 2, arena_bytes)
        jobs = []
        for number in range(3):
            jobs.append(steady_job(world, f"job{number}", stream, ranks=2, batch=10))
            world.run_for(0.5)
        finish(world, jobs)

    rows = [row for task in range(len(stream.task_rows)) for row in stream.lane("{}", 0, task)]
    makings = [sum(map(in_a_cluster(story, seed).made.__getitem__, rows)) / len(rows) for seed in range(5)]
    assert min(1, most_makings - 1) < max(makings) <= most_makings


@both_kinds
def test_more_ranks_make_no_more_leases(stream):
    def leases(ranks):
        def story(world):
            producer = Producer(world, "producer", [stream], 2, GIB)
            finish(world, [steady_job(world, "job", stream, ranks, batch=48 // ranks)])
            counts.append(producer.host._last_stamp - producer.host.hello.holder)

        counts = []
        in_a_cluster(story)
        return counts[0]

    assert leases(16) <= 1.25 * leases(1)


def steps_in_each(world, job, seconds, times):
    counts = []
    for _ in range(times):
        before = job.ranks[0]._steps
        world.run_for(seconds)
        counts.append(job.ranks[0]._steps - before)
    job.stop()
    return counts


def test_a_job_on_many_shards_keeps_moving_while_their_chunks_grow():
    stream = Stream("a", (3000,) * 64, ((64, 64, False),), plain=False, known_length=False, row_s=0.0002)

    def story(world):
        Producer(world, "producer", [stream], 2, GIB)
        job = steady_job(world, "job", stream, batch=64, step_s=0, prefetch=None)
        world.run_until(lambda: job.ranks[0]._steps)
        counts.extend(steps_in_each(world, job, 0.5, 4))

    counts = []
    in_a_cluster(story)
    assert min(counts) >= 0.3 * 0.5 * 2 / stream.row_s / 64, counts


def test_workers_stay_busy_for_a_trainer_that_is_far_away():
    stream = Stream("a", (9000,), row_s=0.001)

    def story(world):
        Producer(world, "producer", [stream], 1, GIB)
        send = world.network.send
        world.network.send = lambda sender, receiver, frame: (
            sender.after(0.15, send, sender, receiver, frame)
            if isinstance(sender, Rank)
            else send(sender, receiver, frame)
        )
        job = steady_job(world, "job", stream, step_s=0, prefetch=None)
        counts.extend(steps_in_each(world, job, 3, 2))

    counts = []
    in_a_cluster(story)
    assert counts[1] >= 0.9 * 3 / stream.row_s / 20, counts


@pytest.mark.parametrize(
    ("row_bytes", "paused_jobs", "busy_jobs"), [((100, 3000), 0, 1), ((100, 3000), 1, 1), ((9, 9, 9, 30_000), 0, 3)]
)
def test_a_needed_chunk_in_a_full_arena_waits_for_no_tick(row_bytes, paused_jobs, busy_jobs):
    """Uneven rows leave the free bytes in pieces, and outgrow their slots."""
    stream = replace(SHARDED, task_rows=(100,) * 8, phases=((8, 8, False),), row_bytes=row_bytes, row_s=0.00001)

    def story(world):
        Producer(world, "producer", [stream], 4, 100 * KIB)
        paused = [steady_job(world, f"paused{number}", stream, step_s=1000) for number in range(paused_jobs)]
        world.run_for(2)
        jobs = [steady_job(world, f"busy{number}", stream, ranks=2, step_s=0) for number in range(busy_jobs)]
        ranks, before = [rank for job in jobs for rank in job.ranks], None
        while any(rank.alive for rank in ranks):
            progress = world.made.total() + sum(rank._steps for rank in ranks)
            assert progress != before
            before = progress
            world.run_for(world.tick_s / 5)
        finish(world, jobs)
        for job in paused:
            job.stop()

    in_a_cluster(story)


def test_a_wait_gives_its_true_reason():
    stream = Stream("a", (4,), poison=(0, 0, 0, "hangs"))

    def story(world):
        Producer(world, "other", [Stream("b", (4,))], 1, GIB)
        job = steady_job(world, "job", stream)
        world.run_for(2.5)
        assert job.ranks[0].window.waiting.reason == "a producer of the stream 'a'. The broker's streams are: 'b'"
        Producer(world, "slow", [stream], 1, GIB)
        world.run_for(HANG_S)
        assert job.ranks[0].window.waiting.reason == "producer slow to make row 0 of epoch 0"
        finish(world, [job])

    assert in_a_cluster(story).seen["RemoteError"] == 1


def test_a_late_rank_is_told_if_its_shard_has_changed_since_the_others_read_it():
    stream = Stream("a", (40,), plain=False, known_length=False, row_bytes=(1000,), fickle=(0, 0, 0, 40))

    def story(world):
        Producer(world, "producer", [stream], 1, 8 * KIB)
        job = steady_job(world, "job", stream, ranks=2, batch=2, together=False)
        job.ranks[1].freeze()
        world.run_until(lambda: job.ranks[0].done)
        job.ranks[1].thaw()
        finish(world, [job])

    assert sum(in_a_cluster(story, seed).seen["Mismatch"] for seed in range(6))


def references_within(*roots):
    """Counts all that tables hold, whatever the tables are."""
    seen, todo, references = set(), list(roots), 0
    while todo:
        item = todo.pop()
        if id(item) not in seen and not isinstance(
            item, type | types.ModuleType | types.FunctionType | types.MethodType
        ):
            seen.add(id(item))
            found = gc.get_referents(item)
            references += len(found) + (len(item) if isinstance(item, dict | bytes) else 0)
            todo += found
    return references


def test_tables_stay_level_as_thousands_of_jobs_and_producers_come_and_go():
    lasting = Stream("a", (3, 2), ((2, 2, False),), plain=False, known_length=False)
    sizes = []

    def story(world):
        world.tick_s = 2.0
        resident = Producer(world, "resident", [lasting], 1, GIB)
        sleeper = steady_job(world, "sleeper", lasting, batch=1)
        sleeper.paused = True
        for number in range(2000):
            own = Stream(f"b{number}", (2,))
            visitor = Producer(world, f"producer{number}", [lasting, own], 1, GIB)
            job = steady_job(world, f"job{number}", world.pick(lasting, own), step_s=0, first_epoch=number % 90)
            world.run_for(world.pick(0.004, 0.06, 0.2, 0.4))
            for peer in (visitor, *job.ranks):
                peer.leave() if world.chance(0.9) else peer.kill()
            if number % 500 == 499:
                world.run_for(2 * SPARE_S + 10)
                sizes.append(references_within(world.broker.switchboard, resident.host))
        sleeper.paused = False
        finish(world, [sleeper])
        assert not world.living(Rank)

    in_a_cluster(story)

    assert sizes[-1] < sizes[0] + 500, sizes  # One reference left by each visitor would add 1,500.


@both_kinds
def test_tables_stay_level_over_many_epochs(stream):
    stream, sizes = replace(stream, task_rows=(6,) * len(stream.task_rows)), []

    def story(world):
        producer = Producer(world, "producer", [stream], 2, GIB)
        job = steady_job(world, "job", stream, batch=100, step_s=1.5, last_epoch=95)
        for _ in range(3):
            world.run_for(3 * SPARE_S)
            sizes.append(references_within(world.broker.switchboard, producer.host, job.ranks[0].window))
        finish(world, [job])

    in_a_cluster(story)

    assert sizes[-1] < 1.1 * sizes[0], sizes
