"""Parse a block of Example or SequenceExample messages into columns.

numpy follows protobuf's wire format through all the records at once. It knows the encoding that protobuf's libraries
write. A block with any other is first rewritten by the protobuf library, which also refuses what isn't a message.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.tfrecord_frames import Block, Offsets
from feedline.protocol.errors import FeedlineError
from feedline.protocol.extras import need
from feedline.protocol.runs import at_each_byte, joined_runs
from feedline.protocol.table import Form, Ragged, Table

# An item for each record: one array, if they all hold equally many numbers. None stands for a missing feature.
Column: TypeAlias = "NDArray[Any] | list[Any] | Strings"

FIRST, SECOND, THIRD = 0x0A, 0x12, 0x1A  # The tags of length-delimited fields 1, 2 and 3.

_any = np.count_nonzero  # On the short arrays of a few large records, several times quicker than .any().


class Strings:
    """A byte string for each record, still in the block."""

    def __init__(self, data: bytes, starts: Offsets, ends: Offsets) -> None:
        self.data, self.starts, self.ends = data, starts, ends

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[bytes]:
        return iter(_slices(self.data, self.starts, self.ends))

    def table(self) -> Table:
        large = len(self.data) > 4096 * len(self)  # Then views cost less than copies.
        blobs = _slices(memoryview(self.data) if large else self.data, self.starts, self.ends)
        return Table(Form("bytes"), [Ragged.of_blobs(blobs)], len(self))


class _Unusual(Exception):
    """An encoding that protobuf's libraries don't write."""


class _Fields(NamedTuple):
    """Length-delimited fields, in the order of the data. `parents` numbers the message that each is in."""

    parents: Offsets
    tags: NDArray[np.uint8]
    starts: Offsets
    ends: Offsets


@functools.cache
def message_class() -> Any:
    """tf.train.SequenceExample. An Example is one with only a context."""
    descriptors = need("google.protobuf.descriptor_pb2", "formats")
    schema = {
        "BytesList": ["repeated bytes value"],
        "FloatList": ["repeated float value"],
        "Int64List": ["repeated int64 value"],
        "Feature": ["oneof BytesList bytes_list", "oneof FloatList float_list", "oneof Int64List int64_list"],
        "FeatureList": ["repeated Feature feature"],
        "Features": ["map Feature feature"],
        "FeatureLists": ["map FeatureList feature_list"],
        "SequenceExample": ["optional Features context", "optional FeatureLists feature_lists"],
    }

    def add(message: Any, label: str, kind: str, name: str) -> None:
        field = message.field.add(name=name, number=len(message.field) + 1)
        field.label = field.LABEL_REPEATED if label in ("repeated", "map") else field.LABEL_OPTIONAL
        if label == "map":
            entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry", options={"map_entry": True})
            add(entry, "optional", "string", "key")
            add(entry, "optional", kind, "value")
            kind = entry.name
        if label == "oneof":
            field.oneof_index = 0
        if kind.islower():
            field.type = getattr(field, f"TYPE_{kind.upper()}")
        else:
            field.type_name = kind

    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name, oneof_decl=[{"name": "kind"}] if name == "Feature" else [])
        for field in fields:
            add(message, *field.split())
    pool = need("google.protobuf.descriptor_pool").DescriptorPool()
    pool.Add(file)
    return need("google.protobuf.message_factory").GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


def parse(block: Block, names: Container[str] | None = None) -> dict[str, Column]:
    """The block's features by name, or those among `names`."""
    try:
        return _Parser(block).columns(names)
    except (_Unusual, UnicodeDecodeError):
        return _Parser(_rewritten(block)).columns(names)


def _rewritten(block: Block) -> Block:
    records, message = [], message_class()()
    for number, (start, end) in enumerate(zip(block.starts.tolist(), block.ends.tolist()), block.first):
        try:
            message.ParseFromString(block.data[start:end])
        except need("google.protobuf.message").DecodeError:
            message.Clear()
        message.DiscardUnknownFields()
        records.append(message.SerializeToString())
        if end > start and not records[-1]:
            raise FeedlineError(f"record {number:,} is neither an Example nor a SequenceExample")
    edges = np.cumsum([0, *map(len, records)])
    return Block(b"".join(records), edges[:-1], edges[1:], block.first)


