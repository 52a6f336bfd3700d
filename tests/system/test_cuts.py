"""Where chunks and blocks are cut never shows in a batch or a sample."""

import random

import cloudpickle
import odd_samples
import pytest
from odd_samples import LEAVES, one_batch_at_a_time, outcome, random_rows, spelled

import feedline as fl
from feedline.producer.maker import Maker
from feedline.protocol.plan import Planner

cloudpickle.register_pickle_by_value(odd_samples)


@pytest.fixture
def random_cuts(monkeypatch):
    rng, make = random.Random(0), Maker.make

    def make_some(self, request):
        request.rows = rng.choice([1, 2, 3, 5, 9, 30])
        return make(self, request)

    return lambda: (
        monkeypatch.setattr(Maker, "make", make_some),
        monkeypatch.setattr(Planner, "steps_in_a_block", lambda self: rng.choice([1, 2, 5, 30])),
    )


def collated(samples):
    return repr(spelled(samples))


@pytest.mark.parametrize(("size", "options"), [(None, {}), (1, {}), (4, {}), (4, {"collate_fn": collated})])
def test_random_cuts_change_nothing(random_cuts, size, options):
    cases = {seed: random_rows(seed) for seed in range(60)}
    expected = {seed: one_batch_at_a_time(rows, size, **options) for seed, rows in cases.items()}
    assert sum(results[-1] != "refused" for results in expected.values()) > 25
    random_cuts()
    for seed, rows in cases.items():
        for source in (fl.indexed(rows), fl.sharded(iter, [rows[:7], rows[7:]], interleave=1, parallel=1)):
            loader = fl.load(source.batch(size, pad=0) if size else source, workers=0, **options)
            assert outcome(loader) == expected[seed], f"seed {seed}"


def test_every_kind_of_leaf_arrives_the_same_by_both_ways(cluster, way):
    every = [{name: make(n) for name, make in LEAVES.items() if name not in ("huge int", "vectors")} for n in range(90)]
    cases = {"every": every, **{f"case{seed}": random_rows(seed, 48) for seed in range(200, 208)}}
    pipelines = {name: fl.indexed(rows).batch(4, pad=0) for name, rows in cases.items()}
    pipelines["shards"] = fl.sharded(iter, [every[:30], every[30:]]).shuffle(buffer=10).batch(4, pad=0)
    cluster.produce(**pipelines)
    for name, pipeline in pipelines.items():
        for options in ({}, {"collate_fn": collated}, {"rank": 1, "world_size": 3, "batch_size": 2}):
            with cluster.subscribe(name, **options) as loader:
                assert outcome(loader) == outcome(fl.load(pipeline, workers=0, **options)), (name, options)
