"""fl.export and `feedline export`."""

import datetime
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from PIL import Image

import feedline as fl
from feedline.cli import main
from feedline.producer.formats import export as shard_folder
from feedline.producer.formats import export_shards

FORMATS = ["tfrecord", "webdataset", "parquet"]


def sample(number):
    return {
        "label": number,
        "weight": number + 0.1,
        "pixels": np.full((number % 2 + 1, 3), number, np.uint8),
        "vector": np.array([number, 0.5], np.float32),
        "meta": {"name": f"é{number}"},
        "blob": bytes([number]),
        "picture": Image.new("RGB", (2, 1), (number, 0, 9)),
    }


SAMPLES = fl.indexed(range(10)).map(sample)


def numbered(count):
    return fl.indexed([{"x": b"%d" % number} for number in range(count)])


def read_numbers(format, paths):
    if format == "parquet":
        return list(map(int, pyarrow.parquet.read_table(paths)["x"].to_pylist()))
    return [int(row["x"]) for row in getattr(fl, f"read_{format}")(paths)]


def test_tfrecords_give_back_every_value(tmp_path):
    fl.export(SAMPLES.batch(4), tmp_path, workers=2)
    rows = list(fl.read_tfrecord(tmp_path))
    assert len(rows) == 10
    for number, row in enumerate(rows):
        given = sample(number)
        assert Image.open(io.BytesIO(row.pop("picture"))).tobytes() == given["picture"].tobytes()
        for name in ("pixels", "vector", "label", "weight"):
            np.testing.assert_array_equal(row.pop(name), np.atleast_1d(given[name]), strict=True)
        assert row == {"meta.name": f"é{number}".encode(), "blob": given["blob"]}


TENSORFLOW_READS = """
import json, sys, tensorflow as tf
features = {name: tf.io.FixedLenSequenceFeature([], kind, allow_missing=True)
            for name, kind in dict(label=tf.int64, pixels=tf.int64, vector=tf.float32).items()}
features["picture"] = tf.io.FixedLenFeature([], tf.string)
rows = [tf.io.parse_single_example(record, features) for record in tf.data.TFRecordDataset(sys.argv[1:])]
rows = [{**row, "picture": tf.io.decode_png(row["picture"])} for row in rows]
print(json.dumps([{name: value.numpy().ravel().tolist() for name, value in row.items()} for row in rows]))
"""


def test_tensorflow_reads_our_tfrecords(tmp_path):
    python = os.environ.get("TENSORFLOW_PYTHON") or (pytest.importorskip("tensorflow") and sys.executable)
    shards = fl.export(SAMPLES, tmp_path, shards=3, workers=0)
    rows = json.loads(subprocess.check_output([python, "-c", TENSORFLOW_READS, *shards]))
    names = ("label", "pixels", "vector", "picture")
    assert rows == [{name: np.ravel(sample(number)[name]).tolist() for name in names} for number in range(10)]


