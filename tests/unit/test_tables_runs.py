"""Picking ragged rows and making strings, with Arrow loaded and without."""

import sys

import numpy as np
import pyarrow  # noqa: F401
import pytest

from feedline.protocol.errors import ProtocolError
from feedline.protocol.table import Ragged
from feedline.protocol.tree import strings


@pytest.fixture(autouse=True, params=["with Arrow", "without"])
def arrow(request, monkeypatch):
    if request.param == "without":
        monkeypatch.delitem(sys.modules, "pyarrow")


@pytest.mark.parametrize("dtype", ["u1", "i4", "f8", "M8[s]"])
@pytest.mark.parametrize("longest", [0, 1, 70, 5000])
def test_picked_rows_are_the_rows(dtype, longest):
    rng = np.random.default_rng(0)
    rows = [rng.integers(256, size=size).astype(dtype) for size in rng.integers(longest + 1, size=700)]
    column = Ragged(np.array([row.shape for row in rows]), np.concatenate(rows))
    for picks in (rng.integers(700, size=900), rng.permutation(700)[:9], np.delete(np.arange(700), [5, 300])):
        picked = column.select(picks)
        assert picked.data.dtype == dtype and picked.data.flags.writeable
        assert [row.tobytes() for row in picked.rows()] == [rows[at].tobytes() for at in picks]


@pytest.mark.parametrize("odd", ["", "é😀", "\0\n", "\ud83d"])
def test_strings_come_back_as_they_were(odd):
    texts = [f"{odd}{number}" * (number % 4) for number in range(300)]
    blobs = [text.encode("utf-8", "surrogatepass") for text in texts]
    for start, stop in ((0, 300), (7, 200), (5, 6), (9, 9)):
        assert strings("str", Ragged.of_blobs(blobs), start, stop) == texts[start:stop]
        assert strings("bytes", Ragged.of_blobs(blobs), start, stop) == blobs[start:stop]


def test_a_character_cut_between_rows_is_refused():
    with pytest.raises(ProtocolError, match="damaged string"):
        strings("str", Ragged.of_blobs([b"\xc3", b"\xa9"] * 100), 0, 200)


def test_a_dense_column_of_single_bytes_gives_strings():
    assert strings("bytes", Ragged.of(np.frombuffer(b"abc", np.uint8)), 1, 3) == [b"b", b"c"]
