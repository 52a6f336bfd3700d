"""How big chunks are, and how far ahead readers look. None of this changes what they read."""

from __future__ import annotations

from feedline.broker.directory import Lane, Stream
from feedline.broker.peers import Producer
from feedline.protocol.limits import CHUNK_BYTES, CHUNK_S, KIB, MAX_CHUNK_ROWS, MIB, RANGE_TASK_ROWS
from feedline.protocol.messages import Advice

_ALL_LANES_BYTES = 256 * MIB  # A chunk of each open lane. More is slower: memory is dear when first touched.
_LANE_CHUNKS_AHEAD = 0.5
_GOLDEN = 0.6180339887  # Its multiples spread evenly between whole numbers.
_UNHURRIED_WORKERS = 32
_UNHURRIED_STRETCH = 3  # For rows that can't grow stale.
_GROWTH = 8  # From one chunk to the next, while little has been measured.
_LANE_GROWTH = 3  # A lane's chunk has at most this many times the rows made for each lane so far.
_CHUNKS_AHEAD = 2.5  # For each worker.


def open_lanes(stream: Stream) -> int:
    return max([1, *(min(phase.tasks, phase.parallel) for phase in stream.info.order.phases)])


def job_share_bytes(producer: Producer) -> float:
    """What one job may have fetched ahead. Half the arena is left for chunks that laggards will want."""
    return producer.hello.arena_bytes / (2 * max(1.0, sum(stream.jobs for stream in producer.streams)))


def stretch(stream: Stream) -> float:
    """Chunks take this many times longer in a large fleet, so that the broker's work doesn't grow with it."""
    return max(1.0, stream.workers / _UNHURRIED_WORKERS)


def chunk_bytes(stream: Stream, producer: Producer) -> int:
    """Small enough that each worker, and each open lane, has room for two."""
    lanes_here = open_lanes(stream) / len(stream.producers)
    users = max(producer.hello.workers, lanes_here)
    room = job_share_bytes(producer) * min(stretch(stream), max(1.0, stream.jobs))  # In a fleet no job has all workers.
    return int(max(1, min(CHUNK_BYTES, _ALL_LANES_BYTES / lanes_here, room / (2 * users))))


def chunk_rows(stream: Stream, producer: Producer) -> int:
    pace = producer.streams[stream]
    seconds = CHUNK_S * max(stretch(stream), 1 if stream.info.live else _UNHURRIED_STRETCH)
    by_time = seconds / pace.row_s if pace.row_s else 1
    by_bytes = chunk_bytes(stream, producer) / max(1.0, stream.row_bytes)
    return max(1, int(min(by_time, by_bytes, _GROWTH * pace.most_rows, MAX_CHUNK_ROWS)))


def lease_rows(lane: Lane, producer: Producer) -> int:
    """A step may need every open lane, so their chunks start small, and are uneven so as not to run out together."""
    stream = lane.stream
    rows, lanes = chunk_rows(stream, producer), open_lanes(stream)
    if lanes == 1:
        return rows
    rows = min(rows, max(stream.info.order.turn, _LANE_GROWTH * stream.rows_made // lanes))
    return rows - int(0.4 * rows * (lane.id.task * _GOLDEN % 1))


def slot_bytes(stream: Stream, producer: Producer, rows: int) -> int:
    """With a margin, since a worker that runs out must ask again and copy. What isn't used is given back."""
    return int(min(1.25 * rows * stream.row_bytes + 4 * KIB, producer.hello.arena_bytes))


def advise(stream: Stream) -> Advice:
    order, producers = stream.info.order, [producer for producer in stream.producers if producer.at]
    if not producers:
        return stream.advice
    workers = stream.workers = sum(producer.hello.workers for producer in producers)
    one_each = sum(producer.hello.workers * max(chunk_rows(stream, producer), order.grain) for producer in producers)
    ahead = _CHUNKS_AHEAD * one_each
    task_rows = stream.short_task_rows or RANGE_TASK_ROWS
    if any(phase.short for phase in order.phases):
        ahead = max(ahead, _CHUNKS_AHEAD * workers * task_rows)
    if not order.plain:
        ahead = max(ahead, open_lanes(stream) * max(order.turn, _LANE_CHUNKS_AHEAD * one_each / workers))
    if stream.row_bytes:
        ahead = min(ahead, sum(map(job_share_bytes, producers)) / stream.row_bytes)
    elif not order.plain:
        ahead = min(ahead, 2 * workers * order.turn)  # Rows may be huge.
    return Advice(int(ahead), int(task_rows) + 1)
