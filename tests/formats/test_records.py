"""Fixed-length records and IDX."""

import gzip
import pickle
import struct

import numpy as np
import pytest

import feedline as fl


@pytest.mark.parametrize("size", [1, 3073])
@pytest.mark.parametrize("mapped_files", [0, 32])
def test_records_in_any_order_across_files(tmp_path, monkeypatch, size, mapped_files):
    monkeypatch.setattr("feedline.producer.formats.records.MAX_MAPPED_FILES", mapped_files)
    records = np.random.default_rng(0).integers(256, size=(300, size), dtype=np.uint8)
    for name, part, pack in (
        ("a", records[:200], bytes),
        ("b", records[:0], bytes),
        ("c", records[200:], gzip.compress),
    ):
        (tmp_path / name).write_bytes(pack(b"head" + part.tobytes()))
    pipeline = fl.read_records(tmp_path, size, header=4)

    assert len(pipeline) == 300
    np.testing.assert_array_equal(list(pipeline), records)
    order = list(fl.arrays(np.arange(300)).shuffle(seed=3))
    np.testing.assert_array_equal(list(pickle.loads(pickle.dumps(pipeline)).shuffle(seed=3)), records[order])


@pytest.mark.parametrize(
    ("size", "header", "message"),
    [(3, 0, "a.bin' has 10 bytes"), (1, 11, "a.bin' has 10 bytes"), (0, 0, "size must"), (2, 1.5, "header must")],
)
def test_sizes_that_do_not_fit(tmp_path, size, header, message):
    (tmp_path / "a.bin").write_bytes(bytes(10))
    with pytest.raises(fl.FeedlineError, match=message):
        fl.read_records(tmp_path, size, header)


def test_a_file_that_shrinks_is_an_error(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(100))
    pipeline = fl.read_records(tmp_path, 10).shuffle()
    assert len(list(pipeline)) == 10
    (tmp_path / "a.bin").write_bytes(bytes(95))
    with pytest.raises(fl.FeedlineError, match=r"a\.bin.*shorter"):
        list(pipeline)


def idx(code, array):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(("code", "dtype"), [(9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")])
def test_idx_is_big_endian(tmp_path, code, dtype):
    array = np.arange(-12, 12, dtype=dtype).reshape(4, 2, 3)
    (tmp_path / "a").write_bytes(idx(code, array.astype(f">{dtype}")))
    np.testing.assert_array_equal(next(iter(fl.read_idx(tmp_path).batch(4))), array, strict=True)


def test_idx_that_is_cut_foreign_or_mixed(tmp_path):
    images = idx(8, np.zeros((3, 2, 2), np.uint8))
    for content, message in ((images[:-1], "cut short"), (images[:9], "cut short"), (b"", "isn't an IDX")):
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(fl.FeedlineError, match=f"/a' .*{message}"):
            fl.read_idx(tmp_path)
    (tmp_path / "a").write_bytes(images)
    (tmp_path / "b").write_bytes(idx(8, np.zeros(3, np.uint8)))
    with pytest.raises(fl.FeedlineError, match=r"fl\.zip"):
        fl.read_idx(tmp_path)
