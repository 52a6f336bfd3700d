"""Plain iteration takes a shorter way than loaders do, and must end at the same rows."""

import logging
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import feedline as fl

KEPT = np.random.default_rng(0), random.Random(0), np.random.RandomState(0)


def draws():
    """Odd numbers of normal draws leave a second one waiting in the generator."""
    ours = [random.random(), random.gauss(0, 1), np.random.normal(), torch.rand(()).item(), fl.context().rng.random()]
    return [*ours, KEPT[0].random(), KEPT[1].gauss(0, 1), KEPT[2].normal()]


def outcome(batches):
    rows = []
    try:
        for batch in batches:
            rows.append(batch)
    except fl.RemoteError as error:
        rows.append((str(error).splitlines()[0], error.origin))
    return rows


def shard(spec):
    number, length, fails = spec
    for row in range(length):
        yield 100 * number + row, draws()
    if fails:
        raise OSError(f"shard {number} is cut short")


def picky(row):
    if row[0] % 37 == 36:
        raise ValueError(row[0])
    return row


STEPS = [
    lambda p: p.map(lambda row: (row[0], np.add(row[1], draws()))),
    lambda p: p.filter(lambda row: sum(draws()) > 2),
    lambda p: p.flat_map(lambda row: [row] * random.randrange(3)),
    lambda p: p.shuffle(3, buffer=20),
    lambda p: p.map(picky),
    lambda p: p.map(picky).skip_errors(3),
    lambda p: p.take(50),
    lambda p: fl.concat(p, fl.indexed([(n, [0.0] * 8) for n in range(300)]).filter(lambda row: random.random() < 0.5)),
]


@pytest.mark.parametrize("seed", range(4))
def test_it_gives_a_loaders_rows_random_numbers_and_errors(seed, caplog):
    caplog.set_level(logging.ERROR, "feedline")
    pick, endings = random.Random(seed), set()
    for _ in range(60):
        lengths = pick.choices([0, 1, 7, 8, 8, 9, 16, 16, 24, 45], k=pick.randint(1, 9))
        specs = [(number, length, pick.random() < 0.04) for number, length in enumerate(lengths)]
        pipeline = fl.sharded(shard, specs, interleave=pick.choice([1, 1, 2]), parallel=pick.choice([1, 2, 3, 64]))
        for step in pick.sample(STEPS, pick.randint(0, 3)):
            pipeline = step(pipeline)
        pipeline = pipeline.batch(size) if (size := pick.choice([None, 1, 5, 32])) else pipeline
        plain = outcome(pipeline)
        np.testing.assert_equal(plain, outcome(fl.load(pipeline, workers=0)), err_msg=f"{pipeline} of {specs}")
        endings.add(bool(plain) and isinstance(plain[-1][0], str))
    assert endings == {True, False}


