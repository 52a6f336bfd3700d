import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from cluster import PATIENCE_S, wait_until
from scipy.stats import chisquare

import feedline as fl
from feedline.broker.online.priorities import Weights

Step = namedtuple("Step", "obs reward")


def table(name="steps", **options):
    return fl.Replay(name, **{"timeout": PATIENCE_S, **options})


def assert_follows(drawn, weights):
    counts = np.bincount(drawn, minlength=len(weights))
    expected = len(drawn) * weights / weights.sum()
    assert len(counts) == len(weights) and not counts[weights == 0].any()
    common = expected >= 20
    groups = [np.append(each[common], each[~common].sum() + 20) for each in (counts, expected)]
    assert chisquare(*groups).pvalue > 1e-6


def test_draws_follow_priorities_and_weights_undo_them(broker, way):
    priorities = np.arange(50.0)
    with table(capacity=64, alpha=0.7) as replay:
        replay.push_batch(np.arange(50), priorities)
        for _ in range(2):
            replay.flush()
            rows, keys, weights = replay.sample(100_000, beta=0.4)
            np.testing.assert_array_equal(rows, keys)
            assert_follows(keys, priorities**0.7)
            np.testing.assert_allclose(weights, priorities[keys] ** (-0.7 * 0.4), rtol=1e-5)
            priorities = priorities[::-1]
            replay.update(np.arange(50), priorities)


def test_sums_do_not_drift_over_a_million_updates():
    rng, weights, truth = np.random.default_rng(0), Weights(100_000), np.zeros(3000)
    for _ in range(1000):
        slots = rng.permutation(3000)[:1000]
        truth[slots] = 10 ** rng.uniform(-8, 8, 1000)
        weights.set(slots, truth[slots])
    assert_follows(weights.draw(200_000, rng), truth)
    weights.set(np.arange(3000), truth := 1e-8 * rng.integers(0, 4, 3000))
    assert_follows(weights.draw(200_000, rng), truth)
    assert weights.least == pytest.approx(1e-8)


def test_rows_keep_their_nesting_and_the_oldest_go(broker, way):
    frame = np.zeros((4, 84, 84), np.uint8)
    with table(capacity=100) as actor, pickle.loads(pickle.dumps(actor)) as learner:
        for number in range(250):
            frame[:] = number
            actor.push({"step": Step(frame, 0 if number else 0.5), "done": number % 2 == 0})
        assert len(actor) == len(learner) == 100
        batch, keys, weights = learner.sample(300)
    assert 150 <= keys.min() < keys.max() < 250 and (weights == 1).all()
    assert (batch["step"].obs == keys[:, None, None, None]).all() and batch["step"].obs.flags.writeable
    assert (batch["step"].reward.dtype, batch["done"].tolist()) == (np.float64, (keys % 2 == 0).tolist())


def test_replace_remove_and_pop(broker):
    with table(capacity=10, alpha=1) as replay:
        replay.push_batch(np.arange(25))
        replay.sample(50)
        assert replay.replace([3, 16], np.array([-3, -16])) == 1
        assert replay.remove([15, 17, 17, 99]) == 2
        replay.update([15, 3], [1e6, 1e6])
        assert set(replay.sample(50)[0].tolist()) <= {-16, *range(18, 25)}
        assert (replay.pop(3).tolist(), len(replay)) == ([-16, 18, 19], 5)


def test_actors_push_while_learners_pop_each_row_once(broker):
    def act(first):
        with table() as replay:
            for row in range(first, first + 200):
                replay.push(row)

    def learn(_):
        with table() as replay:
            return [row for _ in range(20) for row in replay.pop(10).tolist()]

    with table(capacity=1000, durable=False), ThreadPoolExecutor(6) as pool:
        popped = pool.map(learn, range(3))
        list(pool.map(act, (0, 200, 400)))
        assert sorted(row for rows in popped for row in rows) == list(range(600))


def test_sampling_waits_for_rows_and_for_pushes_and_rows_age(broker):
    with table(capacity=100, min_size=4, samples_per_push=2) as replay, table(timeout=0.6) as learner:
        replay.push_batch(np.arange(3))
        replay.flush()
        with pytest.raises(fl.Timeout, match="the table has 3 and needs 4"):
            learner.sample(1)
        assert len(learner) == len(replay) == 3
        replay.push(3)
        assert len(replay.sample(8)[0]) == 8
        with pytest.raises(fl.Timeout, match="1 more pushes"):
            learner.sample(2)
        assert len(learner) == 4
        replay.push(4)
        assert len(replay.sample(2)[0]) == 2
    with table("fresh", capacity=100, max_age=1.0) as replay:
        replay.push_batch(np.arange(5))
        wait_until(lambda: len(replay) == 0)
        replay.push(5)
        assert replay.sample(20)[1].tolist() == [5] * 20


