"""The status report, and why a reader is waiting."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from feedline.broker.directory import Stream
from feedline.broker.peers import Producer, Reader
from feedline.protocol.messages import Waiting
from feedline.protocol.text import plain


def reader_name(reader: Reader) -> str:
    hello = reader.hello
    return plain(f"job {hello.job or hello.name} (rank {hello.rank} of {hello.ranks}, stream {hello.stream})")


def why_waiting(reader: Reader, names: Iterable[str]) -> Waiting | None:
    if reader.stream is None:
        known = ", ".join(map(repr, sorted(set(names))[:20])) or "none"
        return Waiting(f"a producer of the stream {reader.hello.stream!r}. The broker's streams are: {known}")
    if reader.need is None or reader.need[0] not in reader.ranges:
        return None
    lane_id, row = reader.need
    entry = reader.ranges[lane_id].lane.at(row)
    rows = f"row {row} of {'' if reader.stream.info.order.plain else f'task {lane_id.task} in '}epoch {lane_id.epoch}"
    if entry is None:
        return Waiting(f"a free worker, or room in a producer's --memory, to make {rows}")
    name, working = entry.producer.hello.name, entry.working
    if entry.chunk:
        return None
    if entry in entry.producer.short:
        return Waiting(f"room in the --memory of producer {name}, for {rows}")
    if working and working.row < entry.start and not reader.stream.info.order.plain:
        return Waiting(f"producer {name} to replay a shard up to {rows}; it is at row {working.row}", working.reads)
    return Waiting(f"producer {name} to make {rows}", working.reads if working else 0)


def status(streams: dict[str, Stream], producers: Iterable[Producer], readers: Iterable[Reader]) -> dict[str, Any]:
    return {
        "streams": [_stream(stream) for stream in streams.values()],
        "producers": [_producer(producer) for producer in producers if producer.at],
        "readers": [_reader(reader) for reader in readers],
    }


def _stream(stream: Stream) -> dict[str, Any]:
    return {
        "name": stream.info.name,
        "rows": stream.info.order.length,
        "producers": len(stream.producers),
        "workers": sum(producer.hello.workers for producer in stream.producers),
        "readers": len(stream.readers),
        "rows_made": stream.rows_made,
        "rows_read": round(stream.rows_read),
        "last_error": msgspec.structs.asdict(stream.last_failure) if stream.last_failure else None,
    }


def _producer(producer: Producer) -> dict[str, Any]:
    return {
        "name": producer.hello.name,
        "workers": producer.hello.workers,
        "streams": [stream.info.name for stream in producer.streams],
        "rows_made": producer.rows_made,
        "busy_s": producer.busy_s,
        "used_bytes": producer.used_bytes,
        "memory_bytes": producer.hello.arena_bytes,
    }


def _reader(reader: Reader) -> dict[str, Any]:
    hello, cursor = reader.hello, reader.cursor
    return {
        "stream": hello.stream,
        "job": hello.job or hello.name,
        "rank": hello.rank,
        "ranks": hello.ranks,
        "epoch": cursor.epoch if cursor else None,
        "row": cursor.row if cursor else None,
        "waiting_for": reader.waiting.reason if reader.waiting else None,
    }
