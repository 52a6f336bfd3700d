"""Other people's TFRecord, WebDataset, IDX and WAV files give what their reference readers give."""

import json
import math

import numpy as np
import pytest

import feedline as fl

READERS = {
    "tfrecord": fl.read_tfrecord,
    "webdataset": lambda path: fl.read_webdataset(path, decode=False),
    "idx": fl.read_idx,
    "wav": fl.read_audio,
}


def files(shared, kind):
    expected = json.loads((shared / "expected.json").read_text())
    found = {shared / name: facts for name, facts in expected.items() if facts["kind"] == kind}
    assert set(found) == set((shared / kind).iterdir())
    return found


def checksum(value):
    if value is None or isinstance(value, bytes):
        return len(value or b"")
    return math.fsum(map(checksum, value)) if isinstance(value, list) else float(value.sum(dtype=np.float64))


def check(rows, facts):
    if facts["kind"] == "wav":
        (row,) = rows
        audio = row["audio"]
        assert (row["rate"], audio.dtype) == (facts["sample_rate"], np.float32)
        assert audio.shape == (facts["rows"], facts["channels"])
        sums = facts["scaled"]["sum"], facts["scaled"]["abs_sum"]
        assert (checksum(audio), checksum(abs(audio))) == pytest.approx(sums, abs=1e-5)
        return
    assert len(rows) == facts["rows"]
    rows = [{"array": row} for row in rows] if facts["kind"] == "idx" else rows
    assert rows[0].get("__key__") == facts.get("first_key")
    assert rows[0].keys() - {"__key__"} == facts["columns"].keys()
    for name, column in facts["columns"].items():
        values = [row[name] for row in rows]
        assert checksum(values) == pytest.approx(column["checksum"], rel=1e-9, abs=1e-9), name
        if isinstance(values[0], np.ndarray | np.generic):
            assert (values[0].dtype, list(values[0].shape)) == (column["dtype"], column["shape"]), name


@pytest.mark.parametrize("kind", READERS)
def test_in_plain_iteration(shared, kind):
    for path, facts in files(shared, kind).items():
        check(list(READERS[kind](path)), facts)


def test_through_the_service(shared):
    known = [(path, facts) for kind in READERS for path, facts in files(shared, kind).items()]
    tagged = [
        READERS[facts["kind"]](path).map(lambda row, number=number: (number, row))
        for number, (path, facts) in enumerate(known)
    ]
    rows = [[] for _ in known]
    with fl.load(fl.concat(*tagged), workers=2) as loader:
        for number, row in loader:
            rows[number].append(row)
    for found, (_, facts) in zip(rows, known):
        check(found, facts)


def test_shards_decode_as_the_webdataset_library_does(shared):
    webdataset = pytest.importorskip("webdataset")
    for path in files(shared, "webdataset"):
        theirs = webdataset.WebDataset(str(path), shardshuffle=False).decode("l8" if path.suffix == ".tgz" else "rgb8")
        ours = list(fl.read_webdataset(path))
        assert len(ours) == len(list(theirs))
        for our, their in zip(ours, theirs):
            np.testing.assert_equal(our, {name: their[name] for name in our})
