"""TFRecord files. The protobuf library writes the records, and is the reference for the numpy parser."""

import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.producer.formats import tfrecord_frames
from feedline.producer.formats.tfrecord_frames import Block, frame
from feedline.producer.formats.tfrecord_wire import message_class, parse

KINDS = {int: "int64_list", float: "float_list", bytes: "bytes_list"}


def fill(feature, values):
    if values:
        getattr(feature, KINDS[type(values[0])]).value.extend(values)


def example(context, lists=()):
    message = message_class()()
    for name, values in context.items():
        fill(message.context.feature[name], values)
    for name, steps in dict(lists).items():
        for values in steps:
            fill(message.feature_lists.feature_list[name].feature.add(), values)
    return message.SerializeToString()


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else np.asarray(value, object).tolist()


def parsed(records):
    edges = np.cumsum([0, *map(len, records)])
    columns = parse(Block(b"".join(records), edges[:-1], edges[1:], 0))
    rows = [{name: plain(list(column)[row]) for name, column in columns.items()} for row in range(len(records))]
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def expected(message):
    def values(feature):
        kind = feature.WhichOneof("kind")
        found = kind and list(getattr(feature, kind).value)
        return (found[0] if len(found) == 1 else found or None) if kind == "bytes_list" else found

    row = {name: values(feature) for name, feature in message.context.feature.items()}
    row |= {
        name: list(map(values, steps.feature)) or None for name, steps in message.feature_lists.feature_list.items()
    }
    return {name: value for name, value in row.items() if value is not None}


@pytest.fixture
def write(tmp_path):
    def write(*records):
        (tmp_path / "a.tfrecord").write_bytes(b"".join(map(frame, records)))
        return tmp_path / "a.tfrecord"

    return write


values = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4),
    st.lists(st.floats(width=32, allow_nan=False), max_size=40),
    st.lists(st.binary(max_size=200), max_size=3),
)
examples = st.builds(
    example,
    st.dictionaries(st.sampled_from(["a", "b", "ab", "é", ""]), values),
    st.dictionaries(st.sampled_from(["s", "t"]), st.lists(values, max_size=3)),
)


@settings(derandomize=True, max_examples=120, deadline=None)
@given(st.lists(st.lists(examples, min_size=1, max_size=2).map(b"".join), min_size=1, max_size=4))
def test_the_parser_agrees_with_protobuf(records):  # Two messages end to end are one, with repeated keys.
    assert parsed(records) == [expected(message_class().FromString(record)) for record in records]


def test_changed_messages_are_parsed_as_protobuf_does_or_refused():
    rng, agreed = np.random.default_rng(0), 0
    sound = example({"i": [1, 300, -1], "f": [0.5, 2.0], "b": [b"xy", b"z"]}, {"s": [[1], [2, 3]]})
    for at in list(range(len(sound))) * 4:
        record = sound[:at] + bytes([sound[at] ^ 1 << rng.integers(8)]) + sound[at + 1 :]
        try:
            rows = parsed([sound, record])
        except fl.FeedlineError:
            continue
        assert rows[1] == expected(message_class().FromString(record))
        agreed += 1
    assert agreed > 100


def test_numbers_that_are_not_packed():
    assert parsed([bytes.fromhex("0a0d 0a0b 0a0161 1206 1a04 0801 0802")]) == [{"a": [1, 2]}]


def test_framing_matches_tensorflows():
    assert frame(b"abc").hex() == "0300000000000000b099490e6162636e57f121"  # From tf.io.TFRecordWriter.


def test_records_longer_and_shorter_than_a_block(write, monkeypatch):
    monkeypatch.setattr(tfrecord_frames, "BLOCK_BYTES", 100)
    blobs = [bytes([size % 256]) * size for size in [*range(0, 300, 7), 20_000, 1, 2]]
    path = write(*(example({"x": [blob]}) for blob in blobs))
    assert [row["x"] for row in fl.read_tfrecord(path)] == blobs
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert [row["x"] for row in fl.read_tfrecord(path)] == blobs