@pytest.mark.parametrize("size", [1, 4, 50])
@pytest.mark.parametrize(
    "row",
    [
        lambda n: "é" * (n % 5),
        lambda n: {"text": str(n), "blob": bytes(n % 3), "label": n if n % 7 else None},
        lambda n: None if n == 0 else "text" if n < 100 else n / 2,
        lambda n: (torch.full((2,), n), torch.tensor(n if n < 90 else n / 2), torch.tensor(n % 2 == 0)),
        lambda n: torch.full((2000,), float(n), requires_grad=n == 70),
        lambda n: np.full((3 if n // 40 % 2 else n % 5, 200), n),
        lambda n: {"a": n, "b": -n} if n < 100 else {"a": n, "c": -n},
        lambda n: (n,) * (1 + n // 100),
    ],
)
def test_kept_batches_equal_a_loaders_whatever_their_fields(row, size):
    pipeline = fl.indexed(range(200)).map(row).batch(size, pad=0)
    assert repr(list(pipeline)) == repr(list(fl.load(pipeline, workers=0)))


def test_padded_batches_are_not_overwritten_by_later_ones():
    lengths = [3 if n // 200 % 2 else n % 4 for n in range(4000)]
    batches = list(fl.indexed(range(4000)).map(lambda n: np.full((lengths[n], 2000), n + 1)).batch(20, pad=0))
    sums = np.concatenate([batch.sum(axis=(1, 2)) for batch in batches])
    assert sums.tolist() == [2000 * length * (n + 1) for n, length in enumerate(lengths)]
    assert all(batch.flags.writeable and batch.flags.aligned for batch in batches)


@pytest.mark.parametrize("step", [lambda p: p, lambda p: p.skip_errors(1)])
def test_a_break_closes_the_generators(step):
    closed = []

    def endless(number):
        try:
            while True:
                yield number
        finally:
            closed.append(number)

    for _ in step(fl.sharded(endless, 3)).batch(24):
        break
    assert sorted(closed) == [0, 1, 2]


def test_rows_repeat_when_user_code_imports_torch_halfway():
    script = """
import feedline as fl

def shard(number):
    for row in range(40):
        yield 100 * number + row + (__import__("torch").rand(()).item() if row > 20 else 0.0)

first, again = (list(fl.sharded(shard, 3)) for _ in range(2))
assert first == again and len(set(map(int, first))) == 120
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_data_set_of_nothing_but_errors_is_not_read_to_its_end():
    with pytest.raises(fl.RemoteError, match=r"than skip_errors\(600\) allows. ZeroDivisionError"):
        next(iter(fl.indexed(range(10**12)).map(lambda row: row / 0).skip_errors(600)))


@pytest.mark.parametrize("missing", [{0}, {1}, {3}, {1, 3}, {0, 1, 2, 3}])
@pytest.mark.parametrize("parallel", [1, 64])
@pytest.mark.parametrize("rows", [8, 100])
def test_a_shard_that_fails_before_its_first_row_is_logged_and_counted(missing, parallel, rows, caplog):
    def read(number):
        if number in missing:
            raise FileNotFoundError(number)
        return range(rows)

    pipeline = fl.sharded(read, 4, parallel=parallel, interleave=1).skip_errors(10).batch(8)
    loader = fl.load(pipeline, workers=0)
    for batches in (pipeline, loader):
        caplog.clear()
        assert sum(map(len, batches)) == rows * (4 - len(missing))
        logged = re.findall(r"skipped 'sample 0 of shard (\d)[^']*'(?: and (\d) more)?", caplog.text)
        assert int(logged[0][0]) == min(missing)
        assert sum(1 + int(more or 0) for _, more in logged) == len(missing)
    assert loader.stats()["skipped_errors"] == len(missing)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, TimeoutError])
def test_a_signal_in_the_middle_of_a_row_keeps_its_own_error(interrupt):
    def raising_at(count):
        def trace(frame, event, _):
            nonlocal count
            if frame.f_code.co_name != "fill" or "v0" not in frame.f_code.co_varnames:
                return None
            if (count := count - 1) == 0:
                raise interrupt("the signal")
            return trace

        return trace

    pipeline = fl.indexed([(np.full(n % 3, n), np.full((n % 2, 2), n), n, str(n)) for n in range(200)]).batch(5, pad=0)
    whole = list(pipeline)
    for line in range(500, 540):
        batches = []
        sys.settrace(raising_at(line))
        try:
            with pytest.raises(
                KeyboardInterrupt if interrupt is KeyboardInterrupt else fl.RemoteError, match="the signal"
            ):
                batches.extend(pipeline)
        finally:
            sys.settrace(None)
        np.testing.assert_equal(batches, whole[: len(batches)])


@pytest.mark.parametrize("small_rows", [0, 17, 85])
def test_a_source_is_not_read_far_ahead_once_its_rows_are_large(small_rows):
    made, large = [], np.ones(2**23)

    def growing(_):
        for row in range(small_rows + 6):
            made.append(row)
            yield large[: 1 if row < small_rows else None]

    ahead = list(fl.sharded(growing, 1).map(lambda row: len(made)))
    assert ahead[small_rows:] == list(range(small_rows + 1, small_rows + 7))
