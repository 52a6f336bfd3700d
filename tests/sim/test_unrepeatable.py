"""One rank has fetched a whole shard, the broker forgets it, and the shard gives another rank other rows."""

import pytest

from feedline.protocol.errors import Mismatch
from feedline.protocol.limits import GIB, SPARE_S
from sim.producers import Producer
from sim.scenario import finish
from sim.streams import Stream
from sim.test_stories import in_a_cluster, steady_job

FICKLE = Stream("a", (8,), plain=False, known_length=False, fickle=(0, 0, 0, 8))


@pytest.mark.parametrize("first_is_back_late", [False, True])
@pytest.mark.parametrize("loss", ["the last producer", "the broker too", "time"])
def test_ranks_are_told_if_they_got_different_runs_of_a_generator(loss, first_is_back_late):
    def story(world):
        producer = Producer(world, "producer", [FICKLE], 1, GIB)
        job = steady_job(world, "job", FICKLE, ranks=2, batch=2, together=False, prefetch=None)
        first, second = job.ranks
        second.freeze()
        world.run_until(lambda: first._steps)
        job.paused = True
        if loss == "time":
            world.run_for(3 * SPARE_S)
        for process in {"the last producer": [producer], "the broker too": [producer, world.broker]}.get(loss, ()):
            process.kill()
            world.run_for(5)
            process.successor()
        if first_is_back_late:
            first.freeze()
        world.run_for(5)
        second.thaw()
        world.run_for(2)
        second._open()
        second._position.seek()  # It fetches, though its trainer is paused.
        world.run_for(2)
        first.thaw()
        world.run_for(2)
        told.append(any(isinstance(rank.window.error, Mismatch) for rank in job.ranks))
        world.faults.append(loss)
        job.paused = False
        finish(world, [job])
        assert told[-1] or set(first._expected) & set(second._expected)

    told = []
    for seed in range(6):
        in_a_cluster(story, seed)
    assert any(told) and not all(told)
