"""What each source and step gives, with the expected rows written out, and what is refused."""

import io
import random
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline as fl
from feedline.producer.sources import sharded_columns


def numbers(count):
    return fl.indexed(range(count))


def shards_of(*lengths, **options):
    """Shard n holds 1000 n, 1000 n + 1, ..."""
    return fl.sharded(iter, [range(1000 * n, 1000 * n + length) for n, length in enumerate(lengths)], **options)


def listed(items):
    return [item.tolist() for item in items]


def epochs(pipeline, count, **options):
    loader = fl.load(pipeline, workers=0, **options)
    return [list(loader) for _ in range(count)]


class Striped(data.IterableDataset):
    def __iter__(self):
        for row in range(10):
            worker = data.get_worker_info()
            if row % worker.num_workers == worker.id:
                yield worker.id, row


def test_an_iterable_dataset_sees_its_shard():
    pipeline = fl.sharded(Striped(), 3, parallel=1).map(lambda row: (*row, data.get_worker_info() is None))
    assert list(pipeline) == [(row % 3, row, True) for row in range(10)]


class OwnIterator(data.IterableDataset):
    def __iter__(self):
        self.rows = iter(range(data.get_worker_info().id, 40, 4))
        return self

    def __next__(self):
        return next(self.rows), data.get_worker_info().seed


def test_each_shard_has_its_own_copy_of_an_iterable_dataset_and_a_new_seed_each_epoch():
    first, second = epochs(fl.sharded(OwnIterator(), 4, parallel=1), 2)
    assert [row for row, _ in first] == list(range(40)) and len({seed for _, seed in first + second}) == 8


@pytest.mark.parametrize("generator", [None, torch.Generator().manual_seed(3)])
def test_a_weighted_sampler_draws_anew_each_epoch_and_the_same_each_run(generator):
    pipeline = fl.indexed(range(3), sampler=data.WeightedRandomSampler([0, 1, 3], 2000, generator=generator))
    first, second = epochs(pipeline, 2)
    assert first != second and first == list(pipeline) and len(pipeline) == 2000
    assert Counter(first)[0] == 0 and 1400 < Counter(first)[2] < 1600


def test_a_samplers_own_seed_counts():
    def drawn(seed):
        return list(
            fl.indexed(range(50), sampler=data.RandomSampler(range(50), generator=torch.Generator().manual_seed(seed)))
        )

    assert drawn(1) == drawn(1) != drawn(2)


class Steered:
    def __len__(self):
        return 2

    def __iter__(self):
        return iter([fl.context().epoch, fl.context().params.get("hardest", 0)])


def test_a_sampler_sees_the_epoch_and_each_jobs_params():
    pipeline = fl.indexed(list("abcdef"), sampler=Steered())
    loader = fl.load(pipeline, workers=0)
    loader.set_params(hardest=5)
    assert [list(loader), list(loader)] == [["a", "f"], ["b", "f"]]
    assert list(pipeline) == ["a", "a"]


def test_a_sampler_that_does_not_repeat_is_an_error():
    class Unseeded(Steered):
        def __iter__(self):
            return iter(np.random.default_rng().integers(10**9, size=2))

    with pytest.raises(fl.FeedlineError, match="other indices each time"):
        list(fl.indexed(range(10**9), sampler=Unseeded()))


def test_padding_is_to_each_batchs_longest_row_with_a_value_for_each_leaf():
    rows = [{"tokens": np.arange(1, n + 1, dtype=np.int16), "labels": [7] * n, "id": n} for n in (1, 2, 3, 1)]
    for source in (fl.indexed(rows), fl.sharded(iter, [rows])):
        first, second = source.batch(2, pad={"tokens": 0, "labels": -100})
        assert first["tokens"].tolist() == [[1, 0], [1, 2]] and first["tokens"].dtype == np.int16
        assert second["labels"].tolist() == [[7, 7, 7], [7, -100, -100]] and second["id"].tolist() == [3, 1]
        assert [row["tokens"].shape for row in source] == [(1,), (2,), (3,), (1,)]
        lengths = fl.load(source, workers=0, batch_size=3, collate_fn=lambda rows: [len(r["labels"]) for r in rows])
        assert list(lengths) == [[1, 2, 3], [1]]
        with pytest.raises(fl.ShapeError, match=r"row 1 .*\['tokens'\] has shape \(2,\).*pad=0"):
            list(source.batch(2))


