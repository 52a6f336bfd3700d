"""The status report, and why a reader is waiting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from feedline.broker.directory import Stream
from feedline.broker.monitor import JobView, Monitor, Trouble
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


def status(monitor: Monitor) -> dict[str, Any]:
    jobs: dict[str, list[JobView]] = defaultdict(list)
    for job in monitor.jobs():
        jobs[job.stream].append(job)
    return {
        "streams": [_stream(monitor, stream, jobs[name]) for name, stream in monitor.streams.items()],
        "producers": [_producer(monitor, producer) for producer in monitor.producers.values() if producer.at],
        "jobs": [_job(monitor, job) for same_stream in jobs.values() for job in same_stream],
        "readers": [_reader(monitor, reader) for reader in monitor.readers.values()],
        "errors": [_trouble(trouble, monitor.now) for trouble in reversed(monitor.troubles)],
    }


def _stream(monitor: Monitor, stream: Stream, jobs: list[JobView]) -> dict[str, Any]:
    supply = monitor.supply(stream)
    return {
        "name": stream.info.name,
        "rows": stream.info.order.length,
        "producers": len(stream.producers),
        "workers": sum(producer.hello.workers for producer in stream.producers),
        "workers_busy": supply.busy,
        "workers_wanted": monitor.workers_wanted(stream, jobs),
        "readers": len(stream.readers),
        "rows_made": stream.rows_made,
        "rows_read": round(stream.rows_read),
        "made_per_s": supply.rows_per_s,
        "read_per_s": sum(job.appetite.rows_per_s for job in jobs if job.appetite),
        "steps": supply.steps,
        "errors": monitor.work[stream].errors,
        "last_error": msgspec.structs.asdict(stream.last_failure) if stream.last_failure else None,
    }


def _producer(monitor: Monitor, producer: Producer) -> dict[str, Any]:
    rows_per_s, busy = monitor.work[producer].rates()
    return {
        "name": producer.hello.name,
        "workers": producer.hello.workers,
        "workers_busy": busy,
        "streams": [stream.info.name for stream in producer.streams],
        "rows_made": producer.rows_made,
        "made_per_s": rows_per_s,
        "busy_s": producer.busy_s,
        "used_bytes": producer.used_bytes,
        "memory_bytes": producer.hello.arena_bytes,
    }


def _job(monitor: Monitor, job: JobView) -> dict[str, Any]:
    ranks = [_reader(monitor, reader) for reader in job.readers]
    last = min(ranks, key=lambda rank: (rank["epoch"] or 0, rank["row"] or 0))
    return {
        "name": job.name,
        "stream": job.stream,
        "ranks": max(rank["ranks"] for rank in ranks),
        "ranks_present": len({rank["rank"] for rank in ranks}),
        **{key: last[key] for key in ("epoch", "row", "step")},
        "rows_per_s": job.appetite.rows_per_s if job.appetite else None,
        "waiting": job.appetite.waiting if job.appetite else None,
        "wait_s": max(rank["wait_s"] for rank in ranks),
        "batches_ready": min(rank["batches_ready"] for rank in ranks),
        **job.verdict.as_stats(),
    }


def _reader(monitor: Monitor, reader: Reader) -> dict[str, Any]:
    hello, pulses, appetite = reader.hello, monitor.pulses.get(reader), monitor.appetite(reader)
    pulse = pulses[-1] if pulses else None
    place = pulse if pulse and pulse.step else reader.cursor  # The cursor is ahead, by what has been fetched.
    return {
        "stream": hello.stream,
        "job": hello.job or hello.name,
        "process": hello.name,
        "rank": hello.rank,
        "ranks": hello.ranks,
        "epoch": place.epoch if place else None,
        "row": place.row if place else None,
        "step": pulse.step if pulse else 0,
        "waiting": appetite.waiting if appetite else None,
        "wait_s": pulse.wait_s if pulse else 0.0,
        "batches_ready": pulse.ready if pulse else 0,
        "network_bytes_per_s": appetite.network_bytes_per_s if appetite else None,
        "waiting_for": reader.waiting.reason if reader.waiting else None,
    }


def _trouble(trouble: Trouble, now: float) -> dict[str, Any]:
    fields = trouble._asdict()
    return {"age_s": now - fields.pop("at"), **fields}
