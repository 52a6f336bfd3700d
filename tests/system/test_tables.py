"""Real files of tables give their expected values, in plain iteration and through the service."""

import json
import math
from collections import defaultdict

import numpy as np
import pytest
from table_rows import exactly

import feedline as fl

READERS = {"npy": "numpy", "hdf5": "hdf5", "mat": "mat", "parquet": "parquet", "csv": "csv", "jsonl": "jsonl"}
DTYPES = {"timestamp[ns]": "datetime64[ns]", "date32[day]": "datetime64[D]", "decimal128(25, 2)": "float64"}
# This export ends in a row of bare commas, which `expected.json` counts.
OPTIONS = {"csv/FY09_EDU_Recipients_by_State.csv": {"verbatim": True}}

pytestmark = pytest.mark.filterwarnings("ignore:.*read as text")


def readable(shared, kind):
    """For each group of equally long columns in each file: its name, a reader's pipeline, its rows and its columns."""
    read = getattr(fl, f"read_{READERS[kind]}")
    for name, facts in json.loads((shared / "expected.json").read_text()).items():
        if facts["kind"] != kind:
            continue
        path, options = shared / name, facts.get("options", OPTIONS.get(name, {}))
        if "error" in facts or facts["rows"] is None:
            with pytest.raises(fl.FeedlineError, match="pickle" if "error" in facts else "unequal numbers of rows"):
                read(path)
        by_length = defaultdict(dict)
        for key, column in facts.get("columns", {}).items():
            by_length[column.get("rows", facts["rows"])][key] = column
        by_length.pop(None, None)  # Single values.
        for count, columns in by_length.items():
            chosen = {"columns": list(columns)} if facts["rows"] is None else {}
            yield name, read(path, **options, **chosen), count, columns
            if kind in ("parquet", "csv", "jsonl"):
                yield name, read(path, **options, stream=True), count, columns


def field(row, key):
    if isinstance(row, list):
        return [field(item, key) for item in row]
    if not isinstance(row, dict) or key in row:
        return row[key] if isinstance(row, dict) else row
    outer, _, inner = key.partition(".")
    return field(row[outer], inner)


def leaves(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def terms(leaf):
    if leaf is None or isinstance(leaf, str | bytes):
        return [len(leaf.encode() if isinstance(leaf, str) else leaf or b"")]
    values = np.asarray(leaf).ravel()
    values = values.astype(np.int64) if values.dtype.kind == "M" else values
    values = np.concatenate([values.real, values.imag]).astype(np.float64)
    return values[np.isfinite(values)].tolist()


@pytest.mark.parametrize("kind", READERS)
def test_real_files_give_their_expected_values(shared, kind):
    checked = 0
    for name, pipeline, count, columns in readable(shared, kind):
        rows = list(pipeline.batch(100_000) if count > 100_000 else pipeline)
        assert (len(rows) if count <= 100_000 else sum(len(batch["temperature"]) for batch in rows)) == count, name
        for key, facts in columns.items():
            if facts["dtype"] == "null":  # No name and no values: a comma ends each row.
                assert key not in rows[0]
                continue
            values = list(leaves([field(row, key) for row in rows]))
            total = math.fsum(term for value in values for term in terms(value))
            assert total == pytest.approx(facts["checksum"], rel=1e-9, abs=1e-9), (name, key)
            found = {str(getattr(value, "dtype", type(value).__name__)) for value in values if value is not None}
            dtype = {"string": "str", **DTYPES}.get(facts["dtype"], facts["dtype"])
            assert dtype == "object" or found <= {dtype}, (name, key)
            if 0 < count <= 100_000 and isinstance(first := field(rows[0], key), np.ndarray | np.generic):
                assert list(first.shape) == facts["shape"], (name, key)
            if not dtype.startswith("float") and dtype != "object":
                nones = sum(value is None for value in values)
                assert nones == facts.get("nulls", 0) + facts.get("absent", 0), (name, key)
            checked += 1
    assert checked > 15


def test_real_files_are_the_same_through_the_service(shared, cluster):
    found = [pipeline.take(300) for kind in READERS for _, pipeline, count, _ in readable(shared, kind) if count]
    streams = {f"file{number}": pipeline for number, pipeline in enumerate(found)}
    cluster.produce(workers=2, **streams)
    for name, pipeline in streams.items():
        with cluster.subscribe(name) as loader:
            assert exactly(list(loader)) == exactly(list(pipeline))


def test_producers_that_each_load_the_readers_agree(tmp_path, cluster):
    (tmp_path / "a.csv").write_text("n,s\n" + "".join(f"{row},x{row}\n" for row in range(3000)))
    script = tmp_path / "tables.py"
    script.write_text(
        f"import feedline as fl\npath = {str(tmp_path / 'a.csv')!r}\n"
        "copied, streamed = (fl.read_csv(path, stream=way).shuffle().batch(100) for way in (False, True))\n"
    )
    for _ in range(2):
        cluster.produce(f"{script}:copied", f"{script}:streamed")
    for name, stream in (("copied", False), ("streamed", True)):
        expected = fl.read_csv(tmp_path / "a.csv", stream=stream).shuffle().batch(100)
        assert exactly(list(cluster.subscribe(name))) == exactly(list(expected))


@pytest.mark.parametrize("stream", [False, True])
def test_batches_with_missing_and_ragged_values_are_the_same_through_the_service(tmp_path, stream):
    for part in range(3):
        lines = [
            {
                "id": row,
                "rare": None if row % 997 == 0 else row,
                "tokens": [row] * (1 + (row % 500 == 0)),
                "s": str(row),
            }
            for row in range(2000 * part, 2000 * (part + 1))
        ]
        (tmp_path / f"{part}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    pipeline = fl.read_jsonl(tmp_path, stream=stream).shuffle(seed=0).batch(50, pad=0)
    with fl.load(pipeline, workers=2) as loader:
        batches = list(loader)
    assert exactly(batches) == exactly(list(pipeline))
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(6000))
