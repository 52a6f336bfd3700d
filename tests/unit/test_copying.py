"""The quick ways that rows are copied give what the plain ways give."""

from itertools import islice
from pprint import pformat

import ml_dtypes
import numpy as np
import pytest

import feedline as fl
from feedline.producer.packer import Packer
from feedline.protocol.batch import collate
from feedline.protocol.buffers import BufferPool
from feedline.protocol.chunk import Layout, NoRoom, Slot, read_chunk
from feedline.protocol.gather import Gather
from feedline.protocol.space import Space
from feedline.protocol.tree import samples, tabulate


def as_lists(rows):
    return [[np.asarray(field).tolist() for field in row] for row in rows]


@pytest.mark.parametrize("rows", [1, 7, 5000])
def test_arrays_in_any_memory_order_keep_their_values(rows):
    grid = np.arange(60).reshape(6, 10)
    ways = [lambda n: (grid + n)[:3, :2].copy(), lambda n: (grid + n)[::2, :2], lambda n: (grid + n)[:2, :3].T]
    for first in range(3):
        made = [(ways[(first + n) % 3](n), np.arange(n % 9 + 2)[:: 1 + n % 2]) for n in range(rows)]
        table, error = Packer().pack(iter(made), rows, 2**30)
        assert error is None
        assert as_lists(samples(table)) == as_lists(made)


def test_a_chunk_with_fewer_rows_than_its_slot_has_no_gaps():
    made = [(np.full(2000, n), np.full(3, -n), n) for n in range(5)]
    memory = np.zeros(2**24, np.uint8)
    slot = Slot(memory)
    table, _ = Packer().pack(iter(made), 1000, 2**30, slot.empty)
    size = slot.write(table)
    assert size < table.nbytes + 1024
    assert as_lists(samples(read_chunk(memory[:size]))) == as_lists(made)


def test_a_table_that_outgrows_its_slot_is_left_whole():
    made = [(np.full(8, n), np.full(8, -n), "x" * 9000) for n in range(5)]
    slot = Slot(np.zeros(20_000, np.uint8))
    table, _ = Packer().pack(iter(made), 100, 2**30, slot.empty)
    with pytest.raises(NoRoom):
        slot.write(table)
    assert as_lists(samples(table)) == as_lists(made)


ODD_PARTS = {
    "alike": lambda n: (np.full(300, n), n),
    "shape": lambda n: (np.full(301, n), n),
    "dtype": lambda n: (np.full(300, n, np.float64), n),
    "ragged": lambda n: (np.full(300 + n % 2, n), n),
    "label": lambda n: (np.full(300, n), str(n)),
    "label's shape": lambda n: (np.full(300, n), [n, n]),
}


@pytest.mark.parametrize("odd", ODD_PARTS)
@pytest.mark.parametrize("by_network", [(), (0,), (4, 8), (0, 4, 8)])
def test_parts_are_gathered_in_order_however_they_differ(odd, by_network):
    made = [ODD_PARTS[odd if 4 <= n < 8 else "alike"](n) for n in range(12)]
    order = np.random.default_rng(0).permutation(12)
    gather = Gather(12, order)
    for at in (8, 4, 0):
        table = tabulate(made[at : at + 4])
        if at in by_network:
            part = gather.reserve(at, Layout.of(table))
            for room, buffer in zip(part.buffers(), table.buffers()):
                room[...] = buffer
        else:
            part = gather.copy(at, table, range(4))
        gather.keep(at, part)
    assert as_lists(samples(gather.finish())) == as_lists(made[n] for n in order)


@pytest.mark.parametrize("pad", [0, -1])
@pytest.mark.parametrize("odd", [lambda row: row, lambda row: row.astype(np.int64), lambda row: row.repeat(2)[::2]])
def test_buckets_hold_each_rows_own_tokens(pad, odd):
    def shard(_):
        reused = np.zeros(6, np.int16)
        for n in range(1, 13):
            reused[:] = n
            yield odd(reused[: n % 6]) if n == 8 else reused[: n % 6]

    batches = [batch.tolist() for batch in fl.sharded(shard, 1).bucket(len, [2], size=3, pad=pad)]
    groups = [[3, 4, 5], [1, 2, 6], [9, 10, 11], [7, 8, 12]]
    assert batches == [[[n] * (n % 6) + [pad] * (max(m % 6 for m in group) - n % 6) for n in group] for group in groups]


