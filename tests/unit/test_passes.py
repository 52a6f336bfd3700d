"""The rules for passes and saved states, on a loader in this process and on one that a broker serves."""

import asyncio
import json
import pickle
import signal
from itertools import islice

import numpy as np
import pytest
from cluster import Cluster

import feedline as fl
from feedline.consumer import checkpoint

PIPELINE = (
    fl.indexed(range(10)).map(lambda row: 100 * fl.context().epoch + row + fl.context().params.get("add", 0)).batch(4)
)


def epoch(number, start=0):
    """Worked out without Feedline."""
    rows = [100 * number + row for row in range(start, 10)]
    return [rows[at : at + 4] for at in range(0, len(rows), 4)]


def read(batches):
    return [batch.tolist() for batch in batches]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("passes"))
    try:
        cluster.start_broker()
        cluster.produce(train=PIPELINE)
        yield cluster
    finally:
        cluster.close()


@pytest.fixture(params=["in process", "served"])
def new(request, monkeypatch):
    if request.param == "in process":
        yield lambda **options: fl.load(PIPELINE, workers=0, **options)
        return
    cluster, loaders = request.getfixturevalue("served"), []
    monkeypatch.setenv("FEEDLINE_KEY_FILE", str(cluster.key_file))
    yield lambda **options: loaders.append(cluster.subscribe("train", **options)) or loaders[-1]
    for loader in loaders:
        loader.close()