def test_bad_pushes_are_refused_and_change_nothing(broker):
    good = {"obs": np.zeros(4, np.float32), "action": 1}
    with table(capacity=10, alpha=2) as replay, table() as other:
        replay.push(good, 0.0)
        replay.push(good, 0)
        for priority in (np.nan, np.inf, -1.0, 1e30, "high", [1, 2]):
            with pytest.raises(fl.UsageError, match="priorit"):
                other.push(good, priority)
            with pytest.raises(fl.UsageError, match="priorit"):
                other.update([0], priority)
        for bad, field in [
            ({**good, "obs": np.zeros(5, np.float32)}, "obs"),
            ({**good, "obs": np.zeros(4)}, "obs"),
            ({**good, "action": 0.5}, "action"),
            ({**good, "action": None}, "action"),
            ({**good, "extra": 1}, "extra"),
            ((good["obs"], 1), "dict"),
        ]:
            with pytest.raises(fl.ShapeError, match=field):
                other.push(bad)
        with pytest.raises(fl.ShapeError, match="same number of rows"):
            other.push_batch({"obs": np.zeros((2, 4), np.float32), "action": [1, 2, 3]})
        assert len(other) == len(replay) == 2
        _, keys, weights = other.sample(100)  # With every priority 0, all rows are alike.
        assert set(keys.tolist()) == {0, 1} and (weights == 1).all()
        with pytest.raises(fl.Mismatch, match="capacity=10"):
            table(capacity=11)
    with table("huge", capacity=10**6) as huge:
        with pytest.raises(fl.FeedlineError, match=r"needs 7\.\d+ TiB.*--store-memory"):
            huge.push(np.zeros(2**20))
        with pytest.raises(fl.ShapeError, match="text"):
            huge.push("words")
        huge.push(1)
        assert len(huge) == 1


def test_sampling_goes_on_after_a_restart(broker):
    with (
        table(capacity=100, alpha=1) as kept,
        table("lost", capacity=100, min_size=5, durable=False, timeout=3) as lost,
    ):
        for replay in (kept, lost):
            replay.push_batch(np.arange(20))
            replay.update([0, 1], [0, 0])
            replay.remove([2])
            replay.sample(8)
        broker.broker.kill()
        broker.start_broker()
        assert set(kept.sample(2000)[0].tolist()) == set(range(3, 20))
        lost.push(20)
        lost.flush()
        with pytest.raises(fl.Timeout, match="the table has 1 and needs 5"):
            lost.sample(8)
        assert len(lost) == 1
        lost.push_batch(np.arange(21, 25))
        rows, keys, _ = lost.sample(8)
        np.testing.assert_array_equal(rows, keys)


@pytest.mark.parametrize(("shape", "capacity"), [((4,), 6_000_000), ((4, 84, 21), 6000)])
def test_a_table_takes_little_more_memory_than_its_rows(broker, shape, capacity):
    rows = capacity // 200
    batch = {"obs": np.ones((rows, *shape), np.float32), "action": np.ones(rows, np.int64)}
    batch |= {"reward": np.ones(rows, np.float32), "done": np.ones(rows, bool)}
    process = psutil.Process(broker.broker.pid)
    with (
        table("warm-up", capacity=rows, durable=False) as warm,
        table(capacity=capacity, alpha=0.6, durable=False) as replay,
    ):
        for _ in range(3):
            warm.push_batch(batch)
            warm.flush()
        before = process.memory_full_info().uss
        for _ in range(220):
            replay.push_batch(batch, 2.0)
            replay.flush()
        taken = process.memory_full_info().uss - before
    # A little under 1 is possible, since the broker may free some of what the warm-up took.
    assert 0.9 < taken / (200 * sum(column.nbytes for column in batch.values())) < 1.2


def test_updates_that_travel_together_keep_their_order_among_pushes(broker):
    keys = np.zeros(2, np.int64)
    with table(capacity=1000, alpha=1.0) as replay:
        for key in range(300):
            replay.push(key, 4.0)
            for priority in (1.0, 2.0):
                keys[:] = key, key + 1  # The second isn't there yet, so it is ignored.
                replay.update(keys[key % 2 :], priority)
            keys[:] = 0
        replay.flush()
        rows, _, weights = replay.sample(5000)
    np.testing.assert_array_equal(weights, np.where(rows % 2, 0.5, 1))