class _Parser:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.data = block.data
        self.bytes = np.frombuffer(block.data, np.uint8)

    def columns(self, names: Container[str] | None) -> dict[str, Column]:
        count = len(self.block.starts)
        maps = self._fields(self.block.starts, self.block.ends, SECOND)
        columns: dict[str, Column] = {}
        for tag, decode in ((FIRST, self._features), (SECOND, self._feature_lists)):
            chosen = maps.tags == tag
            if not chosen.any():
                continue
            entries = self._fields(maps.starts[chosen], maps.ends[chosen], FIRST)
            pairs = self._fields(entries.starts, entries.ends, SECOND)
            if len(pairs.tags) != 2 * len(entries.tags) or (pairs.parents[::2] != pairs.parents[1::2]).any():
                raise _Unusual
            if (pairs.tags[::2] != FIRST).any() or (pairs.tags[1::2] != SECOND).any():
                raise _Unusual
            records = maps.parents[chosen][entries.parents]
            starts, ends = pairs.starts[1::2], pairs.ends[1::2]
            for name, picked in self._by_key(pairs.starts[::2], pairs.ends[::2], count):
                if names is None or name in names:
                    if name in columns:
                        raise FeedlineError(f"{name!r} names both a feature and a feature list")
                    columns[name] = _spread(decode(starts[picked], ends[picked]), _once_each(records[picked]), count)
        return dict(sorted(columns.items()))

    def _fields(self, starts: Offsets, ends: Offsets, last_tag: int) -> _Fields:
        """The fields of many messages. Each pass of the loop takes the next one from all that have more."""
        parents = (starts < ends).nonzero()[0]
        at, limits = starts[parents], ends[parents]
        passes: list[Any] = []
        known_tags = bytes(range(FIRST, last_tag + 1, 8))
        while True:
            tags = self.bytes[at]
            at = at + 1
            byte = self.bytes.take(at, mode="clip")
            sizes = (byte & 0x7F).astype(np.int64)
            for shift in (7, 14, 21, 28):
                longer = byte >> 7
                if not _any(longer):
                    break
                at += longer
                byte = self.bytes.take(at, mode="clip") * longer
                sizes |= (byte & 0x7F).astype(np.int64) << shift
            first = at + 1
            at = first + sizes
            if _any(at > limits) or tags.tobytes().translate(None, known_tags) or _any(byte > 0x7F):
                raise _Unusual
            passes.append((parents, tags, first, at))
            more = at < limits
            if not _any(more):
                break
            if _any(~more):
                parents, at, limits = parents[more], at[more], limits[more]
        if len(passes) == 1:
            return _Fields(*passes[0])
        if len(passes[0][0]) == len(parents):
            return _Fields(*(np.array(part).T.reshape(-1) for part in zip(*passes)))
        joined = _Fields(*map(np.concatenate, zip(*passes)))
        order = np.argsort(joined.parents, kind="stable")
        return _Fields._make(part[order] for part in joined)

    def _by_key(self, starts: Offsets, ends: Offsets, records: int) -> Iterator[tuple[str, Any]]:
        """Each key of the maps, and an index that picks its entries."""
        width, extra = divmod(len(starts), records)
        groups: dict[bytes, Any] = {}
        for slot in range(0 if extra else width):  # Records usually have the same keys in the same order.
            key, picked = self.data[starts[slot] : ends[slot]], slice(slot, None, width)
            if (ends[picked] - starts[picked] != len(key)).any():
                break
            if self._joined(starts[picked], ends[picked]).tobytes() != key * records:
                break
            groups[key] = picked
        if len(groups) * records != len(starts):
            groups = {}
            for entry, key in enumerate(_slices(self.data, starts, ends)):
                groups.setdefault(key, []).append(entry)
            groups = {key: np.array(entries) for key, entries in groups.items()}
        return ((key.decode(), picked) for key, picked in groups.items())

    def _feature_lists(self, starts: Offsets, ends: Offsets) -> Column:
        steps = self._fields(starts, ends, FIRST)
        lists = _split(self._features(steps.starts, steps.ends), np.bincount(steps.parents, minlength=len(starts)))
        return lists if isinstance(lists, np.ndarray) else [_stacked(steps) if len(steps) else None for steps in lists]

    def _features(self, starts: Offsets, ends: Offsets) -> Column:
        kinds = self._fields(starts, ends, THIRD)
        _once_each(kinds.parents)
        column: list[Any] = [None] * len(starts)
        for tag, decode in ((FIRST, self._strings), (SECOND, self._floats), (THIRD, self._integers)):
            chosen = np.flatnonzero(kinds.tags == tag)
            if len(chosen):
                values = decode(self._fields(kinds.starts[chosen], kinds.ends[chosen], FIRST), len(chosen))
                if len(chosen) == len(starts):
                    return values
                _spread(values, kinds.parents[chosen], len(starts), column)
        return column

    def _strings(self, values: _Fields, count: int) -> Column:
        strings, counts = Strings(self.data, values.starts, values.ends), np.bincount(values.parents, minlength=count)
        if (counts == 1).all():
            return strings
        return [some[0] if len(some) == 1 else some or None for some in _split(strings, counts)]

    def _floats(self, values: _Fields, count: int) -> Column:
        counts = np.zeros(count, np.int64)
        counts[_once_each(values.parents)], extra = np.divmod(values.ends - values.starts, 4)
        if extra.any():
            raise _Unusual
        return _split(self._joined(values.starts, values.ends).view("<f4"), counts)

    def _integers(self, values: _Fields, count: int) -> Column:
        packed = self._joined(values.starts, values.ends)
        sizes = np.zeros(count, np.int64)
        sizes[_once_each(values.parents)] = values.ends - values.starts
        if packed.max(initial=0) < 0x80:
            return _split(packed.astype(np.int64), sizes)
        edges = np.cumsum(sizes)
        if (packed[edges[sizes > 0] - 1] > 0x7F).any():
            raise _Unusual
        lasts = np.flatnonzero(packed < 0x80)
        return _split(_varints(packed, lasts), np.diff(np.searchsorted(lasts, edges), prepend=0))

    def _joined(self, starts: Offsets, ends: Offsets) -> NDArray[np.uint8]:
        sizes = ends - starts
        if len(sizes) and sizes[0] and (sizes == sizes[0]).all():
            return at_each_byte(self.data, f"V{sizes[0]}")[starts].view(np.uint8)
        return joined_runs(self.bytes, starts, sizes) if len(sizes) else self.bytes[:0].copy()