def test_the_webdataset_library_reads_our_shards(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    shards = fl.export(SAMPLES, tmp_path, "webdataset", shards=3, workers=2)
    theirs = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"))
    ours = [row for shard in shards for row in fl.read_webdataset(shard)]
    assert len(theirs) == len(ours) == 10
    names = ["label.cls", "weight.json", "pixels.npy", "vector.npy", "meta.name.txt", "blob", "picture.png"]
    for number, row in [*enumerate(theirs), *enumerate(ours)]:
        given = {**sample(number), "meta": f"é{number}", "picture": np.asarray(sample(number)["picture"])}
        np.testing.assert_equal([row[name] for name in names], list(given.values()))


def test_webdataset_keeps_its_names_and_keys(tmp_path):
    row = {"__key__": "a/b", "cls": 1, "json": {"x": [1]}, "txt.gz": "hi", "seg.png": np.ones((2, 2), np.uint8)}
    fl.export(fl.indexed([row, row]), tmp_path, "webdataset", workers=0)
    np.testing.assert_equal(list(fl.read_webdataset(tmp_path)), [row, {**row, "__key__": "a/b_1"}])


def test_pyarrow_reads_our_parquet(tmp_path):
    fl.export(SAMPLES, tmp_path, "parquet", shards=3, workers=2)
    table = pyarrow.parquet.read_table(tmp_path)
    assert table.schema.field("pixels").type.value_type.value_type == pyarrow.uint8()
    assert table.schema.field("vector").type.value_type == pyarrow.float32()
    assert len(table) == 10
    for number, row in enumerate(table.to_pylist()):
        given = sample(number)
        assert Image.open(io.BytesIO(row.pop("picture"))).tobytes() == given.pop("picture").tobytes()
        assert row.pop("meta.name") == given.pop("meta")["name"]
        assert row == {name: np.asarray(value, object).tolist() for name, value in given.items()}


def test_dates_and_lists_of_bytes(tmp_path):
    rows = fl.indexed([{"day": np.datetime64("2020-02-29"), "tags": [b"a"]}, {"day": None, "tags": [b"b", b"c"]}])
    columns = pyarrow.parquet.read_table(fl.export(rows, tmp_path / "a", "parquet", workers=0)).to_pydict()
    assert columns == {"day": [datetime.date(2020, 2, 29), None], "tags": [[b"a"], [b"b", b"c"]]}
    first, second = fl.read_webdataset(fl.export(rows, tmp_path / "b", "webdataset", workers=0))
    assert first == {"__key__": "000000000", "day.npy": np.datetime64("2020-02-29"), "tags.mp": [b"a"]}
    assert second == {"__key__": "000000001", "tags.mp": [b"b", b"c"]}


def test_a_parquet_column_widens_in_every_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(export_shards, "ROW_GROUP_ROWS", 1)
    numbers, arrays = [None, None, 1, 0.5, 2, 3], [None, None, None, np.eye(2), None, np.ones((1, 3))]
    rows = fl.indexed([{"x": x, "y": y} for x, y in zip(numbers, arrays)])
    shards = fl.export(rows, tmp_path, "parquet", shards=3, workers=0)
    assert {str(pyarrow.parquet.read_schema(shard).field("x").type) for shard in shards} == {"double"}
    columns = pyarrow.parquet.read_table(tmp_path).to_pydict()
    assert columns == {"x": numbers, "y": [None if array is None else array.tolist() for array in arrays]}


@pytest.mark.parametrize("format", FORMATS)
def test_how_rows_are_divided(tmp_path, monkeypatch, format):
    def divided(name, pipeline, shards):
        return [read_numbers(format, path) for path in fl.export(pipeline, tmp_path / name, format, shards, workers=0)]

    assert divided("known", numbered(7), 3) == [[0, 1, 2], [3, 4], [5, 6]]
    assert divided("unknown", numbered(7).filter(bool), 3) == [[0, 3, 6], [1, 4], [2, 5]]
    assert divided("few", numbered(2), 3) == [[0], [1]]
    monkeypatch.setattr(shard_folder, "SHARD_BYTES", 1)
    assert divided("by size", numbered(3), None) == [[0], [1], [2]]


def test_an_export_has_the_rows_that_iteration_gives(tmp_path):
    pipeline = numbered(300).shuffle(seed=1).map(lambda row: {"x": row["x"] + b"%d" % fl.context().rng.integers(99)})
    fl.export(pipeline, tmp_path, workers=2)
    assert list(fl.read_tfrecord(tmp_path)) == list(pipeline)


def test_nothing_is_overwritten_unasked(tmp_path):
    fl.export(numbered(4), tmp_path, shards=4, workers=0)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(fl.FeedlineError, match="overwrite=True"):
        fl.export(numbered(2), tmp_path, workers=0)
    with pytest.raises(fl.FeedlineError, match="ZeroDivisionError"):
        fl.export(fl.indexed([1, 0]).map(lambda n: 1 // n), tmp_path, workers=0, overwrite=True)
    assert sorted(read_numbers("tfrecord", tmp_path)) == [0, 1, 2, 3]

    fl.export(fl.read_tfrecord(tmp_path).take(2), tmp_path, "parquet", workers=0, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == [".feedline-export.json", "notes.txt", "part-00000-of-00001.parquet"]


KILLED = """
import os, signal, sys, feedline as fl

def row(number):
    if number == 4000:
        print(flush=True)
        signal.pause()
    return {"x": bytes(1000)}

fl.export(fl.indexed(range(5000)).map(row), sys.argv[1], shards=5, workers=0)
"""


def test_a_killed_export_leaves_no_shard_and_needs_no_cleaning(tmp_path):
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            with pytest.raises(fl.FeedlineError, match="another export"):
                fl.export(numbered(1), tmp_path, workers=0)
        finally:
            process.kill()
    assert os.listdir(tmp_path) == [".unfinished"] and os.listdir(tmp_path / ".unfinished")
    with pytest.raises(fl.FeedlineError, match="holds no"):
        fl.read_tfrecord(tmp_path)
    fl.export(numbered(3), tmp_path, workers=0)
    assert read_numbers("tfrecord", tmp_path) == [0, 1, 2]


def test_an_export_stopped_among_its_renames_is_refused(tmp_path, monkeypatch):
    def rename_once(source, target):
        monkeypatch.setattr(os, "rename", lambda *_: sys.exit())
        os.replace(source, target)

    monkeypatch.setattr(os, "rename", rename_once)
    with pytest.raises(SystemExit):
        fl.export(numbered(4), tmp_path, shards=2, workers=0)
    with pytest.raises(fl.FeedlineError, match="was interrupted"):
        fl.read_tfrecord(tmp_path / "*.tfrecord")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([1], {"format": "csv"}, "format must be"),
        ([1], {"shards": 0}, "shards must be"),
        ([], {}, "nothing to export"),
        ([{"x": [[1], [2, 3]]}], {}, "'x' is a ragged"),
        ([{"x": 1j}], {}, "'x' is of type complex"),
        ([{"a.b": 1, "a": {"b": 2}}], {}, "two fields"),
        ([{"__key__": "../a", "x": 1}], {"format": "webdataset"}, "relative path"),
        ([{"__key__": "a.b", "x": 1}], {"format": "webdataset"}, "no dot"),
        ([{"x": 1}, {"x": "a"}], {"format": "parquet"}, "'x' can't be one Parquet column"),
        ([{"x": 2**53 + 1}, {"x": 0.5}], {"format": "parquet", "shards": 2}, "mixes types"),
    ],
)
def test_what_cannot_be_exported(tmp_path, rows, options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.export(fl.indexed(rows), tmp_path, workers=0, **options)
    assert not os.listdir(tmp_path)


def test_the_command_shows_progress_on_a_terminal(tmp_path):
    script = Path(tmp_path, "to_export.py")
    script.write_text("import feedline as fl\nrows = fl.indexed([{'x': b'%d' % n} for n in range(5)]).batch(2)\n")
    arguments = [f"{script}:rows", str(tmp_path / "out"), "--format", "webdataset", "--shards", "2", "--workers", "1"]
    result = CliRunner().invoke(main, ["export", *arguments], env={"FORCE_COLOR": "1"}, catch_exceptions=False)
    assert "5/5" in result.output and "Wrote 2 shards" in result.output
    assert sorted(read_numbers("webdataset", tmp_path / "out")) == list(range(5))
