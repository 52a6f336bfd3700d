"""How an epoch's rows are dealt to ranks, and how ranks are found."""

import json
import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.consumer.ranks import Ranks, find_ranks


def ranks_of(pipeline, size, state=None, **options):
    loaders = [fl.load(pipeline, workers=0, rank=rank, world_size=size, **options) for rank in range(size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def sizes(rows, batch, ranks, **options):
    return [list(map(len, loader)) for loader in ranks_of(fl.arrays(np.arange(rows)).batch(batch), ranks, **options)]


def in_order(steps_by_rank):
    return [row for step in zip(*steps_by_rank, strict=True) for batch in step for row in batch.tolist()]


def test_one_rank_gets_a_short_last_batch():
    assert sizes(100, 32, 1) == [[32, 32, 32, 4]]


def test_ranks_share_the_last_rows_and_borrow_only_if_they_must():
    assert sizes(20, 4, 4) == [[4, 1]] * 4
    assert sizes(21, 4, 4) == [[4, 2], [4, 1], [4, 1], [4, 1]]
    assert sizes(35, 4, 4) == [[4, 3, 3], [4, 3, 2], [4, 2, 2], [4, 2, 2]]


def test_the_other_tails():
    assert sizes(35, 4, 4, tail="drop") == [[4, 4]] * 4
    assert sizes(35, 4, 4, tail="uneven") == [[4, 4, 1], [4, 4, 1], [4, 4, 1], [4, 4]]
    assert sizes(3, 4, 4, tail="uneven") == [[1], [1], [1], []]


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_validation_counts_every_row_once(ranks):
    loaders = ranks_of(fl.arrays(np.arange(21)).batch(4), ranks)
    assert in_order(map(list, loaders)) == list(range(21))


@pytest.mark.parametrize(
    ("pipeline", "numbers"),
    [
        (fl.arrays(np.arange(3)).batch(4), "3 rows.*4 ranks"),
        (fl.arrays(np.arange(10)).batch(1), "10 samples.*4 ranks"),
        (fl.arrays(np.arange(10)), "10 samples.*4 ranks"),
        (fl.arrays(np.arange(20)).batch(4, collate_fn=sum), "5 samples or whole batches.*4 ranks"),
        (fl.arrays(np.arange(16)).filter(bool), "4 ranks.*isn't known ahead"),
    ],
)
def test_what_arithmetic_forbids_is_refused_on_every_rank_before_the_first_batch(pipeline, numbers):
    for loader in ranks_of(pipeline, 4):
        with pytest.raises(fl.UsageError, match=f'{numbers}.*"drop".*"uneven"'):
            next(iter(loader))


def test_steps_of_an_empty_epoch_are_an_error():
    for loader in ranks_of(fl.arrays(np.arange(10)).filter(lambda _: False).batch(2), 2):
        with pytest.raises(fl.FeedlineError, match="would never end"):
            list(loader.steps(5))


def test_a_resume_with_fewer_rows_than_ranks_goes_on_and_counts_them(caplog):
    pipeline = fl.arrays(np.arange(10)).batch(4)
    (first,) = ranks_of(pipeline, 1)
    list(first.steps(2))
    with caplog.at_level(logging.WARNING, "feedline"):
        loaders = ranks_of(pipeline, 3, first.state_dict())
        assert in_order([list(loader.steps(1)) for loader in loaders]) == list(range(10))
    assert [(loader.epoch, loader.stats()["rows_passed_over"]) for loader in loaders] == [(1, 2)] * 3
    assert "2 rows left in epoch 0, too few for 3 ranks" in caplog.text


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 150),
    known_length=st.booleans(),
    legs=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 9), st.integers(0, 8)), min_size=1, max_size=4),
)
def test_every_row_once_and_equal_steps_through_any_resumes(rows, known_length, legs):
    """Each leg has its ranks and batch size, and resumes from the one before. The last reads to the end."""
    pipeline = fl.arrays(np.arange(rows)).shuffle(seed=rows)
    pipeline = pipeline if known_length else pipeline.filter(lambda _: True)
    expected, seen, state = [int(row) for row in pipeline], [], None
    assert sorted(expected) == list(range(rows))
    for leg, (ranks, batch, most_steps) in enumerate(legs, 1):
        left = rows - len(seen)
        uneven_singles = batch == 1 and ranks > 1 and (not known_length or (left >= ranks and left % ranks))
        if uneven_singles or rows == left < ranks:
            with pytest.raises(fl.UsageError, match="uneven"):
                list(ranks_of(pipeline, ranks, state, batch_size=batch)[-1])
            return
        loaders = ranks_of(pipeline, ranks, state, batch_size=batch)
        passes = list(map(iter, loaders))
        limit = range(rows + 1 if leg == len(legs) else most_steps)
        steps = [[batch for _, batch in zip(limit, batches)] for batches in passes]
        assert all(0 < len(rows_of_step) <= batch for its in steps for rows_of_step in its)
        seen += in_order(steps)
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        if known_length and left == rows and loaders[0].epoch:
            assert [len(loader) for loader in loaders] == list(map(len, steps))
        if loaders[0].epoch:
            passed_over = left if left < ranks else 0
            assert loaders[0].stats()["rows_passed_over"] == passed_over
            assert seen == expected[: rows - passed_over]
            return
    raise AssertionError("the epoch didn't end")


@pytest.mark.parametrize(
    ("environment", "found"),
    [
        ({}, Ranks(0, 1)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, Ranks(0, 1)),
        ({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, Ranks(5, 8, True, 4)),
        ({"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"}, Ranks(5, 8, True, 8)),
        ({"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "head"}, Ranks(5, 8, True, 1)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, Ranks(1, 2, True, 1)),
        (
            {
                "SLURM_PROCID": "7",
                "SLURM_STEP_NUM_TASKS": "9",
                "SLURM_STEP_TASKS_PER_NODE": "2(x3),3",
                "SLURM_NODEID": "3",
            },
            Ranks(7, 9, True, 3),
        ),
    ],
)
def test_ranks_come_from_the_launcher(monkeypatch, environment, found):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert find_ranks(None, None) == found
    assert find_ranks(None, 1) == Ranks(0, 1)
    assert find_ranks(1, 3) == Ranks(1, 3)


def test_ranks_are_found_at_first_use(monkeypatch):
    loader = fl.load(fl.arrays(np.arange(8)).batch(2), workers=0)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [batch.tolist() for batch in loader] == [[2, 3], [6, 7]]


@pytest.mark.parametrize(("given", "missing"), [({"rank": 1}, "world_size"), ({"world_size": 2}, "rank")])
def test_half_of_a_rank_is_refused(given, missing):
    with pytest.raises(fl.UsageError, match=f"pass {missing}="):
        len(fl.load(fl.arrays(np.arange(8)), workers=0, **given))