def restored(new, state, **options):
    loader = new(**options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def test_each_for_is_one_epoch(new):
    loader = new()
    for number in range(3):
        assert (loader.epoch, loader.step, loader.samples, len(loader)) == (number, 3 * number, 10 * number, 3)
        assert [(loader.epoch, batch.tolist()) for batch in loader] == [(number, batch) for batch in epoch(number)]


def test_a_spare_iterator_moves_nothing(new):
    loader = new()
    _spare, used = iter(loader), iter(loader)
    assert read(used) == epoch(0)
    assert read(used) == []
    assert read(loader) == epoch(1)


def test_after_a_break_the_next_for_is_the_next_epoch_and_the_state_is_the_next_row(new):
    loader = new()
    for step, _ in enumerate(loader):
        if step == 1:
            break
    state = loader.state_dict()
    assert loader.epoch == 1
    assert read(loader) == epoch(1)
    assert read(restored(new, state)) == epoch(0, start=8)


@pytest.mark.parametrize("batch_size", [4, 5, 10])
def test_stopping_at_len_gives_whole_epochs(new, batch_size):
    loader = new(batch_size=batch_size)
    for number in range(4):
        batches = iter(loader)
        rows = np.concatenate([next(batches) for _ in range(len(loader))])
        assert rows.tolist() == list(range(100 * number, 100 * number + 10))


@pytest.mark.parametrize("keep_the_iterator", [False, True])
def test_a_peek_is_free_even_if_its_batch_is_changed(new, keep_the_iterator):
    loader = new()
    peeking = iter(loader)
    next(peeking)[:] = -1
    if not keep_the_iterator:
        del peeking
        assert (loader.step, loader.samples) == (0, 0)
        assert read(restored(new, loader.state_dict())) == epoch(0)
    assert read(loader) == epoch(0)
    next(iter(loader))
    assert read(loader) == epoch(1)


def test_peeking_in_a_loop_does_not_repeat_one_batch(new):
    loader = new()
    assert [next(iter(loader))[0] for _ in range(4)] == [0, 0, 100, 200]


def test_steps_go_across_epochs_and_a_for_takes_the_rest(new):
    loader = new()
    assert read(loader.steps(0)) == []
    assert read(loader.steps(1)) + read(loader.steps(3)) == epoch(0) + epoch(1)[:1]
    assert read(loader) == epoch(1, start=4)
    assert read(loader.steps(3)) == epoch(2)
    assert read(loader) == []
    assert read(islice(loader.steps(), 7)) == epoch(3) + epoch(4) + epoch(5)[:1]


def test_steps_after_a_break_skip_nothing(new):
    loader = new()
    read(islice(loader, 2))
    assert read(loader.steps(2)) == [epoch(0)[2], epoch(1)[0]]


def test_saving_at_the_edge_of_an_epoch(new):
    loader = new()
    for _ in loader:
        inside = loader.state_dict()
    first, second = restored(new, inside), restored(new, loader.state_dict())
    assert (first.epoch, first.step, first.samples) == (0, 3, 10)
    assert read(first) == []
    assert (first.epoch, second.epoch, second.step) == (1, 1, 3)
    assert read(first) == read(second) == epoch(1)


def test_setting_the_epoch_that_it_is_in_does_nothing(new):
    loader, seen = new(), []
    for batch in loader:
        loader.set_epoch(loader.epoch)
        seen.append(batch.tolist())
    assert seen == epoch(0)
    read(loader.steps(1))
    again = restored(new, loader.state_dict())
    again.set_epoch(again.epoch)
    assert read(again) == epoch(1, start=4)


def test_set_epoch_and_start_go_to_any_epoch(new):
    loader = new(start=7)
    assert (loader.epoch, read(loader)) == (7, epoch(7))
    for number in (2, 2, 9):
        loader.set_epoch(number)
        assert read(loader) == epoch(number)


def test_params_begin_with_the_next_epoch_and_are_saved(new):
    loader = new()
    read(loader.steps(1))
    loader.set_params(add=1000)
    for reader in (restored(new, loader.state_dict()), loader):
        assert read(reader) == epoch(0, start=4)
        assert read(reader) == epoch(11)


def test_a_state_can_be_loaded_into_the_loader_that_saved_it(new):
    loader = new()
    read(loader.steps(4))
    state = loader.state_dict()
    read(loader.steps(4))
    loader.load_state_dict(state)
    assert (loader.step, read(loader)) == (4, epoch(1, start=4))


def test_async_for_is_one_epoch(new):
    async def two_epochs(loader):
        return [[batch.tolist() async for batch in loader], [batch.tolist() async for batch in loader]]

    assert asyncio.run(two_epochs(new())) == [epoch(0), epoch(1)]


def test_nested_loops_on_one_loader_are_refused(new):
    loader = new()
    with pytest.raises(fl.UsageError, match="a loader for each loop"):
        for _ in loader:
            read(loader)


def test_a_closed_loader_gives_its_state_and_no_batch(new):
    with new() as loader:
        read(loader.steps(1))
    assert read(restored(new, loader.state_dict())) == epoch(0, start=4)
    with pytest.raises(fl.UsageError, match="closed"):
        read(loader)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(loader)


def test_a_collate_fn_gets_lists_and_its_error_loses_no_batch(new):
    failures = [KeyError("once")]

    def collate(samples):
        if samples[0] == 4 and failures:
            raise failures.pop()
        return samples

    loader = new(collate_fn=collate)
    batches = iter(loader)
    assert next(batches) == epoch(0)[0]
    with pytest.raises(KeyError):
        next(batches)
    assert list(loader) == epoch(0, start=4)


def test_to_torch_and_stats(new):
    torch = pytest.importorskip("torch")
    loader = new(to="torch")
    batches = list(loader)
    assert {batch.dtype for batch in batches} == {torch.int64} and read(batches) == epoch(0)
    stats = json.loads(json.dumps(loader.stats()))
    assert (stats["epoch"], stats["step"], stats["samples"]) == (1, 3, 10)


@pytest.mark.timeout(method="thread")  # The test has the alarm.
def test_a_signal_handler_may_save_or_raise_at_any_moment(new):
    loader, rows, saved = new(batch_size=1), [], []
    len(loader)
    busy, modules = False, [f"feedline.consumer.{name}" for name in ("loader", "connection", "passes", "position")]

    def handler(_, frame):
        nonlocal busy
        if not busy and frame.f_globals.get("__name__") in modules:
            busy = True
            state = loader.state_dict()
            cursor = checkpoint.parsed(state).cursor
            saved.append((10 * cursor.epoch + cursor.row, state["samples"], len(rows)))
            busy = False
            if len(saved) % 2 and not frame.f_code.co_flags & 0x20:  # A generator that is being dropped can't raise.
                raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 1e-4, 2.3e-4)
    try:
        while len(saved) < 150:
            try:
                for batch in loader.steps(50):
                    rows.append(batch.item())
            except KeyboardInterrupt:
                pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert all(row == samples == handed for row, samples, handed in saved)
    assert rows == [100 * (at // 10) + at % 10 for at in range(len(rows))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 4}, "no option 'batchsize'.*batch_size"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": "32"}, "batch_size must be a whole number"),
        ({"tail": "pad"}, "'even', 'drop', 'uneven'"),
        ({"to": "pandas"}, "to must be one of"),
        ({"start": "latest"}, "current"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size"),
        ({"timeout": -1}, "timeout must be"),
        ({"collate_fn": 3}, "collate_fn must be a function"),
        ({"workers": -1}, "workers must be"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(fl.UsageError, match=message):
        fl.load(PIPELINE, **options)


def test_a_state_survives_an_edited_map_and_nothing_that_moves_rows():
    def pipeline(rows=10, seed=0, step=abs):
        return fl.load(fl.indexed(range(rows)).shuffle(seed=seed).map(step).batch(4), workers=0)

    loader = pipeline()
    read(loader.steps(1))
    state, edited = loader.state_dict(), pipeline(step=lambda row: -row)
    edited.load_state_dict(state)
    assert read(-batch for batch in edited) == read(loader)
    for other in (pipeline(rows=11), pipeline(seed=1)):
        with pytest.raises(fl.Mismatch):
            other.load_state_dict(state)
    with pytest.raises(fl.Mismatch, match="format 99"):
        edited.load_state_dict({**state, "format": 99})
    for wrong in (None, {}, {"model": state}, {**state, "step": -1}):
        with pytest.raises(fl.UsageError, match="isn't a loader's state_dict"):
            edited.load_state_dict(wrong)
