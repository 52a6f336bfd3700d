"""TFRecord files of Example or SequenceExample messages, read without TensorFlow."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.ahead import ahead
from feedline.producer.formats.paths import FileError, Paths, expand
from feedline.producer.formats.tfrecord_frames import read_blocks
from feedline.producer.formats.tfrecord_wire import Column, Strings, parse
from feedline.producer.pipeline import Pipeline
from feedline.producer.sources import sharded_columns
from feedline.protocol.errors import FeedlineError, UsageError

# Beside an array that a flat list of int64 or float32 can't hold, `export` writes a feature with this ending:
# its dtype and shape as JSON, then its exact bytes if they are float64.
LAYOUT = "/feedline-v1"


class Feature(NamedTuple):
    """What the user says a feature holds. `kind` is "bytes", "str" or a dtype's name."""

    kind: str
    shape: tuple[int, ...]
    default: Any


def read_tfrecord(paths: Paths, features: Mapping[str, Any] | Sequence[str] | None = None) -> Pipeline:
    """A flat dict for each record of TFRecord files, plain or gzipped, with checksums verified. Sharded.

    Numbers are int64 or float32 arrays, a lone byte string is `bytes`, and a missing feature is None. `features` picks
    some by name. As a dict it also says what each holds: a type, (type, shape) or (type, shape, default).

        fl.read_tfrecord("train-*", {"image": (np.uint8, (28, 28)), "label": int, "words": (int, [-1])})
    """
    wanted: dict[str, Feature | None] | None = None
    if features is not None:
        names = [features] if isinstance(features, str) else features
        if not isinstance(names, Mapping | Sequence) or not names or not all(isinstance(name, str) for name in names):
            raise UsageError(f"features must be a list of names, or a dict from name to type, not {features!r:.200}")
        wanted = {name: _feature(name, names[name]) if isinstance(names, Mapping) else None for name in names}
    files = expand(paths, [".tfrecord", ".tfrecords", ".tfrec", ".record"])
    return sharded_columns(functools.partial(_blocks, wanted), files)


def _feature(name: str, description: Any) -> Feature:
    try:
        parts = tuple(description) if isinstance(description, tuple | list) else (description,)
        kind, shape, default = parts + (None, (), None)[len(parts) :]
        dtype = np.dtype(kind)
        sizes = tuple(-1 if size is None else int(size) for size in np.atleast_1d(shape))
        if kind is None or dtype.kind not in "biufSU" or min(sizes, default=0) < -1 or sizes.count(-1) > 1:
            raise ValueError
        return Feature({"S": "bytes", "U": "str"}.get(dtype.kind, dtype.name), sizes, default)
    except (TypeError, ValueError):
        raise UsageError(
            f"features[{name!r}] is {description!r:.200}. Give a type (int, float, bytes, str or a numpy dtype), "
            "(type, shape) or (type, shape, default). One axis of the shape may be -1."
        ) from None


def _blocks(wanted: dict[str, Feature | None] | None, path: str) -> Iterator[dict[str, Any]]:
    return ahead(_parsed_blocks(wanted, path))


def _parsed_blocks(wanted: dict[str, Feature | None] | None, path: str) -> Iterator[dict[str, Any]]:
    names = wanted and {name + ending for name in wanted for ending in ("", LAYOUT)}
    for block in read_blocks(path):
        try:
            columns = parse(block, names or None)
            for name in [name for name in columns if name + LAYOUT in columns]:
                columns[name] = _restore(columns[name], columns.pop(name + LAYOUT))
            for name, feature in (wanted or {}).items():
                if name not in columns:
                    if block.first == 0 and (feature is None or feature.default is None):
                        raise FeedlineError(f"its first records have no {name!r}, only {list(parse(block))!r:.1000}")
                    columns[name] = [None] * len(block.starts)
                if feature is not None:
                    columns[name] = _conform_column(columns[name], name, feature, block.first)
            if not columns:
                raise FeedlineError(f"record {block.first:,} and those after it have no features")
        except FeedlineError as error:
            raise FileError(f"can't read {path!r}: {error}") from None
        chosen = ((name, columns[name]) for name in wanted or columns)
        yield {name: column.table() if isinstance(column, Strings) else column for name, column in chosen}


def _restore(column: Any, layouts: Column) -> Column:
    rows = []
    for values, layout in zip(column, layouts):
        if layout is not None:
            description, exact = layout if isinstance(layout, list) else (layout, None)
            dtype, shape = _parse_layout(description)
            values = (values.astype(dtype) if exact is None else np.frombuffer(exact, "<f8").copy()).reshape(shape)
        rows.append(values)
    return rows


@functools.lru_cache(maxsize=256)
def _parse_layout(description: bytes) -> Any:
    return json.loads(description)


def _conform_column(column: Column, name: str, feature: Feature, first: int) -> Column:
    rows: list[Any] = []
    try:
        if isinstance(column, np.ndarray) and column.size:
            shape = _as_numbers(column[0], feature).shape
            return _cast(column, feature.kind).reshape(len(column), *shape)
        if feature.kind == "bytes" and not feature.shape and isinstance(column, Strings):
            return column
        conform = _as_strings if feature.kind in ("bytes", "str") else _as_numbers
        for value in column:
            absent = value is None or (isinstance(value, np.ndarray) and value.size == 0)
            rows.append(_missing(feature) if absent else conform(value, feature))
    except ValueError as error:
        where = f"record {first + len(rows):,}" + (" or one soon after" if isinstance(column, np.ndarray) else "")
        raise FeedlineError(f"in {where}, {name!r} doesn't fit its entry in features: {error}") from None
    return rows


def _missing(feature: Feature) -> Any:
    shape = [max(size, 0) for size in feature.shape]
    if feature.default is None and -1 not in feature.shape:
        raise ValueError("it has no value. Give it a default, as in (type, shape, default)")
    if feature.kind in ("bytes", "str"):
        return np.full(shape, feature.default, object).tolist()
    return np.full(shape, 0 if feature.default is None else feature.default, feature.kind)[()]


def _as_strings(value: Any, feature: Feature) -> Any:
    if isinstance(value, np.ndarray):
        raise ValueError("it holds numbers")
    strings = np.array(value, object).reshape(feature.shape)
    if feature.kind == "str":
        strings = np.array([string.decode() for string in strings.flat], object).reshape(strings.shape)
    return strings.tolist()


def _as_numbers(value: Any, feature: Feature) -> Any:
    if feature.kind in ("bytes", "str"):
        raise ValueError("it holds numbers")
    if isinstance(value, bytes):
        return np.frombuffer(value, feature.kind).reshape(feature.shape).copy()[()]
    if not isinstance(value, np.ndarray):
        raise ValueError("it holds several byte strings, or steps of unequal length")
    return _cast(value, feature.kind).reshape(feature.shape)[()]


def _cast(values: NDArray[Any], kind: str) -> NDArray[Any]:
    if values.dtype == kind:
        return values
    with np.errstate(invalid="ignore"):
        cast = values.astype(kind)
    if cast.dtype.kind != "f" and not np.array_equal(cast, values):
        raise ValueError(f"{kind} can't hold its value {values[cast != values][0]}")
    return cast