def test_buckets_by_rows_and_by_tokens():
    source = fl.indexed([[n] * n for n in (1, 5, 2, 9, 2, 4, 3, 1)])
    by_rows = [batch[:, 0].tolist() for batch in source.bucket(len, [2, 5], size=2)]
    assert by_rows == [[1, 2], [5, 4], [2, 1], [3], [9]]
    assert [batch.shape for batch in source.bucket(len, [2, 5], tokens=10)] == [(2, 5), (4, 2), (1, 3), (1, 9)]
    assert next(iter(source.bucket(len, [2], size=2, pad=-1))).tolist() == [[1, -1], [2, 2]]
    with pytest.raises(fl.RemoteError, match=r"length 9 exceeds tokens=8(.|\n)*row 3"):
        list(source.bucket(len, [2], tokens=8))
    with pytest.raises(fl.RemoteError, match="must return a whole number"):
        list(source.bucket(lambda row: 0.5, [2], size=8))


def test_whole_batches_are_dealt_to_ranks_as_they_are():
    pipeline = numbers(7).batch(2).map(lambda batch: batch * 10)
    assert [listed(fl.load(pipeline, workers=0, rank=rank, world_size=2)) for rank in (0, 1)] == [
        [[0, 10], [40, 50]],
        [[20, 30], [60]],
    ]
    with pytest.raises(fl.UsageError, match='tail="drop"'):
        list(fl.load(shards_of(8).batch(2, collate_fn=sum), workers=0, rank=0, world_size=2))


def test_windows_never_cross_shards():
    pipeline = shards_of(4, 2, 3, parallel=1)
    expected = [[0, 1, 2], [1, 2, 3], [2000, 2001, 2002]]
    blocks = sharded_columns(lambda shard: [np.array(shard)], [[0, 1, 2, 3], [1000], [2000, 2001, 2002]], parallel=1)
    for source in (pipeline, pipeline.apply(iter), pipeline.map_batches(abs), blocks):
        assert sorted(listed(source.window(3))) == sorted(listed(source.window(3).shuffle(buffer=1))) == expected
    assert listed(numbers(8).window(3, shift=2)) == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    assert len(list(numbers(5000).filter(bool).window(2))) == 4998


def test_any_step_can_follow_take():
    pipeline = shards_of(30, 8, 0, 20, 16, interleave=1, parallel=2).take(60)
    rows = list(pipeline)
    assert list(pipeline.filter(lambda row: True)) == rows and len(rows) == 60
    assert list(fl.concat(pipeline, numbers(2))) == [*rows, 0, 1]
    assert list(pipeline.batch(25, collate_fn=len)) == [25, 25, 10]
    first, second = epochs(pipeline.shuffle(buffer=60), 2)
    assert sorted(first) == sorted(second) == sorted(rows) and first != second
    assert [len(batch) for batch in shards_of(30, 30).batch(8).take(3)] == [8, 8, 8]


