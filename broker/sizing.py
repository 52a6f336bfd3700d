"""How big chunks are, and how far ahead readers look. None of this changes what they read."""

from __future__ import annotations

from feedline.broker.directory import Lane, Stream
from feedline.broker.peers import Producer
from feedline.protocol.limits import (
    CHUNK_BYTES,
    CHUNK_S,
    KIB,
    LEASES_PER_WORKER,
    MAX_CHUNK_ROWS,
    MIB,
    MOST_LEASES_PER_WORKER,
    RANGE_TASK_ROWS,
)
from feedline.protocol.messages import Advice, Made

_ALL_LANES_BYTES = 256 * MIB  # A chunk of each open lane. More is slower: memory is dear when first touched.
_LANE_CHUNKS_AHEAD = 0.5
_GOLDEN = 0.6180339887  # Its multiples spread evenly between whole numbers.
_UNHURRIED_WORKERS = 32
_UNHURRIED_STRETCH = 3  # Unless rows can grow stale, or a step waits for many chunks from one worker.
_GROWTH = 8  # From one chunk to the next, while little has been measured.
_FIRST_CHUNK_S = 0.003  # A lane's first chunks are worth their messages.
_CHUNKS_AHEAD = 2.5  # For each worker,
_MOST_REACH = 6.0  # or up to this many times that, while they are no more bytes than full chunks.


def job_share_bytes(producer: Producer) -> float:
    """What one job may have fetched ahead. Half the arena is left for chunks that laggards will want."""
    return producer.hello.arena_bytes / (2 * max(1.0, sum(stream.jobs for stream in producer.streams)))


def stretch(stream: Stream) -> float:
    """Chunks take this many times longer in a large fleet, so that the broker's work doesn't grow with it."""
    return max(1.0, stream.workers / _UNHURRIED_WORKERS)


def chunk_bytes(stream: Stream, producer: Producer) -> int:
    """Small enough that each worker, and each open lane, has room for two."""
    lanes_here = stream.open_lanes / len(stream.producers)
    users = max(producer.hello.workers, lanes_here)
    fleet = min(stretch(stream), max(1.0, stream.jobs))  # In a fleet no job has all workers.
    room = job_share_bytes(producer) * fleet
    most = CHUNK_BYTES * (fleet / max(1.0, lanes_here)) ** 0.5  # Each lane holds one, so smaller ones save much memory.
    return int(max(1, min(most, _ALL_LANES_BYTES / lanes_here, room / (2 * users))))


def chunk_rows(stream: Stream, producer: Producer) -> int:
    pace = producer.streams[stream]
    unhurried = not stream.info.live and stream.open_lanes <= 2 * stream.workers
    seconds = CHUNK_S * max(stretch(stream), _UNHURRIED_STRETCH if unhurried else 1)
    by_time = seconds / pace.row_s if pace.row_s else 1
    by_bytes = chunk_bytes(stream, producer) / max(1.0, stream.row_bytes)
    return max(1, int(min(by_time, by_bytes, _GROWTH * pace.most_rows, MAX_CHUNK_ROWS)))


def lease_rows(lane: Lane, producer: Producer) -> int:
    """A step may need every open lane, so their chunks start small, and are uneven so as not to run out together."""
    stream = lane.stream
    rows, lanes = chunk_rows(stream, producer), stream.open_lanes
    if stream.short_task_rows and stream.info.order.phase_of(lane.id.task)[0].short:
        rows = min(rows, 2 * int(stream.short_task_rows) + RANGE_TASK_ROWS)  # Or its slot would be mostly unused.
    if lanes == 1:
        return rows
    quick = int(_FIRST_CHUNK_S / (producer.streams[stream].row_s or 1))
    rows = min(rows, max(stream.info.order.turn, quick, stream.rows_made // (2 * lanes)))
    return rows - int(0.4 * rows * (lane.id.task * _GOLDEN % 1))


def choose_depth(producer: Producer, stream: Stream, made: Made) -> None:
    """A short task can't be made longer, so a worker gets several at once. One slow or big chunk ends that."""
    chunk_s = max(made.seconds, CHUNK_S * made.chunk.place.size / CHUNK_BYTES if made.chunk.place else 0)
    short = any(phase.short for phase in stream.info.order.phases)
    producer.chunk_s = max(chunk_s, 0.5 * (producer.chunk_s + chunk_s)) if short else CHUNK_S
    fit = int(CHUNK_S / 2 / max(producer.chunk_s, 1e-6))
    producer.depth = min(MOST_LEASES_PER_WORKER, max(LEASES_PER_WORKER, fit))


def slot_bytes(stream: Stream, producer: Producer, rows: int) -> int:
    """With a margin, since a worker that runs out must ask again and copy. What isn't used is given back.

    Rows of one size need none, and their chunks then fit each other's holes.
    """
    margin = min(0.25, 4 * stream.row_spread)
    return int(min((1 + margin) * rows * stream.row_bytes + 4 * KIB, producer.hello.arena_bytes))


def adapt_reach(stream: Stream) -> None:
    """Each tick. Look further ahead if a trainer waits while workers idle, as behind a slow row or over a far link."""
    reach = min(_MOST_REACH, 2 * stream.reach) if stream.held_up else max(1.0, 0.98 * stream.reach)
    stream.measured |= reach != stream.reach
    stream.reach, stream.held_up = reach, False


def advise(stream: Stream) -> Advice:
    order, producers = stream.info.order, [producer for producer in stream.producers if producer.at]
    if not producers:
        return stream.advice
    workers = stream.workers = sum(producer.hello.workers for producer in producers)
    one_each = sum(producer.hello.workers * max(chunk_rows(stream, producer), order.grain) for producer in producers)
    ahead = _CHUNKS_AHEAD * one_each
    task_rows = stream.short_task_rows or RANGE_TASK_ROWS
    if any(phase.short for phase in order.phases):
        tasks = sum((producer.depth - LEASES_PER_WORKER) * producer.hello.workers for producer in producers)
        ahead = max(ahead, (_CHUNKS_AHEAD * workers + 2 * tasks) * task_rows)
    if not order.plain:
        ahead = max(ahead, stream.open_lanes * max(order.turn, _LANE_CHUNKS_AHEAD * one_each / workers))
    ahead = max(ahead, min(ahead * stream.reach, _CHUNKS_AHEAD * workers * CHUNK_BYTES / max(1.0, stream.row_bytes)))
    if stream.row_bytes:
        ahead = min(ahead, sum(map(job_share_bytes, producers)) / stream.row_bytes)
    elif not order.plain:
        ahead = min(ahead, 2 * workers * order.turn)  # Rows may be huge.
    return Advice(int(ahead), int(task_rows) + 1)
