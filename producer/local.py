"""Runs a pipeline in this process, through the planner and the maker that the service uses."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator

from feedline.producer.board import Board
from feedline.producer.live import LiveMaker, is_endless
from feedline.producer.maker import Maker, Request, RowMaker
from feedline.producer.rows import Rows
from feedline.producer.running import TaskMaker
from feedline.producer.tasks import Tasks
from feedline.protocol.buffers import BufferPool
from feedline.protocol.gather import Gather
from feedline.protocol.limits import CHUNK_S, KIB, MAX_CHUNK_ROWS, MIB
from feedline.protocol.order import Extent, LaneId
from feedline.protocol.plan import Block, Planner, within_chunk
from feedline.protocol.table import Ragged, Table

LOCAL_BYTES = 4 * MIB  # Made at a time. It is still in the cache when it is cut into batches.
_ONE_AT_A_TIME = threading.RLock()  # The global generators and `context()` belong to the whole process.


def maker_for(node: Rows | Tasks, board: Board, *, whole: bool = False) -> Maker:
    maker = (
        RowMaker(node, board) if isinstance(node, Rows) else (LiveMaker if is_endless(node) else TaskMaker)(node, board)
    )
    maker.whole = whole
    return maker


def make_here(maker: Maker, request: Request) -> tuple[Extent, Table, float]:
    """A chunk, and the rows that fit a chunk's time at its pace. The caller's random numbers are left as they were."""
    began = time.perf_counter()
    with _ONE_AT_A_TIME, maker.dice.borrowed():
        extent, table = maker.make(request)
    return extent, table, CHUNK_S * table.rows / (time.perf_counter() - began)


def viewable(table: Table, *, fills_its_buffers: bool = False) -> Table:
    """In arrays that a batch may view: writable, and not a small part of a large buffer."""
    writable = all(column.flags.writeable for column in table.columns if not isinstance(column, Ragged))
    return table if writable and (fills_its_buffers or table.nbytes > LOCAL_BYTES / 8) else table.copy()


def local_blocks(maker: Maker, planner: Planner) -> Iterator[Block]:
    """The planner's blocks, filled, epoch after epoch."""
    pool, order = BufferPool(), planner.order
    chunks: dict[LaneId, list[tuple[Extent, Table]]] = {}
    chunk_rows, made = 1, 0
    while not planner.stopped:
        # Lanes run out one after another, and a short block after each would cost a call for every lane and column.
        steps = planner.steps_in_a_block()
        full = order.plain or planner.knows(min(steps * planner.cut.full, made // 2))
        block = planner.next_block(steps) if full else None
        if block is None:
            lane, row = planner.blocked_at()
            lanes = min(order.phase_of(lane.task)[0].parallel, order.tasks)
            rows = (
                max(chunk_rows, planner.cut.full)
                if order.plain
                else max(min(chunk_rows, made // (4 * lanes)), order.turn)
            )
            if planner.row_bytes * planner.cut.full > LOCAL_BYTES / 8 and order.plain:
                rows -= (row + rows - planner.cursor.row) % planner.cut.full  # So that a step is one chunk.
            if order.limit is not None:
                rows = min(rows, order.limit)
            request = Request(lane, planner.cursor.params, row, rows, 16 * LOCAL_BYTES // lanes, pool.empty)
            extent, table, by_time = make_here(maker, request)
            made += table.rows
            if table.rows:
                planner.row_bytes = table.nbytes / table.rows
                by_bytes = (
                    LOCAL_BYTES / max(1, planner.row_bytes) / (1 if planner.row_bytes > 8 * KIB else min(lanes, 4))
                )
                chunk_rows = int(min(by_time, by_bytes, 8 * max(rows, chunk_rows), MAX_CHUNK_ROWS))
            planner.learn(lane, extent, maker.name(lane))
            chunks.setdefault(lane, []).append((extent, table))
            continue
        _fill(block, chunks, pool)
        if block.last:
            chunks.clear()
            maker.forget(None)
        else:
            unread = {task: row for task, row, _ in planner.cursor.open} or {0: planner.cursor.row}
            for lane in [lane for lane in chunks if order.plain or lane.task < planner.cursor.next_task]:
                chunks[lane] = [chunk for chunk in chunks[lane] if chunk[0].stop > unread.get(lane.task, chunk[0].stop)]
                if not chunks[lane]:
                    del chunks[lane]
        yield block


def _fill(block: Block, chunks: dict[LaneId, list[tuple[Extent, Table]]], pool: BufferPool) -> None:
    gather = Gather(block.bounds[-1], block.permutation, pool.empty)
    for span in block.spans:
        for extent, table in chunks[span.lane]:
            skipped, rows = within_chunk(span.rows, extent)
            if len(rows) == table.rows == block.bounds[-1]:
                block.table = viewable(table)
                return
            if len(rows):
                gather.keep(span.at + skipped, gather.copy(span.at + skipped, table, rows))
    block.table = gather.finish()
