"""What `feedline inspect` finds out about a pipeline: where its time goes, and whether it repeats."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count, zip_longest
from pathlib import Path

from xxhash import xxh3_64

from feedline.producer import children
from feedline.producer.board import Board
from feedline.producer.loading import load_streams
from feedline.producer.local import maker_for
from feedline.producer.maker import Request
from feedline.producer.pipeline import Pipeline
from feedline.producer.sampler import Sampler
from feedline.protocol.dtypes import bytes_of
from feedline.protocol.errors import FeedlineError
from feedline.protocol.gauges import largest_first
from feedline.protocol.limits import CHUNK_BYTES, CHUNK_S, MAX_CHUNK_ROWS
from feedline.protocol.order import NO_PARAMS, LaneId
from feedline.protocol.tree import tabulate
from feedline.protocol.values import Sample, canonical

_LOOK_EVERY_S = 0.004


def first_rows(pipeline: Pipeline, rows: int) -> Iterator[Sample]:
    return iter(replace(pipeline, batch_size=None).take(rows))


def chunks_of(pipeline: Pipeline) -> Iterator[int]:
    """Makes chunks as a worker does, without end, and yields the rows in each."""
    maker, order, rows = maker_for(pipeline.node, Board(), whole=pipeline.whole), pipeline.order, 1
    for lane in (LaneId(0, epoch, task) for epoch in count() for task in range(order.tasks)):
        start, ended = 0, False
        while not ended:
            began = time.perf_counter()
            extent, table = maker.make(Request(lane, NO_PARAMS, start, rows, CHUNK_BYTES))
            if extent.failure:
                raise extent.failure.error()
            by_time = CHUNK_S * table.rows / (time.perf_counter() - began)
            rows = max(1, int(min(by_time, 8 * rows, MAX_CHUNK_ROWS))) if table.rows else rows
            start, ended = extent.stop, extent.last or (order.limit is not None and extent.stop >= order.limit)
            yield table.rows


def timing(pipeline: Pipeline, seconds: float) -> tuple[float, dict[str, float]]:
    """One worker's rows a second, and each step's share of the time. The pipeline must have rows."""
    chunks, made = chunks_of(pipeline), 0
    with closing(Sampler({"it": pipeline.node}, _LOOK_EVERY_S)) as sampler:
        sampler.stream, began = "it", time.perf_counter()
        while not made or time.perf_counter() - began < seconds:
            made += next(chunks)
        sampler.stream, took_s = None, time.perf_counter() - began
    steps = {step: spent_s for spent in sampler.take() for step, spent_s in spent.steps.items()}
    return made / took_s, {step: spent_s / sum(steps.values()) for step, spent_s in largest_first(steps)}


def _digest(sample: Sample) -> str:
    table = tabulate([canonical(sample)])
    digest = xxh3_64(repr(table.form).encode(errors="backslashreplace"))
    for buffer in table.buffers():
        digest.update(repr(buffer.shape).encode() + bytes_of(buffer).tobytes())
    return digest.hexdigest()


def main(target: str, rows: int, path: str) -> None:
    """One of the processes of `first_difference`."""
    (pipeline,) = load_streams([target]).values()
    Path(path).write_text(" ".join(map(_digest, first_rows(pipeline, rows))))


def first_difference(target: str, rows: int) -> int | None:
    """The first row on which two new processes disagree. They start as workers do, and each loads the pipeline."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in "ab"]
        runs = [children.spawn(__name__, [], target=target, rows=rows, path=str(path)) for path in paths]
        try:
            codes = [run.wait() for run in runs]
        finally:
            for run in runs:
                run.kill()
        if any(codes):
            raise FeedlineError(f"a second run of the pipeline {children.how_it_ended(max(codes, key=abs))}")
        pairs = zip_longest(*(path.read_text().split() for path in paths))
    return next((row for row, (one, other) in enumerate(pairs) if one != other), None)
