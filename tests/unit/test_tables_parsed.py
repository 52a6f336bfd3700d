"""read_parquet, read_csv, read_jsonl and read_text, indexed and streamed."""

import csv
import datetime
import decimal
import functools
import gzip
import io
import json
from collections import Counter

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from table_rows import exactly, plainly, rows

from feedline.producer.formats import columns_copy, columns_tables, csv_rows, csv_seams, text
from feedline.producer.formats.csv import read_csv
from feedline.producer.formats.csv_layout import Layout, Options
from feedline.producer.formats.jsonl import read_jsonl
from feedline.producer.formats.parquet import read_parquet
from feedline.producer.formats.text import read_text
from feedline.protocol.errors import FeedlineError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(params=[False, True], ids=["indexed", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARS", 40)
    monkeypatch.setattr(columns_copy, "BATCH_BYTES", 100)


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="table"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return save


TYPED = {
    "int": (pa.array([1, None, 3], pa.int8()), [np.int8(1), None, np.int8(3)]),
    "float": (pa.array([1, None, 3], pa.float32()), list(np.float32([1, np.nan, 3]))),
    "bool": (pa.array([True, None, False]), [np.True_, None, np.False_]),
    "text": (pa.array(["a", None, "é"]).dictionary_encode(), ["a", None, "é"]),
    "bytes": (pa.array([b"a\0", None, b"cd"], pa.binary(2)), [b"a\0", None, b"cd"]),
    "day": (pa.array([0, None, 1], pa.date32()), [np.datetime64("1970-01-01"), None, np.datetime64("1970-01-02")]),
    "time": (pa.array([5, 6, None], pa.time32("ms")), [np.timedelta64(5, "ms"), np.timedelta64(6, "ms"), None]),
    "money": (pa.array([decimal.Decimal("1.25"), None, 2]), list(np.float64([1.25, np.nan, 2]))),
    "list": (pa.array([[1, 2], None, []]), [np.int64([1, 2]), None, np.int64([])]),
    "holes": (pa.array([[1, None], [2, 3], [4, 5]]), [[np.int64(1), None], np.int64([2, 3]), np.int64([4, 5])]),
    "boxes": (
        pa.array([[[1.0, 2.0]], [], [[3.0], [4.0, 5.0]]]),
        [np.float64([[1, 2]]), np.empty((0, 0)), [np.float64([3]), np.float64([4, 5])]],
    ),
    "struct": (pa.array([{"a": "x"}, None, {"a": None}]), [{"a": "x"}, {"a": None}, {"a": None}]),
    "map": (
        pa.array([[("k", "v")], [], None], pa.map_(pa.string(), pa.string())),
        [[{"key": "k", "value": "v"}], [], None],
    ),
    "tensor": (
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(3, 2, 2)),
        list(np.arange(12).reshape(3, 2, 2)),
    ),
}


@pytest.mark.parametrize("group_rows", [1, 3])
def test_a_parquet_row_is_the_same_whatever_is_read_with_it(tmp_path, stream, group_rows, small_blocks):
    table = pa.table({name: array for name, (array, _) in TYPED.items()})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group_rows)
    expected = [{name: values[row] for name, (_, values) in TYPED.items()} for row in range(3)]
    pipeline = read_parquet(tmp_path, stream=stream)
    assert exactly(list(pipeline)) == exactly(expected)
    assert exactly(list(pipeline.take(1))) == exactly(expected[:1])


def test_fill(tmp_path, stream):
    table = pa.table({name: TYPED[name][0] for name in ("int", "float", "text", "holes", "struct")})
    pq.write_table(table, tmp_path / "a.parquet")
    read = functools.partial(read_parquet, tmp_path, stream=stream)
    first, second, _ = read(fill=-1)
    assert exactly([first["holes"], second["int"], second["float"], second["text"]]) == exactly(
        [np.int64([1, -1]), np.int8(-1), np.float32(-1), None]
    )
    assert rows(read(columns=["text", "int", "struct"], fill={"text": "?", "struct.a": ""}))[1] == {
        "text": "?",
        "int": None,
        "struct": {"a": ""},
    }
    for fill in (0.5, 300, np.nan, {"int": "x"}):
        with pytest.raises(FeedlineError, match="'int' has missing values, and as int8 it can't hold"):
            list(read(fill=fill, columns="int"))
    with pytest.raises(FeedlineError, match="fill names 'nit'"):
        read(fill={"nit": 0})


