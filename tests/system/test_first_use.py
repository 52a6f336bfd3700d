"""What people try in their first hour."""

from collections import Counter

import numpy as np
import pytest
from cluster import wait_until

import feedline as fl


@pytest.mark.parametrize("source", [fl.indexed(range(5000)), fl.sharded(lambda shard: range(500), 10)])
def test_a_job_joins_the_epoch_that_the_trainer_is_in_not_the_one_being_fetched(cluster, source):
    cluster.produce(train=source.batch(32))
    first = cluster.subscribe("train")
    list(first.steps(20))
    wait_until(lambda: first.stats()["batches_ready"] > 2 * 5000 // 32 - 100, "the next epochs to be fetched")
    cluster.status()
    assert cluster.subscribe("train", start="current").epoch == 0


@pytest.mark.parametrize("sample", [{"obs": 1, "act": 2}, "text", b"bytes"])
def test_a_sample_that_is_returned_and_not_yielded_is_refused(sample):
    for pipeline in (fl.sharded(lambda shard: sample, 2), fl.live(lambda: sample)):
        with pytest.raises(fl.FeedlineError, match="Yield samples"):
            next(iter(pipeline))


def test_numbers_have_one_type_whether_or_not_a_none_is_near():
    pipeline = fl.indexed([{"mass": None if row == 7 else np.int64(row)} for row in range(3000)])
    with fl.load(pipeline, workers=0, to="numpy") as loader:
        assert Counter(type(row["mass"]) for row in loader) == {np.int64: 2999, type(None): 1}


def test_an_endless_pipeline_is_not_exported(tmp_path):
    with pytest.raises(fl.UsageError, match=r"take\(n\)"):
        fl.export(fl.live(lambda: [{"x": 1}]), tmp_path / "out")


def test_a_list_of_pipelines_is_told_from_a_data_set():
    with pytest.raises(fl.UsageError, match=r"fl\.concat\(\*pipelines\)"):
        fl.concat([fl.indexed(range(3)), fl.indexed(range(3))])