def test_a_plain_file_that_starts_like_gzip(write):
    path = write(example({"x": [bytes(0x088B1F - 23)]}))
    assert path.read_bytes().startswith(b"\x1f\x8b\x08")
    assert [len(row["x"]) for row in fl.read_tfrecord(path)] == [0x088B1F - 23]


@pytest.mark.parametrize("few", [0, 3], ids=["all at once", "one by one"])
def test_any_changed_byte_and_any_cut_is_noticed(write, monkeypatch, few):
    monkeypatch.setattr(tfrecord_frames, "FEW_RECORDS", few)
    path = write(*(example({"x": [number]}) for number in range(3)))
    sound = path.read_bytes()
    size = len(sound) // 3
    assert tfrecord_frames._is_sound(next(tfrecord_frames.read_blocks(str(path))))
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 0x10]) + sound[at + 1 :])
        cause = "isn't a TFRecord" if at < 12 else f"record {at // size} is wrong"
        with pytest.raises(fl.FeedlineError, match=rf"a\.tfrecord.*{cause}"):
            list(tfrecord_frames.read_blocks(str(path)))
        if at % size:
            path.write_bytes(sound[:at])
            with pytest.raises(fl.FeedlineError, match=r"a\.tfrecord' is cut short"):
                list(tfrecord_frames.read_blocks(str(path)))


def test_features_give_types_shapes_and_defaults(write):
    common = {"label": [3], "pixels": [1, 2, 3, 4], "raw": [b"\1\0\2\0"], "name": ["é".encode()], "unused": [1]}
    path = write(example({**common, "words": [5, 6], "weight": [0.5], "tags": [b"a"]}), example(common))
    features = {
        "label": int,
        "pixels": (np.uint8, (2, 2)),
        "raw": (np.int16, 2),
        "name": str,
        "words": (int, [-1]),
        "weight": (np.float32, (), 1),
        "tags": (bytes, [None]),
    }
    first, second = fl.read_tfrecord(path, features)
    both = {"label": 3, "pixels": [[1, 2], [3, 4]], "raw": [1, 2], "name": "é"}
    assert plain(first) == {**both, "words": [5, 6], "weight": 0.5, "tags": [b"a"]}
    assert plain(second) == {**both, "words": [], "weight": 1, "tags": []}
    assert [second[name].dtype for name in ("pixels", "raw", "weight")] == [np.uint8, np.int16, np.float32]
    assert list(map(plain, fl.read_tfrecord(path, ["words"]))) == [{"words": [5, 6]}, {"words": None}]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (["lable"], r"no 'lable', only \['label'"),
        ({"label": np.uint8}, "uint8 can't hold its value 300"),
        ({"weight": int}, "int64 can't hold its value 0.5"),
        ({"label": (int, 2)}, "record 0.*'label' doesn't fit"),
        ({"label": bytes}, "holds numbers"),
        ({"weight": float}, "record 1, 'weight'.*default"),
        ({"label": "whole"}, "Give a type"),
        (7, "features must be"),
    ],
)
def test_features_that_do_not_fit(write, features, message):
    path = write(example({"label": [300], "weight": [0.5]}), example({"label": [1]}))
    with pytest.raises(fl.FeedlineError, match=message):
        list(fl.read_tfrecord(path, features))


def test_records_that_are_not_examples(write):
    with pytest.raises(fl.FeedlineError, match=r"a\.tfrecord.*record 1 is neither"):
        list(fl.read_tfrecord(write(example({"x": [1]}), b"plain text")))


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_large_and_small_strings_through_the_service(tmp_path, monkeypatch, shared_memory):
    monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", shared_memory)
    rng = np.random.default_rng(0)
    shards = [[rng.bytes(size) for size in rng.integers(most, size=150)] for most in (10, 20_000, 100_000)]
    for number, blobs in enumerate(shards):
        (tmp_path / f"{number}.tfrecord").write_bytes(b"".join(frame(example({"x": [blob]})) for blob in blobs))
    pipeline = fl.read_tfrecord(tmp_path).batch(37)
    with fl.load(pipeline, workers=2) as loader:
        batches = list(loader)
    assert batches == list(pipeline)
    assert sorted(blob for batch in batches for blob in batch["x"]) == sorted(blob for some in shards for blob in some)
