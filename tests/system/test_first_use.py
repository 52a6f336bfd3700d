"""What people try in their first hour."""

import gc
from collections import Counter

import numpy as np
import psutil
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


class Squares:
    def __len__(self):
        return 3

    def __getitem__(self, row):
        return row * row


class Lengthless:
    __getitem__ = Squares.__getitem__


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fl.load(Squares()), r"load's argument is a Squares, not a pipeline. Use fl\.indexed"),
        (lambda: fl.load("train"), r"use fl\.subscribe"),
        (lambda: fl.load(lambda: None), "call it first"),
        (lambda: fl.export(object(), "out"), "is an object, not a pipeline"),
        (lambda: fl.indexed(Squares), r"Squares\(\.\.\.\)"),
        (lambda: fl.indexed(Lengthless()), "Give its class a __len__"),
        (lambda: fl.indexed("data/train"), r"fl\.image_folder"),
        (lambda: fl.sharded(Squares(), 2), r"Use fl\.indexed"),
        (lambda: fl.zip(fl.indexed([1]), np.ones(1)), "source number 1 is an ndarray"),
        (lambda: fl.mix(fl.indexed([1]), fl.indexed([2])), "in a list"),
        (lambda: fl.indexed([1]).map(None), "needs a function, not None\\."),
        (lambda: fl.load(fl.indexed([1]), shuffle=True), r"Add \.shuffle"),
        (lambda: fl.load(fl.indexed([1]), drop_last=True), 'tail="drop"'),
        (lambda: fl.load(fl.indexed([1]), num_workers=2), "Pass workers="),
    ],
)
def test_a_first_mistake_is_told_its_own_way_out(mistake, message):
    with pytest.raises(fl.UsageError, match=message):
        mistake()


@pytest.mark.parametrize("call", [fl.load, fl.indexed])
def test_a_dataloader_is_told_to_hand_over_its_data_set(call):
    data = pytest.importorskip("torch.utils.data")
    with pytest.raises(fl.UsageError, match=r"on its \.dataset"):
        call(data.DataLoader(Squares()))


def test_only_a_shuffle_that_can_change_nothing_warns(caplog):
    one = fl.sharded(lambda shard: range(9), 1)
    one.shuffle(buffer=4), fl.concat(one, one).shuffle(), fl.indexed(range(9)).filter(bool).shuffle()
    assert not caplog.records
    assert list(one.shuffle()) == list(range(9))
    assert "shuffle changes nothing" in caplog.text


def test_a_state_from_before_a_step_was_added_says_how_to_go_on():
    rows = fl.indexed(range(9))
    with pytest.raises(fl.Mismatch, match=r"no further step, where this one has shuffle.*set_epoch"):
        fl.load(rows.shuffle(), workers=0).load_state_dict(fl.load(rows, workers=0).state_dict())


@pytest.mark.parametrize("sample", [np.zeros(2), {"x": np.zeros(2)}, (np.zeros(2), np.ones(2))])
def test_a_list_of_samples_is_not_transposed_by_arrays(sample):
    for tree in ([sample] * 3, {"field": [sample] * 3}):
        with pytest.raises(fl.UsageError, match="rows or fields"):
            fl.arrays(tree)


def test_a_list_of_unlike_arrays_is_fields():
    assert list(fl.arrays([np.arange(2), np.full(2, 0.5)])) == [[0, 0.5], [1, 0.5]]


def test_a_loader_lives_as_long_as_its_pass_and_no_longer():
    before = set(psutil.Process().children())
    gc.disable()  # A cycle would keep the workers until some later collection.
    try:
        batches = iter(fl.load(fl.indexed(range(4)).batch(2), workers=1))
        assert next(batches).tolist() == [0, 1]
        (child,) = set(psutil.Process().children()) - before
        del batches
        assert not child.is_running()
    finally:
        gc.enable()