@pytest.mark.parametrize("inner", [(), (3,), (2, 70), (0,)])
def test_rows_that_differ_in_their_first_axis_are_padded_there(inner):
    rows = [np.full((n % 4, *inner), n + 1, np.float32) for n in range(10)]
    for first, batch in zip(range(0, 10, 3), fl.indexed(rows).batch(3, pad=-1), strict=True):
        group = rows[first : first + 3]
        expected = np.full((len(group), max(map(len, group)), *inner), -1, np.float32)
        for padded, row in zip(expected, group):
            padded[: len(row)] = row
        np.testing.assert_array_equal(batch, expected, strict=True)


def test_a_pool_keeps_a_buffer_for_each_column_and_no_hoard():
    pool = BufferPool()
    fresh, sizes = pool.allocate, []
    pool.allocate = lambda size: sizes.append(size) or fresh(size)
    for _ in range(3):
        columns = [pool.empty((300_000,), np.dtype("u1")) for _ in range(50)]
        del columns
    assert len(sizes) == 50
    for _ in range(2):
        hoard = [pool.empty((2**23,), np.dtype("u1")) for _ in range(100)]
        del hoard
    assert len(sizes) >= 50 + 100 + 84


def test_free_bytes_are_found_among_many_holes():
    rng, space, taken = np.random.default_rng(0), Space(2**20), {}
    for _ in range(5000):
        size = int(rng.integers(1, 2 ** rng.integers(6, 16)))
        fits = any(stop - start >= size for start, stop in space.free)
        offset = space.take(size)
        assert (offset is not None) == fits
        if fits:
            taken[offset] = size
        else:
            for gone in rng.choice(list(taken), 3, replace=False).tolist():
                space.give(gone, taken.pop(gone))
    for offset, size in taken.items():
        space.give(offset, size)
    assert space.free == [(0, 2**20)]


WINDOW_ROWS = {
    "arrays": lambda n: np.full((2, 3), n, "f2"),
    "empty arrays": lambda n: np.zeros((0, 2)),
    "dates": lambda n: np.array([n], "M8[s]"),
    "bfloat16": lambda n: np.full(2, n, ml_dtypes.bfloat16),
    "no axes": lambda n: np.array(n),
    "nested": lambda n: {"seen": (np.full(2, n), np.float32(n)), "reward": n / 2, "done": n % 2 == 0, "step": n},
    "keys that move": lambda n: {"a": n, "b": -n} if n % 9 else {"b": -n, "a": n},
    "a type that changes": lambda n: (n if n % 9 else n / 2, np.full(2, n, "i2" if n % 7 else "i4")),
    "other byte orders": lambda n: np.full(2, n, ">i4" if n > 9 else "<i4"),
    "text": lambda n: (n, str(n)),
}


@pytest.mark.parametrize("rows", WINDOW_ROWS)
@pytest.mark.parametrize("shift", [1, 2, 5])
def test_a_generators_windows_are_its_rows_stacked(rows, shift):
    made = list(map(WINDOW_ROWS[rows], range(20)))
    expected = fl.indexed([collate(made[start : start + 3]) for start in range(0, 18, shift)])
    assert pformat(list(fl.sharded(iter, [made]).window(3, shift))) == pformat(list(expected))


def test_a_collate_fn_gets_copies_and_its_error_names_the_row():
    class Reusing:
        buffer = np.zeros(1)

        def __len__(self):
            return 5000

        def __getitem__(self, index):
            self.buffer[0] = 1 / (4990 - index)
            return self.buffer

    batches = iter(fl.indexed(Reusing()).batch(7, collate_fn=np.concatenate))
    assert np.array_equal(np.concatenate(list(islice(batches, 712))), 1 / (4990 - np.arange(4984)))
    with pytest.raises(fl.RemoteError, match="ZeroDivisionError") as caught:
        next(batches)
    assert caught.value.origin == "row 4990 of Reusing"