def test_shuffled_rows_keep_their_columns_together(tmp_path, stream, small_blocks, monkeypatch):
    monkeypatch.setattr(columns_tables, "SHARD_BYTES", 1000)
    for name, ids, kind in (("a", range(150), pa.int32()), ("b", range(150, 300), pa.int64())):
        table = pa.table({"id": pa.array(ids, kind), "text": list(map(str, ids))})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=20)
    (batch,) = read_parquet(tmp_path, stream=stream).shuffle(seed=3).batch(1000)
    assert batch["id"].dtype == np.int64
    assert sorted(batch["id"]) == list(range(300)) != list(batch["id"])
    assert batch["text"] == list(map(str, batch["id"]))


def test_partition_folders_are_columns(tmp_path, stream):
    table = [{"x": 1, "year": 2023, "kind": "a/b"}, {"x": 2, "year": 2024, "kind": None}]
    pq.write_to_dataset(pa.Table.from_pylist(table), tmp_path, ["year", "kind"])
    assert rows(read_parquet(tmp_path, stream=stream)) == table
    assert rows(read_parquet(tmp_path, columns="year", stream=stream)) == [2023, 2024]


def test_bad_parquet_files_are_named(tmp_path, saved, stream):
    pq.write_table(pa.table({"x": np.arange(1000)}), tmp_path / "a", write_page_checksum=True, compression=None)
    data = (tmp_path / "a").read_bytes()
    for bad in (b"", data[:-10], data[:500] + b"\xff" + data[501:]):
        with pytest.raises(FeedlineError, match="/bad' is damaged"):
            list(read_parquet(saved(bad, "bad"), stream=stream))
    for columns, cause in (({"x": ["s"]}, "another type"), ({"x": [1], "y": [1]}, "the first file has 'x'")):
        pq.write_table(pa.table(columns), tmp_path / "b")
        with pytest.raises(FeedlineError, match=f"/b'.*{cause}"):
            read_parquet([tmp_path / "a", tmp_path / "b"], stream=stream)


def test_urls(tmp_path, stream):
    pq.write_table(pa.table({"a": [1, 2]}), tmp_path / "a")
    contents = {read_parquet: (tmp_path / "a").read_bytes(), read_csv: b"a\n1\n2", read_jsonl: b'{"a":1}\n{"a":2}'}
    for read, data in contents.items():
        fsspec.filesystem("memory").pipe(f"{tmp_path}/a", data)
        assert rows(read(f"memory://{tmp_path}/a", stream=stream)) == [{"a": 1}, {"a": 2}]


def test_only_small_files_are_indexed_unasked(saved, monkeypatch):
    assert len(read_text(saved("a\nb\n"))) == 2
    monkeypatch.setattr(columns_tables, "UNPACK_LIMIT_BYTES", 3)
    with pytest.raises(TypeError):
        len(read_text(saved("a\nb\n")))