def _slices(data: Any, starts: Offsets, ends: Offsets) -> list[Any]:
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist())]


def _varints(packed: NDArray[np.uint8], lasts: Offsets) -> NDArray[np.int64]:
    """The numbers whose bytes end at `lasts`. Each byte holds seven bits, the lowest first."""
    padded = np.append(np.zeros(10, np.uint8), packed)
    numbers: NDArray[Any] = packed.take(lasts).astype(np.uint32)  # Narrow for as long as that holds them.
    longer = np.ones(len(lasts), np.uint8)
    for back in range(1, 11):
        byte = padded[10 - back :].take(lasts, mode="clip")
        longer &= byte >> 7
        if not longer.any():
            return numbers.astype(np.int64)
        if back == 4:
            numbers = numbers.astype(np.uint64)
        numbers <<= longer * 7
        numbers |= (byte & 0x7F) * longer
    raise _Unusual


def _once_each(parents: Offsets) -> Offsets:
    if _any(parents[1:] == parents[:-1]):
        raise _Unusual
    return parents


def _split(values: Column, counts: Offsets) -> NDArray[Any] | list[Any]:
    values = list(values) if isinstance(values, Strings) else values
    if isinstance(values, np.ndarray) and (counts == counts[0]).all():
        return values.reshape(len(counts), counts[0], *values.shape[1:])
    ends = np.cumsum(counts).tolist()
    return [values[start:end] for start, end in zip([0, *ends], ends)]


def _spread(values: Column, places: Offsets, count: int, column: list[Any] | None = None) -> Column:
    if len(places) == count:
        return values
    column = column or [None] * count
    for place, value in zip(places.tolist(), values):
        column[place] = value
    return column


def _stacked(steps: Column) -> Column:
    """One record's steps as an array, whatever the steps of the records beside it are like."""
    if isinstance(steps, list) and all(isinstance(step, np.ndarray) for step in steps):
        return np.stack(steps) if len({(step.dtype, step.shape) for step in steps}) == 1 else steps
    return steps