def test_shuffle_after_apply_mixes_rows_from_all_over_the_epoch():
    first, second = epochs(numbers(20_000).apply(iter).shuffle(buffer=100).take(64), 2)
    assert len({row // 4096 for row in first}) == 5 and first != second


def test_a_zip_of_shards_pairs_rows_or_says_that_it_cannot():
    blocks = sharded_columns(lambda n: [np.arange(3) + 1000 * n], 2, parallel=1)
    assert list(fl.zip(shards_of(3, 3, parallel=1), blocks)) == [(n, n) for n in (0, 1, 2, 1000, 1001, 1002)]
    with pytest.raises(fl.RemoteError, match="different numbers of rows"):
        list(fl.zip(shards_of(3, 5, parallel=1), shards_of(5, 3, parallel=1)))


def test_mix_keeps_its_proportions_and_repeats_small_sources_evenly():
    small, large = fl.indexed([-1, -2]), numbers(1000)
    rows = list(fl.mix([small, large], [1, 3], size=400))
    assert Counter(row for row in rows if row < 0) == {-1: 50, -2: 50}
    assert [row for row in rows if row >= 0] == list(range(300))
    assert len(fl.mix([fl.indexed([-1] * 10), large], [1, 3])) in range(40, 44)


def test_mixing_with_nothing():
    nothing, no_rows = numbers(0), shards_of(0, 0)
    for some in (numbers(3), shards_of(3)):
        for empty in (nothing, no_rows):
            assert list(fl.concat(empty, some)) == list(fl.concat(some, empty)) == [0, 1, 2]
            assert list(fl.mix([empty, some], [0, 1])) == list(fl.mix([some, empty], [1, 0])) == [0, 1, 2]
            for sources in ([empty, fl.concat(*[some] * 20)], [fl.concat(*[some] * 20), empty]):
                for size in (None, 50):
                    with pytest.raises(fl.FeedlineError, match="no rows"):
                        list(fl.mix(sources, size=size))


@pytest.mark.parametrize("source", [numbers(100), numbers(100).filter(bool), shards_of(*[10] * 10)])
def test_a_split_never_leaks(source):
    train, val = (epochs(part.shuffle(seed=1, buffer=5), 5) for part in source.split(0.8, 0.2))
    assert len({frozenset(rows) for rows in train}) == len({frozenset(rows) for rows in val}) == 1
    assert sorted(train[0] + val[0]) == sorted(source) and len(val[0]) in (19, 20)
    with pytest.raises(fl.UsageError, match="Split first"):
        source.shuffle().split(0.8, 0.2)


def fail_on_tens(row):
    if row % 10 == 0:
        raise OSError(f"bad row {row}")
    return row


@pytest.mark.parametrize("source", [numbers(600), shards_of(200, 200, 200)])
def test_skip_errors_counts_over_the_whole_epoch(source, caplog):
    loader = fl.load(source.map(fail_on_tens).skip_errors(60), workers=0)
    assert [len(list(loader)), len(list(loader))] == [540, 540]
    assert loader.stats()["skipped_errors"] == 120 and "bad row 10" in caplog.text
    with pytest.raises(fl.RemoteError, match=r"skip_errors\(59\).*bad row"):
        list(source.map(fail_on_tens).skip_errors(59))
    with pytest.raises(fl.RemoteError, match="bad row"):
        list(source.skip_errors(60).map(fail_on_tens))


def test_an_error_that_apply_catches_does_not_end_the_task_quietly():
    def forgiving(rows):
        try:
            yield from rows
        except OSError:
            return

    with pytest.raises(fl.RemoteError, match="bad row 0"):
        list(numbers(20).map(fail_on_tens).apply(forgiving))


def test_describe():
    rows = [{"x": np.full((n, 2), n, np.float32), "name": "a", "label": None if n == 2 else n} for n in (1, 2, 3)]
    described = fl.indexed(rows).batch(2).describe()
    x, label = described.fields["x"], described.fields["label"]
    assert (x.dtype, x.shape, x.min, x.max) == ("float32", (None, 2), 1, 3)
    values = [1, 2, 2, 3, 3, 3]
    assert (x.mean, x.std) == pytest.approx((np.mean(values), np.std(values)))
    assert (label.missing, label.mean, described.fields["name"].dtype) == (1, 2, "str")
    assert repr(described).startswith("3 rows of 3\nfield")
    assert repr(shards_of(900, 900).describe()).startswith("1000 rows of an unknown number")


def draws(_):
    return fl.context().rng.random(), random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()


@pytest.mark.parametrize("size", [1, 4])
def test_map_batches_repeats_its_random_numbers(size):
    pipeline = fl.arrays(np.zeros(50)).map_batches(lambda rows: np.random.random(len(rows)), size=size)
    assert list(pipeline) == list(pipeline) and len(set(pipeline)) == 50


def test_iterating_leaves_the_callers_generators_alone():
    def seeded():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seeded()
    expected = draws(0)[1:]
    seeded()
    list(numbers(5).map(draws)), list(shards_of(5, 5).map(draws))
    assert draws(0)[1:] == expected


@dataclass
class Example:
    values: np.ndarray


def add_one(row):
    row += 1
    return row


def test_a_step_may_change_its_sample_in_place():
    x = np.zeros((5, 2))
    examples = fl.indexed([Example(row) for row in x]).map(lambda example: example.values.__iadd__(1))
    sources = [fl.arrays(x), fl.indexed(x), fl.sharded(iter, [x]), fl.indexed(x).filter(lambda row: True)]
    for pipeline in [examples, *(s.map(add_one) for s in sources), *(s.map_batches(add_one) for s in sources)]:
        np.testing.assert_array_equal(epochs(pipeline, 3), np.ones((3, 5, 2)))
        assert not x.any()


@pytest.mark.parametrize("wrap", [lambda buffer: buffer, Example])
@pytest.mark.parametrize("width", [2, 2000])
def test_a_generator_may_reuse_its_buffer(wrap, width):
    def refill(start):
        buffer = np.zeros(width)
        for row in range(start, start + 40):
            buffer[:] = row
            yield wrap(buffer)

    def unwrapped(pipeline):
        return pipeline.map(lambda example: example.values) if wrap is Example else pipeline

    for source in (fl.sharded(refill, [0, 40]), fl.indexed([0, 40]).flat_map(refill)):
        for pipeline in (source, source.shuffle(buffer=30), source.apply(list), source.take(80).shuffle(buffer=9)):
            for batches in (unwrapped(pipeline).batch(7), unwrapped(pipeline).bucket(len, [4], size=7)):
                assert sorted(np.concatenate(list(batches))[:, -1]) == list(range(80))


def test_a_source_is_not_read_past_an_object_that_cannot_be_copied():
    def elements(text):
        for _, element in ElementTree.iterparse(io.StringIO(text)):
            if element.tag == "row":
                yield element
                element.clear()

    text = "<rows>" + "".join(f"<row>{n}</row>" for n in range(9)) + "</rows>"
    assert list(fl.sharded(elements, [text]).map(lambda element: int(element.text))) == list(range(9))
    assert list(fl.sharded(groupby, ["aabccc"]).map(lambda group: "".join(group[1]))) == ["aa", "b", "ccc"]

    def mostly_numbers(text):
        for element in elements(text):
            yield element if element.text in "2567" else int(element.text)

    assert list(fl.sharded(mostly_numbers, [text]).map(lambda row: int(getattr(row, "text", row)))) == list(range(9))


REFUSALS = {
    "use fl.sharded": lambda: fl.indexed(iter([])),
    r"fl.sharded\(dataset, count\)": lambda: fl.indexed(type("Sized", (Striped,), {"__len__": lambda _: 1})()),
    "use fl.arrays": lambda: fl.indexed({"x": [1], "y": [2]}),
    "single indices": lambda: fl.indexed([1], sampler=data.BatchSampler([0], 1, False)),
    "other ranks' rows": lambda: fl.indexed([1, 2], sampler=data.DistributedSampler([1, 2], 2, 0)),
    "same number of rows": lambda: fl.arrays((np.zeros(2), np.zeros(3))),
    "sorted.glob": lambda: fl.sharded(iter, "tok/*"),
    "matched no files": lambda: fl.sharded(iter, []),
    "without calling it": lambda: numbers(3).map(3),
    "already in batches": lambda: numbers(3).batch(2).batch(2),
    "not both": lambda: numbers(3).batch(2, pad=0, collate_fn=list),
    "pad must be a number": lambda: numbers(3).batch(2, pad="x"),
    "needs size=": lambda: numbers(3).bucket(len, [1]),
    "rising lengths": lambda: numbers(3).bucket(len, [2, 1], size=1),
    "Put window before": lambda: shards_of(3).shuffle(buffer=2).window(2),
    "Give it buffer=": lambda: shards_of(3).take(2).shuffle(),
    "Split first": lambda: shards_of(3, 3).take(2).split(0.5, 0.5),
    "leaves a part empty": lambda: numbers(10).split(0.99, 0.01),
    "Use more shards": lambda: shards_of(3, 3).split(0.9, 0.1),
    "add up to 1": lambda: numbers(10).split(90, 10),
    "Put skip_errors before": lambda: numbers(3).map_batches(abs).skip_errors(1),
    "shift the other": lambda: fl.zip(shards_of(1), shards_of(1)).skip_errors(1),
    "Cut the longer": lambda: fl.zip(numbers(3), numbers(4)),
    "same number of shards": lambda: fl.zip(shards_of(*[1] * 7, parallel=2), shards_of(*[1] * 8, parallel=2)),
    "Put such steps after zip": lambda: fl.zip(numbers(3), shards_of(3)),
    "Put batch after concat": lambda: fl.concat(numbers(3).batch(2), numbers(3)),
    "needs 2 weights": lambda: fl.mix([numbers(3), numbers(3)], 0.5),
}


@pytest.mark.parametrize("advice", REFUSALS)
def test_what_has_no_meaning_is_refused_as_it_is_built(advice):
    with pytest.raises(fl.FeedlineError, match=advice):
        REFUSALS[advice]()