CLEAN = 'id,name,price,day,ok\n1,Ann,1200.5,2024-01-02,true\n2,"B, b",3.25,2024-03-14,false\n'
TABLE = [
    {"id": np.int64(1), "name": "Ann", "price": np.float64(1200.5), "day": np.datetime64("2024-01-02"), "ok": np.True_},
    {"id": np.int64(2), "name": "B, b", "price": np.float64(3.25), "day": np.datetime64("2024-03-14"), "ok": np.False_},
]
SEMICOLONS = CLEAN.replace(",", ";").replace('"B; b"', "B, b")
SAVED_AS = {
    "clean": CLEAN,
    "CRLF and a byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace("1200.5", "1.200,5").replace("3.25", "3,25"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "spaces after separators": CLEAN.replace(",", ", ").replace("B,  b", "B, b"),
    "padding": CLEAN.replace("Ann", " Ann ").replace("id,", "id ,").replace("\n2", "\n +2"),
    "empty rows": CLEAN.replace("\n2", "\n\n  \n,,,,\n2") + ",,,,\n\n",
    "last separator": CLEAN.replace("\n", ",\n"),
    "last separator in rows only": CLEAN.replace("e\n", "e,\n"),
    "title": "Sales, 2024\n\n" + CLEAN,
    "spreadsheet title": "Sales,,,,\n,,,,\n" + CLEAN,
    "comments": "# Exported: today\n# By: Ann\n" + CLEAN,
    "capitals": CLEAN.replace("true", "TRUE").replace("false", "fAlse"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_csv_as_people_save_it(saved, way, stream):
    assert exactly(list(read_csv(saved(SAVED_AS[way]), stream=stream))) == exactly(TABLE)


@pytest.mark.parametrize(
    ("contents", "cause", "options", "expected"),
    [
        ("1,2.5\n3,4\n", "looks like values.*header=False", {"header": False}, [[1, 2.5], [3, 4]]),
        ("a,1\nb,2\n", "looks like values", {"header": ["s", "n"]}, [{"s": "a", "n": 1}, {"s": "b", "n": 2}]),
        ("land,2024\na,1\n", "header=True", {"header": True}, [{"land": "a", "2024": 1}]),
        ("a\ta\nb\tc\n", "'a' twice", {"header": False}, [{"f0": "a", "f1": "a"}, {"f0": "b", "f1": "c"}]),
        ("Title\na,b\n1,2\n", "line 1 .* skip=", {"skip": 1}, [{"a": 1, "b": 2}]),
        ("In,,Out\na,b,c\n1,2,3\n", "skip=1", {"skip": 1}, [{"a": 1, "b": 2, "c": 3}]),
        (
            'a\tb\n"x\t1\n"y\t2\n',
            "line 2 .*quotes=False",
            {"quotes": False},
            [{"a": '"x', "b": 1}, {"a": '"y', "b": 2}],
        ),
        ('a,b\n1,x\n2,"y\n', "line 3 .*never closed", {"quotes": False}, [{"a": 1, "b": "x"}, {"a": 2, "b": '"y'}]),
        ("a\n©\n".encode("cp1252"), "not utf-8.*encoding=", {"encoding": "cp1252"}, [{"a": "©"}]),
        ("a\n©\n".encode("utf-16"), "not utf-8.*utf-16", {"encoding": "utf-16"}, [{"a": "©"}]),
        ("a\n" + "1\n" * 9 + "?\n", r"row 10 .*'\?'.*missing=", {"missing": "?", "columns": "a"}, [1] * 9 + [None]),
        ('a,b\n"6,718",1\n', "separators.*decimal=", {"decimal": "."}, [{"a": 6718, "b": 1}]),
        ("a\n01/02/2024\n", "dates", {"types": {"a": str}}, [{"a": "01/02/2024"}]),
        ("a\n$5\n", "unit", {"types": {"a": str}}, [{"a": "$5"}]),
    ],
)
def test_an_ambiguous_csv_says_so_and_has_a_way_out(saved, contents, cause, options, expected):
    with pytest.raises((FeedlineError, UserWarning), match=cause):
        read_csv(saved(contents))
    assert rows(read_csv(saved(contents), **options)) == expected


@pytest.mark.parametrize(
    ("contents", "options", "cause"),
    [
        ("", {}, "table' is empty"),
        ('a,b\n"1\n1",2\n' + "x,4\n" * 30 + "5\n", {}, r"line 34 of .*table' has 1 field\(s\), not 2"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "cut short"),
        ("a\n1\n300\n", {"types": {"a": "uint8"}}, "row 2 .*'300'.*as uint8"),
        ("a,b\nx,1\ny,2\nTotal,3\n", {}, "totals"),
        (CLEAN, {"types": {"cost": float}}, "no column 'cost'"),
        (CLEAN, {"types": {"id": "number"}}, "types must"),
        (CLEAN, {"delimiter": "::"}, "delimiter must"),
        (CLEAN, {"columns": [0]}, "columns must"),
        (CLEAN, {"encoding": "klingon"}, "not a text encoding"),
    ],
)
def test_a_bad_csv_names_the_cause(saved, contents, options, cause, small_blocks):
    with pytest.raises((FeedlineError, UserWarning), match=cause):
        read_csv(saved(contents), **options)


@pytest.mark.parametrize(
    ("contents", "options", "expected"),
    [
        ("n,x,s\n1,0.5,NA\nNA,,\n", {}, [{"n": 1, "x": 0.5, "s": None}, {"n": None, "x": "nan", "s": None}]),
        ("n,s\n1,NA\n,\n3,US\n2,\n", {"fill": {"s": "?"}, "columns": "s"}, ["NA", "US", "?"]),
        ("a,b\n 1, x\n,\n", {"verbatim": True}, [{"a": 1, "b": " x"}, {"a": None, "b": ""}]),
        ('a,b\n" x ",5" disk\n', {}, [{"a": " x ", "b": '5" disk'}]),
        ("a,b\n12345678901234567890123,0xFF\n", {}, [{"a": "12345678901234567890123", "b": "0xFF"}]),
        ("Zip\n01234\n", {"types": {"zip": str}, "columns": ["zip"]}, [{"zip": "01234"}]),
        (",0,1\n0,5,6\n", {}, [{"f0": 0, "0": 5, "1": 6}]),
        ("a b\n1 2\n", {"delimiter": " "}, [{"a": 1, "b": 2}]),
        ('a\n1\n""\n2\n', {"columns": "a"}, [1, None, 2]),
        ("s\nx;y\nz\nw\n", {"columns": "s"}, ["x;y", "z", "w"]),
        ("#,name\n1,x\n", {}, [{"#": 1, "name": "x"}]),
        ("a,b\n", {}, []),
        ("# a,b\n1,2\n", {}, [{"a": 1, "b": 2}]),
        ("1.5,,\n\n1,2,3\n", {"header": False}, [[1.5, "nan", "nan"], [1, 2, 3]]),
        ("t\n2024-01-02T03:00:00+01:00\n", {"columns": "t"}, [datetime.datetime(2024, 1, 2, 2)]),
    ],
)
def test_csv_values(saved, contents, options, expected, stream):
    assert rows(read_csv(saved(contents), stream=stream, **options)) == expected


def test_csv_files_match_by_name(saved):
    files = [saved("a,b\n1,x\n", "1"), saved("B;A\ny;0.5\n", "2")]
    assert rows(read_csv(files)) == [{"a": 1, "b": "x"}, {"a": 0.5, "b": "y"}]


@quick
@given(st.lists(st.tuples(st.integers(-9, 9), st.text('x,;"\n é\t', max_size=30)), min_size=1), st.sampled_from(",;\t"))
def test_csv_written_by_python_reads_back(saved, small_blocks, table, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC).writerows([("n", "s"), *table])
    assert rows(read_csv(saved(out.getvalue()), types={"s": str})) == [{"n": n, "s": s} for n, s in table]


@pytest.mark.parametrize(
    ("read", "contents"),
    [(read_csv, "a,b\n" + "1,\n" * 50 + "0.5,x\n"), (read_jsonl, '{"a": 1}\n' * 50 + '{"a": 0.5, "b": "x"}\n')],
)
def test_the_last_row_decides_the_first_rows_dtype(saved, read, contents, small_blocks, monkeypatch):
    first, *_, last = read(saved(contents))
    assert exactly([first["a"], last]) == exactly([np.float64(1), {"a": np.float64(0.5), "b": "x"}])
    monkeypatch.setattr(columns_tables, "SAMPLE_BYTES", 10)
    with pytest.raises(FeedlineError, match=r"'a' needs the type double, but it was int64.*types="):
        list(read(saved(contents), stream=True))
    assert rows(read(saved(contents), stream=True, types={"a": float, "b": str}))[-1] == {"a": 0.5, "b": "x"}


@pytest.mark.parametrize(
    ("lines", "options", "expected"),
    [
        ([{"a": 1}, {"b": {"c": 0.5}}], {}, [{"a": 1, "b": {"c": "nan"}}, {"a": None, "b": {"c": 0.5}}]),
        ([{"a": 1, "b": 2}, {"b": 3}], {"columns": ["a"], "fill": 0}, [{"a": 1}, {"a": 0}]),
        ([{"a": "2024-01-02", "b": 2**64 - 1, "c": [{"d": 1}, {"d": 2}]}] * 9, {}, None),
        ([{"a": ["x", 1, None]}, {"a": [[2], {"b": True}]}] * 9, {}, None),
        ([[1, 2], [3]], {}, None),
        (["x", "y\u2028z"], {}, None),
        ([{"a": float("inf")}] * 9, {}, None),
        ([{"a": {str(key): 1}} for key in range(300)], {}, None),
    ],
)
def test_jsonl_values(saved, lines, options, expected, stream, small_blocks):
    contents = "\r\n \r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    assert rows(read_jsonl(saved(contents), stream=stream, **options)) == (expected or lines)


def test_jsonl_lists_of_numbers_are_arrays(saved, stream):
    pipeline = read_jsonl(saved('{"t": [1, 2]}\n{"t": []}\n{"t": [3]}'), types={"t": "int32"}, stream=stream)
    assert exactly(list(pipeline.batch(3, pad=0))) == exactly([{"t": np.int32([[1, 2], [0, 0], [3, 0]])}])


@quick
@given(st.lists(st.lists(st.none() | st.lists(st.none() | st.integers(0, 9), max_size=2), max_size=3), max_size=12))
def test_nested_json_lists_are_the_same_however_they_are_read(saved, small_blocks, values):
    path = saved("".join(json.dumps({"v": value}) + "\n" for value in [[[1]], *values]))
    together, apart = (list(read_jsonl(path, columns="v", stream=stream)) for stream in (False, True))
    assert plainly(together) == [[[1]], *values]
    assert exactly(together) == exactly(apart)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ('{"a": 1}\n' * 20 + '{"a": ', "line 21 of .*table"),
        ('{"a": 1}\n' * 20 + '{"a": 1}{"a": 2}\n', "line 21 of .*Extra data"),
        ('[\n {"a": 1}\n]', "line 1 of .*several lines"),
        ('[{"a": 1}, {"a": 2}]', "one row"),
        ('{"a": 1}\n[1]', "line 2 .*some lines are objects"),
        ('{"a": 1}\n{"a": "n/a"}', "line 2 .*was int64"),
        ('{"a": "n/a"}\n{"a": 1}', "line 2 .*was string"),
        ('{"a": "\\ud83d"}', "line 1 .*surrogates"),
        ("[" * 100_000, "line 1 .*recursion"),
        ("\n", "is empty"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_jsonl_names_the_line(saved, contents, cause, small_blocks):
    with pytest.raises((FeedlineError, UserWarning), match=cause):
        read_jsonl(saved(contents))


def test_text_lines(saved, stream, small_blocks):
    lines = [f"  línea\x0c{number}\t" for number in range(30)]
    path = saved("\ufeff" + " \r\n\r\n".join(lines))
    assert list(read_text(path, stream=stream)) == lines
    assert list(read_text(saved("a \n\nb\n"), verbatim=True, stream=stream)) == ["a ", "", "b"]
    assert list(read_text([saved("", "1"), saved(gzip.compress(b"x\ry"), "2")], stream=stream)) == ["x", "y"]


def test_a_large_file_of_lines_is_streamed_in_parts(saved, monkeypatch):
    monkeypatch.setattr(columns_tables, "SHARD_BYTES", 500)
    lines = [json.dumps({"n": number, "s": "é" * (number % 40)}, ensure_ascii=False) for number in range(200)]
    path = saved("\r\n".join(lines))
    read = list(read_text(path, stream=True, verbatim=True))
    assert sorted(read) == sorted(lines) and read != lines
    assert sorted(read_jsonl(path, columns="n", stream=True)) == list(range(200))
    with pytest.raises(FeedlineError, match=r"line 1 of .*table' from byte 504"):
        read_jsonl(saved('{"n": 1}\n' * 56 + "?"), stream=True)


@settings(quick, max_examples=200)
@given(
    st.lists(st.tuples(*[st.text('xx,"\n ', max_size=8)] * 2), min_size=8, max_size=30),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(20, 60),
)
def test_a_csv_in_parts_has_the_rows_of_the_whole(saved, monkeypatch, table, quoting, ending, shard_bytes):
    monkeypatch.setattr(columns_tables, "SHARD_BYTES", shard_bytes)
    out = io.StringIO()
    numbered = [(number, *fields) for number, fields in enumerate(table)]
    csv.writer(out, quoting=quoting, lineterminator=ending).writerows([("n", "a", "b"), *numbered])
    read = read_csv(saved(out.getvalue()), types={"a": str, "b": str}, delimiter=",", verbatim=True, stream=True)
    assert sorted(tuple(row.values()) for row in rows(read)) == numbered


@pytest.mark.parametrize("field", ["x", '"x\n1,y\n"" z"', '5" disk', '5"', '""', ' "x,\ny"'])
def test_a_large_csv_is_streamed_in_parts(saved, monkeypatch, field):
    monkeypatch.setattr(columns_tables, "SHARD_BYTES", 200)
    header = "n, s" if field.startswith(" ") else "n,s"
    body = "".join(f"{number},{field}\r\n" for number in range(100))
    path = saved(f"Title\n\n{header}\n{body}")
    whole, streamed = (rows(read_csv(path, stream=stream)) for stream in (False, True))
    assert sorted(streamed, key=lambda row: row["n"]) == whole != streamed


def test_a_long_quoted_field_is_not_taken_for_rows(saved, monkeypatch):
    monkeypatch.setattr(columns_tables, "SHARD_BYTES", 100)
    monkeypatch.setattr(csv_seams, "SEAM_BYTES", 60)
    book = 'one, ""two""\nthree\n' * 50
    expected = [{"n": 1, "s": book.replace('""', '"')}, {"n": 2, "s": "x"}]
    assert rows(read_csv(saved(f'n,s\n1,"{book}"\n2,x\n'), stream=True)) == expected


def test_a_value_of_several_mib_of_rows_is_one_value_in_a_stream(saved, monkeypatch):
    monkeypatch.setattr(columns_tables, "SHARD_BYTES", 1 << 20)
    book = f"7,{'x' * 60}\n" * 70_000
    streamed = read_csv(saved(f'n,s\n1,a\n2,"{book}"\n' + "3,b\n" * 300_000), stream=True)
    (batch,) = streamed.batch(10**6)
    assert Counter(zip(batch["n"].tolist(), batch["s"])) == {(1, "a"): 1, (2, book): 1, (3, "b"): 300_000}


VALUES_LIKE_ROWS = st.lists(st.sampled_from(["7,y\n" * 12, "7,y\n", "7,", "y", '"', " ", "\n"]), max_size=5).map(
    "".join
)


@settings(quick, max_examples=200)
@given(
    st.lists(VALUES_LIKE_ROWS | st.just("x"), min_size=5, max_size=20),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([",", ", "]),
    st.sampled_from(["", '"Title\n']),
    st.booleans(),
    st.integers(30, 90),
)
def test_cuts_through_values_that_look_like_rows(saved, monkeypatch, values, ending, mark, title, ended, shard_bytes):
    monkeypatch.setattr(columns_tables, "SHARD_BYTES", shard_bytes)
    monkeypatch.setattr(csv_seams, "SEAM_BYTES", 14)
    fields = (value if value == "x" else '"' + value.replace('"', '""') + '"' for value in values)
    lines = [f"{title}n{mark}s", *(f"{number}{mark}{field}" for number, field in enumerate(fields))]
    path = saved(("\n".join(lines) + "\n" * ended).replace("\n", ending))
    read = read_csv(path, types={"s": str}, delimiter=",", skip=title.count("\n"), stream=True)
    assert sorted(tuple(row.values()) for row in rows(read)) == list(enumerate(values))


def test_no_row_comes_from_a_value_that_is_cut_short(saved, monkeypatch):
    monkeypatch.setattr(columns_tables, "SHARD_BYTES", 100)
    monkeypatch.setattr(columns_tables, "SAMPLE_BYTES", 1)
    read, seen = read_csv(saved("n,s\n" + "1,a\n" * 20 + '2,"' + "7,y\n" * 100), columns="n", stream=True), []
    with pytest.raises(FeedlineError, match="never closed"):
        seen.extend(read)
    assert set(seen) == {1}


@settings(quick, max_examples=300)
@given(st.text(st.sampled_from("xx\n\né€😀\r\ufeff"), max_size=60), st.integers(1, 9))
def test_blocks_are_cut_by_characters_since_saved_states_rest_on_that(saved, monkeypatch, contents, chars):
    monkeypatch.setattr(text, "BLOCK_CHARS", chars)
    file = io.StringIO(f"x{contents}x\n", newline=None)
    expected = list(iter(lambda: file.read(chars) + file.readline(), ""))
    assert [lines.text.decode() for lines in text.blocks(str(saved(f"x{contents}x\n")), "utf-8")] == expected


@quick
@given(st.lists(st.text("x é\t\xa0\u3000\x1c", max_size=3), min_size=1))
def test_only_blank_lines_and_last_spaces_are_left_out(saved, small_blocks, lines):
    assert list(read_text(saved("\n".join(lines)))) == [line.rstrip(" ") for line in lines if line.strip()]


@quick
@given(st.lists(st.tuples(st.none() | st.text(), st.none() | st.binary(), st.lists(st.text())), min_size=1))
def test_strings_with_gaps_survive_the_scratch_copy(tmp_path, small_blocks, table):
    kinds = {"s": pa.string(), "b": pa.large_binary(), "l": pa.list_(pa.string())}
    pq.write_table(pa.table(list(zip(*table)), schema=pa.schema(kinds)), tmp_path / "a.parquet", row_group_size=2)
    shuffled = (tuple(row.values()) for row in read_parquet(tmp_path / "a.parquet").shuffle())
    assert sorted(map(repr, shuffled)) == sorted(map(repr, table))


@settings(quick, max_examples=1000)
@given(st.lists(st.sampled_from(["x", "x", ",", ",", "\n", " ", '"', ',"x\n, ",', ',""']), max_size=10), st.booleans())
def test_the_quick_way_to_csv_rows_agrees_with_the_careful_one(pieces, verbatim):
    data = "".join([*pieces, "\n"]).encode()
    how = Layout(",", ["a", "b"], 1, None, False), Options(",", None, None, True, None, verbatim)
    if quickly := csv_rows._cut_if_tidy(data, *how):
        assert quickly == csv_rows._cut_and_tidy(data, *how, "", 1)


def test_an_endless_line_is_refused(saved, small_blocks, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW_BYTES", 1000)
    with pytest.raises(FeedlineError, match="has a line of over"):
        read_text(saved("x" * 5000))


def test_an_error_in_a_step_names_the_file_and_row(saved):
    with pytest.raises(FeedlineError, match=r"row 1 of .*/second"):
        list(read_text([saved("1\n2\n", "first"), saved("3\nx\n", "second")]).map(int))


def test_rows_are_still_shuffled_once_a_reader_chooses_to_stream(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.producer.formats.columns_tables.UNPACK_LIMIT_BYTES", 10)
    (tmp_path / "rows.txt").write_text("".join(f"{number}\n" for number in range(500)))
    rows = list(map(int, read_text(tmp_path / "rows.txt").shuffle()))
    assert sorted(rows) == list(range(500))
    assert max(rows[:20]) > 250
