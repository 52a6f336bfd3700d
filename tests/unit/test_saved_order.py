"""The order of rows, which saved states rest on: its values, its quality, and which edits change it."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from scipy import stats

import feedline as fl
from feedline.producer.permutation import permute
from feedline.producer.sources import sharded_columns


def shards_of(*lengths, **options):
    return fl.sharded(iter, [range(100 * n, 100 * n + length) for n, length in enumerate(lengths)], **options)


def test_lanes_take_turns_of_eight_rows():
    expected = [*range(8), *range(100, 103), *range(8, 18), *range(300, 308), 400, 308]
    assert list(shards_of(18, 3, 0, 9, 1, interleave=1, parallel=2)) == expected


def test_a_tasks_shards_take_turns_of_one_row():
    assert list(shards_of(3, 1, 2, 2, interleave=2, parallel=1)) == [0, 100, 1, 2, 200, 300, 201, 301]


# A change to any of these needs a new state format.
PINNED = [
    (fl.indexed(range(10)).shuffle(seed=0), [8, 6, 3, 0, 5, 7]),
    (fl.indexed(range(10**9)).shuffle(seed=7), [435157687, 747295432, 463683744, 676072842, 164463633, 73876302]),
    (fl.indexed(range(100_000)).split(0.9, 0.1, seed=2)[1], [59685, 51789, 10503, 97662, 4379, 72782]),
    (shards_of(*[1] * 10).shuffle(seed=1), [200, 0, 800, 900, 400, 600]),
    (shards_of(20).shuffle(seed=1, buffer=5), [4, 2, 1, 6, 3, 0]),
    (fl.mix([fl.indexed([0]), fl.indexed([1])], [1, 2], size=1000, seed=3), [0, 0, 1, 0, 0, 1]),
    (shards_of(40).filter(lambda _: fl.context().rng.random() < 0.5), [3, 6, 10, 11, 13, 15]),
    (fl.sharded(lambda _: fl.context().rng.integers(100, size=6), 1), [1, 82, 97, 56, 29, 81]),
    (fl.sharded(lambda _: [random.randrange(100) for _ in range(6)], 1), [13, 24, 85, 29, 66, 30]),
]


@pytest.mark.parametrize(("pipeline", "rows"), PINNED)
def test_seeded_orders_keep_their_values(pipeline, rows):
    assert list(pipeline.take(6)) == rows


def test_a_state_of_format_1_is_written_and_read_as_before():
    state = {
        "format": 1,
        "order": [
            ["sharded(iter, 5 shards, interleave=1, parallel=2, shuffled with seed 5)", "cca5833e71ee"],
            ["filter(bool)", "1229946bb7e2"],
            ["shuffle(seed=5, buffer=4)", "48f2a30cd0eb"],
        ],
        "python": "3.11",
        "cursor": {
            "epoch": 0,
            "params": "{}",
            "row": 10,
            "next_task": 2,
            "open": [[1, 2, 247688959], [0, 8, 558387298]],
            "skipped": [],
        },
        "next_params": "{}",
        "step": 2,
        "samples": 10,
    }
    pipeline = shards_of(18, 3, 0, 9, 1, interleave=1, parallel=2).filter(bool).shuffle(seed=5, buffer=4).batch(5)
    saving, loading = fl.load(pipeline, workers=0), fl.load(pipeline, workers=0)
    list(saving.steps(2))
    assert {**saving.state_dict(), "python": state["python"]} == state
    loading.load_state_dict(state)
    assert np.concatenate(list(loading)).tolist() == [
        2,
        4,
        5,
        7,
        6,
        8,
        306,
        9,
        11,
        10,
        13,
        14,
        15,
        12,
        16,
        17,
        400,
        100,
        101,
        102,
    ]


@pytest.mark.parametrize("length", [1, 2, 2**14, 2**14 + 1, 100_003])
def test_a_shuffle_is_a_permutation_however_it_is_asked_for(length):
    whole = permute(np.arange(length), length, 5)
    assert np.array_equal(np.sort(whole), np.arange(length))
    pieces = [permute(piece, length, 5) for piece in np.array_split(np.arange(length), 300)]
    assert np.array_equal(np.concatenate(pieces), whole)


def looks_uniform(cells, count):
    return 1e-4 < stats.chisquare(np.bincount(cells, minlength=count)).pvalue < 1 - 1e-4


def test_every_order_of_a_few_rows_is_as_likely():
    loader = fl.load(fl.arrays(np.arange(4)).shuffle().batch(4), workers=0)
    assert looks_uniform(np.unique(list(loader.steps(1200)), axis=0, return_inverse=True)[1].ravel(), 24)


@pytest.mark.parametrize("length", [16_000, 50_000, 10**9])
@pytest.mark.parametrize("seed", range(3))
def test_a_shuffle_shows_no_pattern(length, seed):
    loader = fl.load(fl.indexed(range(length)).shuffle(seed).take(16_000).batch(16_000), workers=0)
    rows, next_epoch = loader.steps(2)
    tenths = rows * 10 // length
    assert looks_uniform(tenths[::2] * 10 + tenths[1::2], 100), "neighbours"
    assert looks_uniform(rows[::2] % 10 * 10 + rows[1::2] % 10, 100), "neighbours' last digits"
    assert looks_uniform(np.diff(rows) % length * 100 // length, 100), "gaps"
    assert stats.chi2_contingency(np.histogram2d(rows, np.arange(16_000))[0]).pvalue > 1e-4, "position"
    assert stats.chi2_contingency(np.histogram2d(rows, next_epoch)[0]).pvalue > 1e-4, "epochs"


def in_blocks(shard):
    return np.array_split(np.arange(1000 * shard, 1000 * shard + 300), [1, 2, 40, 41, 250])


@pytest.mark.parametrize("buffer", [1, 30, 500, 10_000])
def test_a_buffer_shuffles_blocks_as_it_does_rows_and_holds_no_more_than_asked(buffer):
    blocks = sharded_columns(in_blocks, 1)
    rows = np.array(list(blocks.shuffle(buffer=buffer)))
    assert rows.tolist() == list(blocks.map(int).shuffle(buffer=buffer)) and sorted(rows) == list(range(300))
    early = (rows - np.arange(300)).max()
    assert min(buffer, 300) * 0.8 - 1 <= early < buffer


class Billion:
    made = 0

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        Billion.made += 1
        return index


def test_a_billion_rows_start_at_once_and_resume_for_the_same_cost():
    pipeline = fl.indexed(Billion()).shuffle().batch(100)

    def cost(state):
        loader, Billion.made = fl.load(pipeline, workers=0), 0
        tracemalloc.start()
        loader.load_state_dict(state)
        rows = np.concatenate(list(loader.steps(5)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(set(rows)) == 500 and Billion.made < 20_000 and peak_bytes < 100e6
        return loader.state_dict()["cursor"]["row"]

    state = fl.load(pipeline, workers=0).state_dict()
    assert cost(state) == 500
    state["cursor"]["row"] = 950_000_000
    assert cost(state) == 950_000_500


def random_rows(shard):
    return (100 * shard + row for row in range(60) if random.random() < 0.8)


def by_chance(row):
    return fl.context().rng.random() < 0.7


def in_random_order(rows):
    return fl.context().rng.permutation(list(rows))


def noisy(rows):
    fl.context().rng.random(3), random.random(), np.random.random()
    return rows


SOURCES = {
    "indexed": fl.indexed(range(600)),
    "sharded": fl.sharded(random_rows, 5, interleave=2, parallel=2),
    "blocks": sharded_columns(in_blocks, 3, parallel=2),
}
STEPS = {
    "shuffle": lambda p: p.shuffle(seed=1, buffer=20),
    "filter": lambda p: p.filter(by_chance),
    "flat_map": lambda p: p.flat_map(lambda row: [row] * fl.context().rng.integers(3)),
    "apply": lambda p: p.apply(in_random_order),
    "take": lambda p: p.take(150).filter(bool).shuffle(buffer=8),
    "concat": lambda p: fl.concat(p, SOURCES["blocks"]).shuffle(buffer=20),
    "mix": lambda p: fl.mix([p, SOURCES["sharded"]], size=400),
}


def saved_and_rest(pipeline):
    loader = fl.load(pipeline.batch(9), workers=0)
    list(loader.steps(5))
    return json.loads(json.dumps(loader.state_dict())), np.concatenate(list(loader)).tolist()


def resumed(pipeline, state):
    loader = fl.load(pipeline.batch(4), workers=0)
    loader.load_state_dict(state)
    return np.concatenate(list(loader)).tolist()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("source", SOURCES)
def test_adding_or_removing_a_map_never_voids_a_state(source, step):
    start, then = SOURCES[source], STEPS[step]
    state, rest = saved_and_rest(then(start))
    for add in (lambda p: p.map(noisy), lambda p: p.map_batches(noisy, size=7)):
        for edited in (then(add(start)), add(then(start))):
            assert resumed(edited, state) == rest
            assert resumed(then(start), saved_and_rest(edited)[0]) == rest


def test_fixing_a_map_changes_only_the_values():
    for start in SOURCES.values():
        state, rest = saved_and_rest(start.map(lambda row: row + 1).shuffle(buffer=9))
        assert resumed(start.map(lambda row: row - 1).shuffle(buffer=9), state) == [row - 2 for row in rest]


def test_a_map_with_a_generator_of_its_own_leaves_the_sources_alone():
    deep, shallow = {"generators": [random.Random()]}, random.Random()
    source = fl.sharded(lambda _: [row for row in range(200) if deep["generators"][0].random() < 0.5], 1)
    state, rest = saved_and_rest(source)
    assert resumed(source.map(lambda row: row + int(shallow.random())), state) == rest


def above(least):
    return lambda row: row > least


ROWS, SHARDS = SOURCES["indexed"], SOURCES["sharded"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (ROWS, fl.indexed(range(601))),
        (ROWS, fl.indexed(range(1, 601))),
        (fl.arrays(np.arange(600)), fl.arrays(np.arange(600)[::-1])),
        (fl.indexed(range(99), sampler=range(99)), fl.indexed(range(99), sampler=range(98, -1, -1))),
        (ROWS, ROWS.shuffle()),
        (ROWS.shuffle(0), ROWS.shuffle(1)),
        (ROWS.split(0.5, seed=0)[0], ROWS.split(0.5, seed=1)[0]),
        (ROWS.filter(above(1)), ROWS.filter(above(2))),
        (ROWS.take(100), ROWS.take(200)),
        (fl.mix([ROWS, ROWS], [1, 2]), fl.mix([ROWS, ROWS], [1, 3])),
        (SHARDS, fl.sharded(random_rows, [0, 1, 2, 3, 5], interleave=2, parallel=2)),
        (SHARDS, fl.sharded(lambda shard: range(60), 5, interleave=2, parallel=2)),
        (SHARDS, fl.sharded(random_rows, 5, interleave=2, parallel=3)),
        (SHARDS.shuffle(0), SHARDS.shuffle(1)),
        (SHARDS.shuffle(buffer=10), SHARDS.shuffle(buffer=20)),
        (SHARDS, SHARDS.filter(bool)),
        (SHARDS.flat_map(lambda row: [row]), SHARDS.flat_map(lambda row: [row, row])),
        (SHARDS.apply(iter), SHARDS.apply(sorted)),
        (SHARDS.window(2), SHARDS.window(2, shift=2)),
        (SHARDS.take(100), SHARDS.take(200)),
    ],
)
def test_changing_the_source_a_seed_or_a_step_that_counts_is_a_mismatch(before, after):
    state, _ = saved_and_rest(before)
    with pytest.raises(fl.Mismatch):
        fl.load(after, workers=0).load_state_dict(state)
